"""Where the table is in a text file, from its first lines: title, header and data."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, count
from statistics import mode
from typing import NamedTuple

from mvn_jax._io.notation import BLANK, NUMBERS, PADDING, Notation, is_number
from mvn_jax._io.separators import find_separator, squeeze
from mvn_jax._io.text import quoted

MOST_CELLS = 200_000  # In a row.
_MOST_LEVELS = 6  # Rows of a header.


class Row(NamedTuple):
    cells: list[str]
    start: int  # It takes up lines[start:stop].
    stop: int


@dataclass(frozen=True)
class Layout:
    separator: str
    aligned: bool  # Runs of blanks stand for the separator.
    header: list[str] | None  # As wide as the rows.
    title_lines: int
    header_rows: int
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


def find_layout(lines: list[str], notation: Notation) -> Layout:
    """Raises ValueError with the rest of a sentence that begins with the file's name."""
    separator, aligned = find_separator([line for line in lines if not is_filler(line)], notation)
    original = lines
    if aligned:
        text = "".join(line.rstrip("\r\n") + "\n" for line in lines).encode(
            errors="surrogateescape"
        )
        squeezed = squeeze(text, keep_text=True).splitlines(keepends=True)
        lines = [line.decode(errors="surrogateescape") for line in squeezed]
    rows = []
    for row in split_rows(lines, separator):
        if len(row.cells) > MOST_CELLS:
            raise ValueError(
                f"has {len(row.cells):,} cells on line {row.start + 1}, over the limit of"
                f" {MOST_CELLS:,}. Put each observation on a line of its own."
            )
        if not is_filler(lines[row.start]):
            rows.append(row)
    filled = [row for row in rows if "".join(row.cells).strip()]
    if not filled:
        raise ValueError("is empty. Check the step that wrote it.")
    is_triangle = _pad_triangle(filled)
    width = mode(len(row.cells) for row in reversed(filled))
    for row in filled[:_MOST_LEVELS] if aligned else []:  # Names may hold single spaces.
        spaced = re.split(r"\s\s+|\t", original[row.start].strip())
        if len(spaced) == width < len(row.cells) and not any(map(is_number, spaced)):
            row.cells[:] = [name.strip('"') for name in spaced]
    levels = _find_header(filled, width, notation)
    if not levels:
        first = next(row for row in rows if len(row.cells) == width)
        for row in rows[: rows.index(first)]:
            if not row.cells[0].startswith("#") and (row.cells[1:] or is_number(row.cells[0])):
                raise _width_error(row, width)
    title, data_line = (levels[0].start, levels[-1].stop) if levels else (first.start, first.start)
    sample = [row.cells for row in rows if row.start >= data_line and len(row.cells) == width]
    names = [_fit_header(row, sample, width, lines[data_line:], aligned) for row in levels]
    header = [" ".join(filter(None, parts)) for parts in zip(*names, strict=True)] or None
    return Layout(
        separator, aligned, header, title, len(levels), data_line, width, is_triangle, sample
    )


def _pad_triangle(rows: list[Row]) -> bool:
    """If the rows of data hold one number, two and so on, give them the cells that they lack."""
    width = len(rows[-1].cells)
    if len(rows) < 2 or len(rows[-2].cells) != width - 1:
        return False
    size = sum(map(is_number, rows[-1].cells))
    shapes = [(len(row.cells), sum(map(is_number, row.cells))) for row in rows[-size:]]
    if size < 2 or shapes != [(width - size + i, i) for i in range(1, size + 1)]:
        return False
    if len(rows) > size and is_number(rows[-size - 1].cells[-1]):
        return False
    for row in rows[-size:]:
        row.cells.extend([""] * (width - len(row.cells)))
    return True


