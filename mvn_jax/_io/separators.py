"""What stands between the cells of a text file: one character, or runs of blanks."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import mode
from typing import NamedTuple

import numpy as np

from mvn_jax._io.arrow import from_numpy
from mvn_jax._io.notation import Notation, is_number

_CELLS_JUDGED, _CHARACTERS_JUDGED, _LEAST_LINES = 50, 1 << 18, 5
_SPACE = np.uint8(ord(" "))
_QUOTED = r'"(?<![^,;|\s]")(?:[^"]++|"")*+"'  # A quote counts only where a cell may begin.
# A fence, or a `#` that begins no word and no row with a number between separators.
_COMMENT = r"(?<![^\r\n]) *(?:```|#(?!\w|[^\r\n]*[,;|\t][+-]?[\d.]+[,;|\t\r\n]))[^\r\n]*"
_DECIMAL_COMMA = re.compile(r" *[+-]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)? *")


class Row(NamedTuple):
    cells: list[str]
    start: int  # It takes up lines[start:stop].
    stop: int


class Split(NamedTuple):
    """How well a separator divides some lines. Of two, the greater is the better."""

    has_numbers: bool
    rows: int  # That have the commonest width, and a header that is within a cell of it.
    digits: int  # In the cells that are numbers.
    header_fits: bool


def is_filler(line: str) -> bool:
    """Whether a line is blank, or DOS's end of a file."""
    return not line.strip(" \r\n\x1a")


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


def find_separator(lines: list[str], notation: Notation) -> tuple[str, bool]:
    """The separator, and whether the lines need `squeeze` first."""
    judged = sum(size < _CHARACTERS_JUDGED for size in accumulate(map(len, lines)))
    text = "".join(lines[: max(judged, _LEAST_LINES)])
    text = re.sub(_QUOTED, lambda q: "0" if is_number(q[0]) or notation.is_gap(q[0]) else "q", text)
    lines = [line for line in re.split(r"[\r\n]", text) if line.strip(" \t")] or [""]
    marks = {mark: _split(lines, mark, notation) for mark in "\t;|,"}
    mark = max(marks, key=marks.__getitem__) if any(max(marks.values())) else ","
    joined = "".join(f"{line}\n" for line in lines).encode(errors="replace")
    squeezed = squeeze(joined).decode().split("\n")[:-1]
    single, aligned = _split(lines, " ", notation), _split(squeezed, " ", notation)
    marked, blanks = marks[mark], max(single, aligned)
    # Text holds blanks and numbers too, so with equal rows the mark has to look wrong.
    cells = (cell for line in lines[-_LEAST_LINES:] for cell in _first_cells(line, mark))
    cells = (cell for cell in cells if mark == "," or not is_number(cell))  # as 1 234,5 is
    looks_wrong = any(map(_holds_columns, cells)) or ("\t\t" in text and blanks > marked)
    more_rows = not marked.has_numbers or blanks.rows + looks_wrong > marked.rows
    better = more_rows and blanks.digits >= marked.digits
    if better and blanks.has_numbers and (aligned.has_numbers or " " in squeezed[-1]):
        is_triangle = aligned.rows == 1 and single.rows < len(lines)
        is_aligned = aligned > single or (aligned == single and squeezed[-1] != lines[-1])
        return " ", is_triangle or (is_aligned and not _have_gaps(lines[-aligned.rows :]))
    if mark == "," and _is_one_column(lines, notation):
        return ";", False
    return mark, False


def _split(lines: list[str], separator: str, notation: Notation) -> Split:
    width = mode(line.count(separator) for line in reversed(lines))
    rows = digits = 0
    for line in reversed(lines if width else []):
        cells, excess = _first_cells(line, separator), line.count(separator) - width
        numbers = [cell for cell in cells if is_number(cell) and not cell.endswith(",")]
        words = sum(not notation.is_gap(cell) for cell in cells)
        if digits and not numbers and words >= min(2, len(cells)):  # The header, or a title.
            fits = not excess and 2 * separator not in line
            return Split(True, rows + (abs(excess) <= 1 and separator in line), digits, fits)
        if not excess:
            rows, digits = rows + 1, digits + sum(map(str.isdigit, "".join(numbers)))
    return Split(digits > 0, rows, digits, False)


def _have_gaps(lines: list[str]) -> bool:
    """Whether two single spaces enclose a gap, as pandas writes it, and align nothing."""
    rows = [line.split(" ") for line in lines]
    if "" in rows[0][1:-1] and not any(map(is_number, rows[0])):  # Names have no gaps.
        return False
    if len(set(map(len, rows))) > 1 or len({tuple(map(bool, row)) for row in rows}) == 1:
        return False
    spans = [[cell.span() for cell in re.finditer(r"\S+", line)] for line in lines[-_LEAST_LINES:]]
    edges = (zip(*column, strict=True) for column in zip(*spans, strict=False))
    return not all(len(set(starts)) == 1 or len(set(ends)) == 1 for starts, ends in edges)


def _first_cells(line: str, separator: str | None) -> list[str]:
    return line.split(separator, _CELLS_JUDGED)[:_CELLS_JUDGED]


def _is_one_column(lines: list[str], notation: Notation) -> bool:
    """Whether one name stands above rows like `1,5`, which then have decimal commas."""
    single = [bool(_DECIMAL_COMMA.fullmatch(s)) if "," in s else is_number(s) for s in lines]
    first = single.index(True) if True in single else 0
    filled = sum(not notation.is_gap(line) for line in lines[first:])
    is_named = first > 0 and "," not in lines[first - 1]
    return (is_named or notation.decimal == ",") and 2 * sum(single) > filled


def _holds_columns(cell: str) -> bool:
    """Whether a cell is several numbers, or a number aligned with something else."""
    numbers = sum(map(is_number, _first_cells(cell, None)))
    return numbers + ("  " in cell.strip()) > 1


def without_comments(lines: bytes) -> bytes:
    """Empty comments and Markdown's fences. A `#` may also begin a word, or a row's label."""
    if not (b"#" in lines or b"`" in lines) or not re.search(rb"#\W|```", lines):
        return lines
    return re.sub(f"({_QUOTED})|{_COMMENT}".encode(), rb"\1", lines)


def squeeze(lines: bytes, keep_text: bool = False) -> bytes:
    """One space for each run of blanks, and none at the ends of these whole lines.

    Quoted text stays as it is only with `keep_text`, which is slower.
    """
    codes = np.frombuffer(lines, np.uint8)
    blank = (codes == _SPACE) | (codes == ord("\t"))
    for cell in re.finditer(_QUOTED.encode(), lines) if keep_text else ():
        blank[cell.start() : cell.end()] = False
    if b"\t" in lines:
        codes = np.maximum(codes, blank * _SPACE)
    blank[1:] &= codes[:-1] <= _SPACE  # One that follows a cell stays,
    codes = _without(blank, codes)
    trailing = codes == _SPACE  # unless it ends the line.
    trailing[:-1] &= (codes[1:] == ord("\n")) | (codes[1:] == ord("\r"))
    return _without(trailing, codes).tobytes()


def _without(dropped: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """As codes[~dropped], but three times as fast."""
    if not dropped.any():
        return codes
    kept = from_numpy(codes).filter(from_numpy(~dropped))
    return np.frombuffer(kept.buffers()[1], np.uint8, len(kept))
