"""Where the table is in a text file, from its first lines: title, header and data."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import mode
from typing import NamedTuple

from mvn_jax._io.evidence import CERTAIN, DOUBT, names_evidence
from mvn_jax._io.notation import BLANK, DASHES, NUMBERS, Notation, is_number
from mvn_jax._io.separators import find_separator, squeeze, without_comments
from mvn_jax._io.source import Reading
from mvn_jax._io.text import Message, option, quoted

MOST_CELLS = 200_000  # In a row.
_MOST_LEVELS = 6  # Rows of a header.


class Row(NamedTuple):
    cells: list[str]
    start: int  # It takes up lines[start:stop].
    stop: int


@dataclass(frozen=True)
class TextLayout:
    separator: str
    aligned: bool  # Runs of blanks stand for the separator.
    header: list[str] | None  # As wide as the rows.
    title_lines: int
    data_line: int  # Lines before the first row of data.
    width: int
    is_triangle: bool
    sample: list[list[str]]


def is_filler(line: str) -> bool:
    """Whether a line is blank, DOS's end of a file, or the fence of a table from Markdown."""
    return not line.strip(" \r\n\x1a") or line.startswith("```")


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=separator), 0
    while True:
        limit = csv.field_size_limit(2**31 - 1)  # It is shared with all other code in the process.
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if cells:
            yield Row(cells, start, reader.line_num)
        start = reader.line_num


def split_lines(text: bytes) -> list[str]:
    return [line.decode(errors="surrogateescape") for line in text.splitlines(keepends=True)]


def find_layout(original: list[str], reading: Reading) -> TextLayout:
    """Raises ValueError with the rest of a sentence that begins with the file's name."""
    notation, skip = reading.notation, reading.skip or 0
    original = [""] * skip + [line.rstrip("\r\n") for line in original[skip:]]
    text = without_comments("\n".join([*original, ""]).encode(errors="surrogateescape"))
    lines = _first_table(split_lines(text), reading.rows)
    separator, aligned = find_separator([line for line in lines if not is_filler(line)], notation)
    if aligned:
        lines = split_lines(squeeze(text, keep_text=True))[: len(lines)]
    rows = [row for row in split_rows(lines, separator) if not is_filler(lines[row.start])]
    filled = [row for row in rows if "".join(row.cells).strip()]
    if not filled:
        raise ValueError(f"is empty{f' below line {skip}' * (skip > 0)}. Check how it was written.")
    for row in (row for row in rows if len(row.cells) > MOST_CELLS):
        raise ValueError(
            f"has {len(row.cells):,} cells on line {row.start + 1}, over the limit of"
            f" {MOST_CELLS:,}. Put each observation on a line of its own."
        )
    is_triangle = _pad_triangle(filled)
    width = mode(len(row.cells) for row in reversed(filled))
    for row in filled[:_MOST_LEVELS] if aligned else []:  # Names may hold single spaces.
        spaced = re.split(r"\s\s+|\t", original[row.start].strip())
        if len(spaced) == width < len(row.cells) and not any(map(is_number, spaced)):
            row.cells[:] = [name.strip('"') for name in spaced]

    first = next(row for row in rows if len(row.cells) == width)
    above = [len(r.cells) for r in rows[: rows.index(first)] if sum(map(is_number, r.cells)) > 1]
    if above and above.count(mode(above)) >= _MOST_LEVELS:  # That is a table, and no title.
        return find_layout(original[: first.start], reading)
    levels, doubtful = _find_header(filled, width, reading)
    levels = levels or _commented_header(original[: first.start], separator, width)
    if reading.header is not None:
        levels = _given_header(levels, filled, first, reading)
    elif doubtful:
        top, last = levels[0].start, levels[-1]
        raise first_row_question(original[last.start], "names", top, last.start)
    for row in rows[: rows.index(first)] if not levels else []:
        is_title = row.cells[0].startswith("#") or not (row.cells[1:] or is_number(row.cells[0]))
        if len(row.cells) != width and not is_title:
            raise _width_error(row, width)
    title, data_line = (levels[0].start, levels[-1].stop) if levels else (first.start, first.start)
    sample = [row.cells for row in rows if row.start >= data_line and len(row.cells) == width]
    sample = sample[: reading.rows]
    names = [_fit_header(row, sample, width, lines[data_line:], aligned) for row in levels]
    header = [" ".join(filter(None, parts)) for parts in zip(*names, strict=True)] or None
    return TextLayout(separator, aligned, header, title, data_line, width, is_triangle, sample)


