"""Where the table is in a text file, from its first lines: title, header and data."""

import re
from dataclasses import dataclass
from itertools import islice
from statistics import mode

from mvn_jax._io.evidence import header_question
from mvn_jax._io.header import MOST_LEVELS, Header, commented_header, fitted_names, given_header
from mvn_jax._io.notation import DASHES, is_number
from mvn_jax._io.separators import (
    Row,
    find_separator,
    is_filler,
    split_lines,
    split_rows,
    squeeze,
    without_comments,
)
from mvn_jax._io.source import Reading
from mvn_jax._io.text import Message, option, quoted

MOST_CELLS = 200_000  # In a row.


@dataclass(frozen=True)
class TextLayout:
    separator: str
    aligned: bool  # Runs of blanks stand for the separator.
    header: list[str] | None  # As wide as the rows.
    header_lines: range  # It ends where the data begin.
    width: int
    is_triangle: bool
    sample: list[list[str]]


def find_layout(original: list[str], reading: Reading) -> TextLayout:
    """Raises ValueError with the rest of a sentence that begins with the file's name."""
    skip = reading.skip or 0
    original = [""] * skip + [line.rstrip("\r\n") for line in original[skip:]]
    separator, aligned, rows = _split(original, reading)
    filled = [row for row in rows if "".join(row.cells).strip()]
    if not filled:
        below = f" below line {skip}" if skip else ""
        raise ValueError(f"is empty{below}. Check the step that wrote it.")
    is_triangle = _pad_triangle(filled)
    width = mode(len(row.cells) for row in reversed(filled))
    for row in filled[:MOST_LEVELS] if aligned else []:  # Names may hold single spaces.
        spaced = re.split(r"\s\s+|\t", original[row.start].strip())
        if len(spaced) == width < len(row.cells) and not any(map(is_number, spaced)):
            row.cells[:] = [name.strip('"') for name in spaced]

    first = next(row for row in rows if len(row.cells) == width)
    title = rows[: rows.index(first)]
    widths = [len(row.cells) for row in title if sum(map(is_number, row.cells)) > 1]
    if widths and widths.count(mode(widths)) >= MOST_LEVELS:  # That is a table, and no title.
        return find_layout(original[: first.start], reading)
    found = Header(filled, width, reading)
    levels = found.levels or commented_header(original[: first.start], separator, width)
    if reading.header is not None:
        top = first.start if reading.skip is None else filled[0].start
        levels = given_header(reading.header, levels, filled, top)
    elif found.is_doubtful:
        line = levels[-1].start
        doubt = f"has {quoted(original[line])} on line {line + 1}, which may be data or names. "
        raise ValueError(Message(doubt, header_question(range(levels[0].start, line))))
    for row in [] if levels else title:  # It may be a header or a row with the wrong width.
        if not row.cells[0].startswith("#") and (row.cells[1:] or is_number(row.cells[0])):
            raise _width_error(row, width)

    lines = range(levels[0].start, levels[-1].stop) if levels else range(first.start, first.start)
    data = [row for row in rows if row.start >= lines.stop and len(row.cells) == width]
    sample = [row.cells for row in data[: reading.rows]]
    is_numbered = bool(data) and _is_numbered(sample, original[data[0].start], aligned)
    names = [fitted_names(row, sample, width, is_numbered) for row in levels]
    for row, cells in zip(levels, names, strict=True):
        if len(cells) != width:
            raise _width_error(row, width)
    header = [" ".join(filter(None, parts)) for parts in zip(*names, strict=True)] or None
    return TextLayout(separator, aligned, header, lines, width, is_triangle, sample)


def _split(original: list[str], reading: Reading) -> tuple[str, bool, list[Row]]:
    text = without_comments("\n".join([*original, ""]).encode(errors="surrogateescape"))
    lines = _first_table(split_lines(text), reading.rows)
    filled = [line for line in lines if not is_filler(line)]
    separator, aligned = find_separator(filled, reading.notation)
    if aligned:
        lines = split_lines(squeeze(text, keep_text=True))[: len(lines)]
    rows = [row for row in split_rows(lines, separator) if not is_filler(lines[row.start])]
    for row in rows:
        if len(row.cells) > MOST_CELLS:
            raise ValueError(
                f"has {len(row.cells):,} cells on line {row.start + 1}, over the limit of"
                f" {MOST_CELLS:,}. Put each observation on a line of its own."
            )
    return separator, aligned, rows


def _first_table(lines: list[str], rows: int | None) -> list[str]:
    """Little more than these rows, so that a table below them has no say."""
    if rows is None:
        return lines
    endings = (re.split(r"[,;|\s]+", line[-200:].strip())[-3:] for line in lines)
    numeric = (i for i, cells in enumerate(endings) if 2 * sum(map(is_number, cells)) > len(cells))
    return lines[: next(islice(numeric, rows + 1, None), None)]


def _pad_triangle(rows: list[Row]) -> bool:
    """If each row of data holds a number more than the last, give them the cells that they lack."""
    width = len(rows[-1].cells)
    short = [i for i, row in enumerate(rows) if len(row.cells) == width - 1]
    if not short or len(rows) - short[-1] > MOST_LEVELS:  # Means and deviations may follow it.
        return False
    counts = [sum(is_number(cell) or cell in DASHES for cell in row.cells) for row in rows]
    others = [len(row.cells) - count for row, count in zip(rows, counts, strict=True)]
    first = last = short[-1] + 1
    while (
        first and 0 < counts[first - 1] == counts[first] - 1 and others[first - 1] == others[last]
    ):
        first -= 1
    is_alone = counts[first] == 1 and last == len(rows) - 1 and not any(counts[:first][-1:])
    if last - first < (1 if is_alone else 2):
        return False
    for row in rows[first:last]:
        row.cells.extend([""] * (width - len(row.cells)))
    return True


def _is_numbered(sample: list[list[str]], first_line: str, aligned: bool) -> bool:
    """Whether the rows begin with their numbers, or with a name in quotes."""
    start = 0 if aligned and sample[0][0] == "0" else 1
    counted = all(cells[0] == str(i) for i, cells in enumerate(sample, start))
    return (counted and len(sample) > 2) or first_line.lstrip().startswith('"')


def _width_error(row: Row, width: int) -> ValueError:
    problem = (
        f"has {len(row.cells)} cells on line {row.start + 1}, which begins {quoted(row.cells[0])},"
        f" but {width} in the rows below. Give each column one name, and put quotes around cells"
        " that hold the separator. If the line is a title, use "
    )
    return ValueError(Message(problem, option(skip=row.stop), "."))
