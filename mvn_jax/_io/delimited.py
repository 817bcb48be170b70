"""CSV and other delimited text."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mvn_jax._io.arrow import ArrowSource, matches
from mvn_jax._io.layout import find_layout, is_filler, split_rows
from mvn_jax._io.notation import BLANK, NUMBERS, ROW_INDEX, Notation, is_number
from mvn_jax._io.source import CHUNK_BYTES, unique_names
from mvn_jax._io.text import quoted

_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 16, 200  # The sample has at least this much of both.
_LINE_WITH_ODD_QUOTES = re.compile(rb'(?m)^(?:[^"\n]*+"[^"\n]*+")*+[^"\n]*+"')


class DelimitedSource(ArrowSource):
    def __init__(self, path: Path, label: str, notation: Notation, gzipped: bool) -> None:
        super().__init__(path, label, notation)
        self.gzipped = gzipped
        with self._lines() as file:
            lines = file.readlines(_SAMPLE_BYTES)
            lines += islice(file, max(0, _SAMPLE_LINES - len(lines)))
        self._block_size = max(1 << 20, 32 * max(map(len, lines), default=0))
        try:
            unmarked = [line.removeprefix("\ufeff") for line in lines]
            self.layout = layout = find_layout(unmarked, notation)
        except csv.Error:
            raise ValueError(f"{label} has a quote that is never closed. Close it.") from None
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None
        self.preamble = "".join(lines[: layout.data_line]).encode()
        self._keys = [str(j) for j in range(layout.width)]

        header = layout.header or [""] * layout.width
        columns = [[row[j] for row in layout.sample] for j in range(layout.width)]
        self.names, self.kinds = unique_names(header), list(map(notation.kind, columns))
        for j in range(layout.width) if layout.header else [layout.width - 1]:
            if not header[j].strip() and not "".join(columns[j]).strip():
                self.kinds[j] = "empty"
            elif layout.header and re.fullmatch(r"Unnamed: 0(\.\d+)?", header[j]):
                self.kinds[j] = ROW_INDEX
        if layout.header and not header[0].strip() and self.kinds[0] not in (BLANK, "empty"):
            self.kinds[0] = ROW_INDEX
        numeric = (c for c, kind in zip(columns, self.kinds, strict=True) if kind == NUMBERS)
        self.notation = notation.with_decimal_of(cell for cells in numeric for cell in cells)

        if not all(map(is_filler, unmarked[: layout.title_lines])):
            self.notes.append(f"{label}: the table begins on line {layout.title_lines + 1}")
        if layout.header is None:
            self.notes.append(f"{label}: no header, so the first row is data")
        if self.notation.decimal == ",":
            self.notes.append(f"{label}: commas are read as decimal marks")

    @contextmanager
    def _open(self) -> Iterator[tuple[io.BufferedReader, Any]]:
        """The file as stored, and its content."""
        try:
            with self.path.open("rb") as file:
                yield file, gzip.GzipFile(fileobj=file) if self.gzipped else file
        except UnicodeDecodeError:
            problem = "is not UTF-8 text, Parquet or .npy. Save it as CSV in UTF-8."
            raise ValueError(f"{self.label} {problem}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError(f"{self.label} is damaged or cut short. Copy it again.") from None

    @contextmanager
    def _lines(self) -> Iterator[io.TextIOWrapper]:
        with self._open() as (_, content), io.TextIOWrapper(content, "utf-8", newline="") as text:
            yield text

    def blocks(
        self, columns: Sequence[int], verbatim: bool = False
    ) -> Iterator[tuple[pa.Table, float]]:
        size, start = self.path.stat().st_size, 0
        with self._open() as (file, content):
            content.read(len(self.preamble))
            while piece := _read_rows(content):
                table = None if verbatim else self._as_numbers(piece, columns)
                if table is None:
                    table = self._as_text(piece, start)
                if b'"' in piece:
                    self._check_quotes(table, start)
                yield table.select([self._keys[j] for j in columns]), file.tell() / size
                start += len(table)

    def _as_numbers(self, piece: bytes, columns: Sequence[int]) -> pa.Table | None:
        """The fast way, on all cores. It gives up at the first cell that needs a closer look."""
        numeric = {self._keys[j]: pa.float64() for j in columns}
        gaps = self.notation.gap_words
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(self._keys, pa.string()) | numeric,
            include_columns=self._keys if b'"' in piece else list(numeric),
            null_values=sorted(gaps | {word.upper() for word in gaps} | {w.title() for w in gaps}),
            decimal_point=self.notation.decimal or ".",
        )
        try:
            return self._split(piece, convert)
        except pa.ArrowInvalid:
            return None

    def _as_text(self, piece: bytes, start: int) -> pa.Table:
        ragged: list[pyarrow.csv.InvalidRow] = []

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip" if self._is_padding(row.text) else "error"

        def near(offset: int) -> str:
            row = start + 1 + piece.count(b"\n", 0, offset)
            return f"{self.label}, near row {row}"

        try:
            piece.decode()  # Fails more clearly than Arrow does.
        except UnicodeDecodeError as error:
            problem = "the text is not UTF-8. Save the file as CSV in UTF-8."
            raise ValueError(f"{near(error.start)}: {problem}") from None
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._keys, pa.string()))
        try:
            return self._split(piece, convert, on_ragged)
        except pa.ArrowInvalid:
            if not ragged or self._is_padding(ragged[-1].text):
                opening = _LINE_WITH_ODD_QUOTES.search(piece)
                problem = "a row never ends. Look for a quote that is not closed."
                raise ValueError(f"{near(opening.start() if opening else 0)}: {problem}") from None
        row = ragged[-1]
        raise ValueError(
            f"{self.label}, {self.place(start + row.number - len(ragged))}: the table has"
            f" {row.expected_columns} columns, but {quoted(row.text)} has {row.actual_columns}."
            " Correct or delete the row, and put quotes around cells that hold the separator."
        )

    def _split(self, piece: bytes, convert: Any, on_ragged: Callable | None = None) -> pa.Table:
        # Only a single thread can number the ragged rows.
        read = pyarrow.csv.ReadOptions(
            column_names=self._keys, block_size=self._block_size, use_threads=on_ragged is None
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=self.layout.separator,
            newlines_in_values=b'"' in piece,
            invalid_row_handler=on_ragged,
        )
        # Arrow's threads may drop their input late. If Python owns it and is exiting, that aborts.
        copy = pa.allocate_buffer(len(piece))
        pa.FixedSizeBufferWriter(copy).write(piece)
        return pyarrow.csv.read_csv(pa.BufferReader(copy), read, parse, convert)

    def _is_padding(self, text: str) -> bool:
        return is_filler(text.replace(self.layout.separator, "").strip())

    def _check_quotes(self, table: pa.Table, start: int) -> None:
        """A quote that is not closed in a text column would swallow the rows after it."""
        separator = self.layout.separator
        for j, cells in enumerate(table.columns):
            if cells.type == pa.string():
                for row in np.flatnonzero(
                    matches(cells, rf"(?s).*[\r\n].*[{separator}].*")
                ).tolist():
                    for line in cells[row].as_py().splitlines()[1:]:
                        parts = line.split(separator)
                        if len(parts) == self.layout.width and any(map(is_number, parts)):
                            problem = (
                                f"the cell runs on into the row {quoted(line)}. Close its quote."
                            )
                            raise self.cell_error(start + row, j, problem)

    def place(self, row: int) -> str:
        """Empty lines and line breaks in cells are not rows, so the line has to be looked up."""
        if row < 10_000_000:  # Further down, that would keep the user waiting.
            with suppress(csv.Error, ValueError), self._lines() as file:
                layout = self.layout
                lines = (
                    layout.data_line + start + 1
                    for cells, start, _ in split_rows(
                        islice(file, layout.data_line, None), layout.separator
                    )
                    if len(cells) == layout.width or not self._is_padding("".join(cells))
                )
                for line in islice(lines, row, None):
                    return f"row {row + 1} (line {line})"
        return super().place(row)


def _read_rows(content: io.BufferedReader) -> bytes:
    """The next few megabytes, up to the end of a row."""
    parts = [content.read(CHUNK_BYTES), content.readline()]
    quotes = sum(part.count(b'"') for part in parts if b'"' in part)
    # An odd count is a line break inside a cell or, if it stays odd, a lone mark such as 5".
    while quotes % 2 and len(parts) < 10_000:
        parts.append(content.readline())
        quotes += parts[-1].count(b'"')
    return b"".join(parts)