def first_row_question(text: str, what: str, top: int, line: int) -> ValueError:
    """`line` may be the first of the data, or the last of a header that begins at `top`."""
    skip = {"skip": top} if top else {}
    header, data = (option(**skip, header=line - top + more) for more in (1, 0))
    doubt = f"has {quoted(text)} on line {line + 1}, which may be data or {what}. Use "
    return ValueError(Message(doubt, header, " if it is a header, or ", data, " if it is data."))


def _first_table(lines: list[str], rows: int | None) -> list[str]:
    """Little more than these rows, so that a table below them has no say."""
    cells = (re.split(r"[,;|\s]+", line.strip(), maxsplit=9)[-3:] for line in lines)
    numeric = (i for i, last in enumerate(cells) if 2 * sum(map(is_number, last)) > len(last))
    return lines if rows is None else lines[: next(islice(numeric, rows + 1, None), None)]


def _pad_triangle(rows: list[Row]) -> bool:
    """If each row of data holds a number more than the last, give them the cells that they lack."""
    width = len(rows[-1].cells)
    short = [i for i, row in enumerate(rows) if len(row.cells) == width - 1]
    if not short or len(rows) - short[-1] > _MOST_LEVELS:  # Means and deviations may follow it.
        return False
    counts = [sum(is_number(cell) or cell in DASHES for cell in row.cells) for row in rows]
    shapes = [(len(row.cells), count) for row, count in zip(rows, counts, strict=True)]
    first = last = short[-1] + 1
    while (
        first
        and counts[first] > 1
        and shapes[first - 1] == (shapes[first][0] - 1, counts[first] - 1)
    ):
        first -= 1
    is_alone = counts[first] == 1 and last == len(rows) - 1 and not any(counts[:first][-1:])
    if last - first < (1 if is_alone else 2):
        return False
    for row in rows[first:last]:
        row.cells.extend([""] * (width - len(row.cells)))
    return True