def _find_header(rows: list[Row], width: int, notation: Notation) -> list[Row]:
    """The row that puts the most words over the numeric columns, and its lower levels."""
    full = [row for row in rows if len(row.cells) == width]
    lower_half = zip(*(row.cells for row in full[len(full) // 2 :][-20:]), strict=True)
    kinds = [notation.kind(cells) for cells in lower_half]
    numeric = [j for j, kind in enumerate(kinds) if kind in (NUMBERS, BLANK)]
    if NUMBERS not in kinds:
        numeric = list(range(width))

    def split(row: Row) -> tuple[list[str], list[str]]:
        cells = [row.cells[j] for j in numeric] if len(row.cells) == width else row.cells
        cells = [cell.strip(PADDING) for cell in cells if not notation.is_gap(cell)]
        return [c for c in cells if is_number(c)], [c for c in cells if not is_number(c)]

    best, best_rank, section = None, (0, False, 0, False), 0
    for i, row in enumerate(rows):
        numbers, words = split(row)
        section += i > 0 and row.start > rows[i - 1].stop  # An empty row ends a title.
        if i == 0 and row.cells == ["", *map(str, range(width - 1))]:
            return [row]  # A frame without names, as pandas writes it.
        if len(row.cells) == width and 2 * len(numbers) > kinds.count(NUMBERS):
            below = (split(other)[0] for other in rows[i + 1 : i + 51])
            if best_rank[0] < len(numbers) / 2 and _are_labels(numbers, below):
                return [row]
            if len(numbers) >= len(words):
                break
        remark = f"{row.cells[0]} ".startswith(("# ", "sep="))
        named = min(len(words), len(numeric))
        rank = (named, len(row.cells) == width, section * (NUMBERS in kinds), not remark)
        plausible = abs(len(row.cells) - width) <= 1 and (width > 1 or not any(row.cells[1:]))
        if plausible and len(words) > len(numbers) and rank > best_rank:
            best, best_rank = row, rank
    if best is None or (len(best.cells) == 1 and width > 2):
        return []
    lower = [row for row in full if row.start > best.start and len(best.cells) == width]
    numeric = [j for j, kind in enumerate(kinds) if kind == NUMBERS]
    return [best, *lower[: _count_levels(best.cells, [r.cells for r in lower], numeric, notation)]]


def _count_levels(
    top: list[str], rows: list[list[str]], numeric: list[int], notation: Notation
) -> int:
    """How many rows below `top` belong to a header as pandas writes it, and cannot be data."""
    repeats = len(set(top) - {""}) < len(top) - top.count("")
    names_index = (r[0] and not r[-1] and not any(map(is_number, r)) for r in rows[1:_MOST_LEVELS])
    last = next(compress(count(1), names_index), -1)
    for i, row in enumerate(rows[:_MOST_LEVELS]):
        if i == last:
            return i + 1
        beside_index = i < last or not (top[0] or row[0])
        cells = {row[j] for j in numeric} - {""}
        words = {cell for cell in cells if not (is_number(cell) or notation.is_gap(cell))}
        whole = set(filter(str.isdecimal, cells)) if beside_index and repeats else set()
        # A word for "unknown" would be the same in each column, or come again.
        unlike = (repeats or len(words) > 1) and all(re.match(r"\W*[^\W\d]", w) for w in words)
        again = (later[j] in words for later in rows[i + 1 :] for j in numeric)
        if not cells or cells != words | whole or not (beside_index or unlike) or any(again):
            return i
    return 0


def _are_labels(numbers: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether a row of numbers names the columns: 0, 1, 2 from pandas, years, wavelengths."""

    def ascend(cells: list[str]) -> list[int]:
        whole = [int(cell) for cell in cells if cell.isdecimal()]
        return whole if len(whole) == len(cells) > 1 and whole == sorted(set(whole)) else []

    labels = ascend(numbers)
    if not labels or not (below := list(rows)):
        return False
    all_fractional = not any(cell.lstrip("-").isdecimal() for row in below for cell in row)
    if labels == list(range(len(labels))) or 1900 <= labels[0] < labels[-1] <= 2100:
        span = labels[-1] - labels[0]
        alike = [row for row in map(ascend, below) if row and row[-1] - row[0] <= 2 * span]
        return all_fractional or (labels != [0, 1] and not alike)
    return all_fractional and len(below) >= 20


def _fit_header(
    top: Row, sample: list[list[str]], width: int, data: list[str], aligned: bool
) -> list[str]:
    header = [re.sub(r'^\s+"(.*)"\s*$', r"\1", cell) for cell in top.cells]
    if len(header) == width:
        return header
    if len(header) == width + 1 and header[0] == "#":  # numpy.savetxt
        return header[1:]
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
    return ValueError(
        f"has {len(row.cells)} cells on line {row.start + 1}, which begins {quoted(row.cells[0])},"
        f" but {width} in the rows below. Give each column one name, and put quotes around cells"
        " that hold the separator."
    )
