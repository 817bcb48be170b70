"""Where the table is in a text file, from its first lines: separator, title, header and data."""

import csv
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from mvn_jax._io.notation import BLANK, NUMBERS, PADDING, Notation, is_number
from mvn_jax._io.text import quoted

_DECIMAL_COMMA = re.compile(r"(^|[;\t|])( *[+-]?\d*),(\d+(?:[eE][+-]?\d+)? *)(?=$|[;\t|])")


class Row(NamedTuple):
    cells: list[str]
    start: int  # It takes up lines[start:stop].
    stop: int


@dataclass(frozen=True)
class Layout:
    separator: str
    header: list[str] | None  # As wide as the rows.
    title_lines: int
    data_line: int  # Lines before the first row of data.
    width: int
    sample: list[list[str]]


def is_filler(line: str) -> bool:
    """Whether a line is blank, or the fence around a table copied from Markdown."""
    return not line.strip(" \r\n") or line.startswith("```")


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=separator), 0
    for cells in reader:
        if cells:
            yield Row(cells, start, reader.line_num)
        start = reader.line_num


def find_layout(lines: list[str], notation: Notation) -> Layout:
    """Raises ValueError with the rest of a sentence that begins with the file's name."""
    separator = _find_separator(lines, notation)
    rows = [row for row in split_rows(lines, separator) if not is_filler(lines[row.start])]
    filled = [row for row in rows if "".join(row.cells).strip()]
    if not filled:
        raise ValueError("is empty. Check the step that wrote it.")
    width = mode(len(row.cells) for row in reversed(filled))
    top = _find_header(filled, width, notation)
    if top is None:
        first = next(row for row in rows if len(row.cells) == width)
        for row in rows[: rows.index(first)]:
            if not row.cells[0].startswith("#") and (row.cells[1:] or is_number(row.cells[0])):
                raise _width_error(row, width)
    title_lines, data_line = (top.start, top.stop) if top else (first.start, first.start)
    sample = [row.cells for row in rows if row.start >= data_line and len(row.cells) == width]
    header = _fit_header(top, sample, width, lines[data_line:]) if top else None
    return Layout(separator, header, title_lines, data_line, width, sample)


def _find_separator(lines: list[str], notation: Notation) -> str:
    lines = [line.rstrip("\r\n") for line in lines if not is_filler(line)][:200]
    # Hide decimal commas: in `1,5;2,5` a sniffer would take them for the separator.
    masked = [_DECIMAL_COMMA.sub(r"\1\2.\3", line) for line in lines]
    marks = {mark for mark in ";\t|" if 4 * sum(mark in line for line in masked) > len(masked)}
    if marks:
        # The sniffer is misled by a title, and by commas in the names above rows that have none.
        rows = list(dropwhile(marks.isdisjoint, masked))
        if "," in masked[0] and len({line.count(",") for line in masked}) == 1:
            rows = masked  # Only the header tells that `1,a;b;c` is two cells.
        elif len(rows) > 1 and "," not in "".join(rows[1:]):
            rows = rows[1:]
        separator = _sniff(rows)
        if separator != ",":
            return separator
    first = next((i for i, line in enumerate(masked) if is_number(line)), None)
    body = [line for line in masked[first:] if not notation.is_gap(line)]
    if first and "," not in lines[first - 1] and 2 * sum(map(is_number, body)) > len(body):
        return ";"  # One name above rows like `1,5`: a single column, with decimal commas.
    last = lines[-1] if lines else ""
    if "," not in last and len(last.split()) > 1 and any(map(is_number, last.split())):
        if "  " in last.strip():
            raise ValueError("has columns aligned with spaces. Save it as CSV.")
        if 2 * sum(line.count(" ") == last.count(" ") for line in lines) > len(lines):
            return " "
    return ","


def _sniff(lines: list[str]) -> str:
    import duckdb

    # DuckDB sees only this copy, so it never takes a user's path for a pattern or a URL.
    offline: dict = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=offline) as connection:
        sample = Path(folder, "sample.csv")
        sample.write_text("\n".join(lines) + "\n", encoding="utf-8")
        literal = str(sample).replace("'", "''")  # Binding a parameter would import pandas.
        try:
            ((separator, width),) = connection.sql(
                f"SELECT Delimiter, len(Columns) FROM sniff_csv('{literal}', all_varchar = true,"
                " ignore_errors = true, comment = '')"
            ).fetchall()
        except duckdb.Error:
            return ","
    return separator if width > 1 else ","


def _find_header(rows: list[Row], width: int, notation: Notation) -> Row | None:
    """The row that puts the most words over the numeric columns, before the numbers begin."""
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
            return row  # A frame without names, as pandas writes it.
        if len(row.cells) == width and 2 * len(numbers) > kinds.count(NUMBERS):
            below = [split(other)[0] for other in rows[i + 1 : i + 51]]
            if best_rank[0] < len(numbers) / 2 and _are_labels(numbers, below):
                return row
            if len(numbers) >= len(words):
                break
        remark = row.cells[0].startswith(("# ", "sep="))
        rank = (len(words), len(row.cells) == width, section * (NUMBERS in kinds), not remark)
        plausible = abs(len(row.cells) - width) <= 1 and (width > 1 or not any(row.cells[1:]))
        if plausible and len(words) > len(numbers) and rank > best_rank:
            best, best_rank = row, rank
    if best and len(best.cells) == 1 and width > 2:
        return None
    return best


def _are_labels(numbers: list[str], below: list[list[str]]) -> bool:
    """Whether a row of numbers names the columns: 0, 1, 2 from pandas, years, wavelengths."""

    def ascend(cells: list[str]) -> list[int]:
        whole = [int(cell) for cell in cells if cell.isdecimal()]
        return whole if len(whole) == len(cells) > 1 and whole == sorted(set(whole)) else []

    labels = ascend(numbers)
    if not labels or not below:
        return False
    all_fractional = not any(cell.lstrip("-").isdecimal() for row in below for cell in row)
    if labels == list(range(len(labels))) or 1900 <= labels[0] < labels[-1] <= 2100:
        span = labels[-1] - labels[0]
        alike = [row for row in map(ascend, below) if row and row[-1] - row[0] <= 2 * span]
        return all_fractional or (labels != [0, 1] and not alike)
    return all_fractional and len(below) >= 20


def _fit_header(top: Row, sample: list[list[str]], width: int, data: list[str]) -> list[str]:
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
        # R's write.table gives its row names no header cell.
        names = [cells[0] for cells in sample]
        counted = len(names) > 2 and names == [str(i + 1) for i in range(len(names))]
        if counted or data[0].startswith('"') or Notation().kind(names) != NUMBERS:
            return ["", *header]
    raise _width_error(top, width)


def _width_error(row: Row, width: int) -> ValueError:
    return ValueError(
        f"has {len(row.cells)} cells on line {row.start + 1}, which begins {quoted(row.cells[0])},"
        f" but {width} in the rows below. Give each column one name, and put quotes around cells"
        " that hold the separator."
    )