def _find_header(rows: list[Row], width: int, reading: Reading) -> tuple[list[Row], bool]:
    """The rows that name the columns, and whether the last of them might as well be data."""
    notation, full = reading.notation, [row for row in rows if len(row.cells) == width]
    lower_half = zip(*(row.cells for row in full[len(full) // 2 :][-20:]), strict=True)
    kinds = [notation.kind(cells) for cells in lower_half]
    numeric = [j for j, kind in enumerate(kinds) if kind == NUMBERS]
    named = [j for j, kind in enumerate(kinds) if kind in (NUMBERS, BLANK) or not numeric]

    def weigh(row: Row, levels: list[Row]) -> tuple[list[Row], bool]:
        below = [other.cells for other in full if other.start > row.start]
        weight = names_evidence(row.cells, below, notation)
        is_data = weight < DOUBT
        return (levels, False) if is_data else ([*levels, row], weight < CERTAIN)

    # Below a title, the header is the row that puts the most words over the numeric columns.
    best, best_rank, section, has_data = None, (0, False, 0, False), 0, False
    for i, row in enumerate(rows if reading.skip is None else rows[:1]):
        is_full = len(row.cells) == width
        cells = [row.cells[j] for j in named] if is_full else row.cells
        numbers = sum(map(is_number, cells))
        words = sum(not notation.is_gap(cell) for cell in cells) - numbers
        if is_full and 2 * numbers > len(numeric) and numbers >= words:
            if 2 * best_rank[0] < numbers and not has_data and (found := weigh(row, []))[0]:
                return found
            break
        has_data |= is_full and numbers > 0 and not words
        section += i > 0 and row.start > rows[i - 1].stop  # An empty row ends a title.
        is_name = not row.cells[0].startswith("sep=")
        rank = (min(words, len(named)), is_full, section if numeric else 0, is_name)
        plausible = abs(len(row.cells) - width) <= 1 and (width > 1 or not any(row.cells[1:]))
        if plausible and words > numbers - is_full and words and rank > best_rank:
            best, best_rank = row, rank
    if best is None or (len(best.cells) == 1 and width > 2):
        return [], False
    if len(best.cells) != width:
        return [best], False
    if any(is_number(best.cells[j]) for j in numeric):
        return weigh(best, [])
    lower = full[full.index(best) + 1 :]
    repeats = len(set(best.cells) - {""}) < width - best.cells.count("")
    count = _count_levels(best.cells, [row.cells for row in lower], numeric, repeats, notation)
    levels, doubtful = [best, *lower[:count]], False
    if repeats and not count and lower:  # A second level may consist of numbers.
        levels, doubtful = weigh(lower[0], levels)
        if len(levels) > 1 and lower[1:] and not any(lower[1].cells[j] for j in numeric):
            levels.append(lower[1])  # It names the index.
    return levels, doubtful


def _count_levels(
    top: list[str], rows: list[list[str]], numeric: list[int], repeats: bool, notation: Notation
) -> int:
    """How many rows of words below `top` belong to a header, and cannot be data."""
    names_index = [r[0] and not r[-1] and not any(map(is_number, r)) for r in rows[:_MOST_LEVELS]]
    last = next((i for i, found in enumerate(names_index) if i and found), -1)  # As pandas has it.
    for i, row in enumerate(rows[:_MOST_LEVELS]):
        if i == last:
            return i + 1
        words = {row[j] for j in numeric} - {""}
        if not words or any(is_number(cell) or notation.is_gap(cell) for cell in words):
            return i
        beside_index = i < last or not (top[0] or row[0])
        # A word for "unknown" would be the same in each column, or come again.
        unlike = (repeats or len(words) > 1) and all(re.match(r"\W*[^\W\d]|%", w) for w in words)
        again = (later[j] in words for later in rows[i + 1 :] for j in numeric)
        if not (beside_index or unlike) or any(again):
            return i
    return 0


def _commented_header(above: list[str], separator: str, width: int) -> list[Row]:
    """The last comment above the data, if it has a name for each column, as from numpy.savetxt."""
    for i in [i for i, line in enumerate(above) if re.match(r"#.*\w", line)][-1:]:
        for line in above[i].lstrip("# "), above[i]:
            (row,) = split_rows([" ".join(line.split()) if separator == " " else line], separator)
            if len(row.cells) == width:
                return [Row(row.cells, i, i + 1)]
    return []


def _given_header(found: list[Row], rows: list[Row], first: Row, reading: Reading) -> list[Row]:
    """As many lines as the user says, from where the table begins."""
    if found and found[0].start < rows[0].start:  # The names are in a comment.
        rows = [found[0], *rows] if reading.header else rows
    elif found and reading.skip is None:
        start, lines = rows.index(found[0]), found[-1].stop - found[0].start
        groups = [row for row in rows[:start] if any(row.cells[1:]) and row.stop == found[0].start]
        rows = rows[start - len(groups) * ((reading.header or 0) > lines) :]
    elif reading.skip is None:
        rows = [row for row in rows if row.start >= first.start]
    return [row for row in rows if row.start < rows[0].start + (reading.header or 0)]


def _fit_header(
    top: Row, sample: list[list[str]], width: int, data: list[str], aligned: bool
) -> list[str]:
    header = [re.sub(r"""^\s*(["'])(.*)\1\s*$""", r"\2", cell) for cell in top.cells]
    header[0] = re.sub(r"^# +(?=[\d.]+$)", "", header[0])
    if len(header) == width:
        return header
    if len(header) == width + 1 and not header[-1].strip():
        return header[:-1]
    if len(header) == width - 1 and sample:
        if not any(cells[-1].strip() for cells in sample):
            return [*header, ""]
        # R's write.table gives its row names no header cell, and nor does a printed frame.
        names = [cells[0] for cells in sample]
        first = 0 if aligned and names[0] == "0" else 1
        counted = len(names) > 2 and names == [str(first + i) for i in range(len(names))]
        if counted or data[0].startswith('"') or Notation().kind(names) != NUMBERS:
            return ["", *header]
    raise _width_error(top, width)


def _width_error(row: Row, width: int) -> ValueError:
    found = (
        f"has {len(row.cells)} cells on line {row.start + 1}, which begins {quoted(row.cells[0])}"
    )
    remedy = "Give each column one name and quote cells that hold the separator, or pass it with "
    problem = f"{found}, but {width} in the rows below. {remedy}"
    return ValueError(Message(problem, option(skip=row.stop), "."))
