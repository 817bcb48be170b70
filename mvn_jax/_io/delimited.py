"""CSV and other text: reading it a piece at a time, and naming the place of what is wrong."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mvn_jax._io.arrow import ArrowSource, matches
from mvn_jax._io.evidence import JUDGED
from mvn_jax._io.layout import find_layout
from mvn_jax._io.notation import BLANK, NUMBERS, ROW_INDEX, is_number
from mvn_jax._io.separators import (
    Row,
    is_filler,
    split_lines,
    split_rows,
    squeeze,
    without_comments,
)
from mvn_jax._io.source import BadRow, CellBlock, RowError, ahead, block_bytes, unique_names
from mvn_jax._io.text import Message, legible, option, quoted

LONGEST_LINE = 16_000_000  # Bytes. 100,000 numbers with all their digits take 2,600,000.
_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 16, 200  # The sample has at least this much of both,
_LARGEST_SAMPLE = 1 << 25  # unless that takes more bytes than this.
_MOST_ROWS_SEARCHED = 10_000_000  # For a line number. Further down, the user would have to wait.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
_TOO_LONG = re.compile(rb"[^\r\n]{%d}" % (LONGEST_LINE + 1))
_OPEN_QUOTE = re.compile(rb'"(?<![^,;|\s]")(?:[^"]++|"")*+\Z')


class DelimitedSource(ArrowSource):
    def look(self) -> None:
        lines = self._look_at(whole=False)
        if self.layout.is_triangle:  # Only its last row tells the width.
            lines = self._look_at(whole=True)
        layout = self.layout
        self.is_triangle, self.first_rows = layout.is_triangle, layout.sample
        self.header_lines = header_lines = layout.header_lines
        self.preamble = "".join(lines[: header_lines.stop]) or "\ufeff" * (lines[0][0] == "\ufeff")
        self.least_rows = sum(any(map(str.strip, row)) for row in layout.sample)
        self._block_size = max(1 << 20, 512 * layout.width, 32 * max(map(len, lines)))
        self._keys = [str(j) for j in range(layout.width)]

        header = layout.header or [""] * layout.width
        columns = list(zip(*layout.sample, strict=True)) or [()] * layout.width
        self.names, self.kinds = unique_names(header), list(map(self.notation.kind, columns))
        for j in range(layout.width) if layout.header else [layout.width - 1]:
            if not header[j].strip() and not "".join(columns[j]).strip():
                self.kinds[j] = "empty"
            elif layout.header and re.fullmatch(r"Unnamed: 0(\.\d+)?", header[j]):
                self.kinds[j] = ROW_INDEX
        if layout.header and not header[0].strip() and self.kinds[0] not in (BLANK, "empty"):
            self.kinds[0] = ROW_INDEX
        numeric = [c for c, kind in zip(columns, self.kinds, strict=True) if kind == NUMBERS]
        self.notation = self.notation.with_marks_of(numeric, layout.separator)

        if not all(is_filler(line.lstrip("\ufeff")) for line in lines[: header_lines.start]):
            self.notes.append(f"{self.label}: the table begins on line {header_lines.start + 1}")
        if layout.header is None:
            self.notes.append(f"{self.label}: no header, so the first row is data")
        if len(header_lines) > 1:
            self.notes.append(f"{self.label}: the names are joined from {len(header_lines)} lines")
        if self.notation.decimal == ",":
            self.notes.append(f"{self.label}: commas are read as decimal marks")
        if any(legible(name) != name for name in header):
            self.notes.append(self._misread(f"{self.label}: some names are not"))

    def _look_at(self, whole: bool) -> list[str]:
        """Find the layout from the first lines, or from all, and return them."""
        lines: list[str] = []
        skip = self.reading.skip or 0
        for piece, _ in self._pieces(_SAMPLE_BYTES):
            lines += split_lines(piece)
            if whole or len(lines) <= skip:
                continue
            if len(lines) >= skip + _SAMPLE_LINES or sum(map(len, lines[skip:])) > _LARGEST_SAMPLE:
                break
        if 4 * sum(line.count("\0") for line in lines) > len(lines):
            raise ValueError(self._misread(f"{self.label} is not Parquet, .npy or", "utf-16"))
        try:
            # The byte is a no-break space in every Windows code page.
            clean = [line.removeprefix("\ufeff").replace("\udca0", "\xa0") for line in lines]
            self.layout = find_layout(clean, self.reading)
        except ValueError as error:
            raise ValueError(Message(f"{self.label} ", error.args[0])) from None
        return lines

    def _misread(self, subject: str, other: str = "cp1252") -> Message:
        problem = f"{subject} {self.reading.encoding.upper()} text. Name its encoding, as in "
        return Message(problem, option(encoding=other), ".")

    def _pieces(self, size: int, skip: int = 0) -> Iterator[tuple[bytes, float]]:
        """Whole rows in UTF-8, and the share of the file read. Bytes that are no text are kept."""
        with self.path.open("rb") as start:
            magic, encoding = start.read(10), self.reading.encoding
        codec = next((name for name, mark in _COMPRESSIONS.items() if re.match(mark, magic)), None)
        file = pa.OSFile(os.fsencode(self.path))
        content = pa.input_stream(file, codec)
        try:
            with io.TextIOWrapper(content, encoding, "surrogateescape", "") as text:
                as_stored = codecs.lookup(encoding).name == "utf-8"
                read = content.read if as_stored else lambda size: _bytes(text.read(size))
                rest: Any = bytearray(read(skip)[skip:])
                while more := read(max(size, len(rest))):
                    rest += more
                    if end := self._cut(rest):
                        piece, rest = rest, rest[end:]
                        del piece[end:]  # In place, as a slice would be a copy.
                        yield piece, file.tell() / self.size
                if rest:
                    yield rest + b"\n", 1
        except UnicodeError:
            raise ValueError(self._misread(f"{self.label} is not")) from None
        except OSError:
            raise ValueError(f"{self.label} is damaged or cut short. Copy it again.") from None

    def _cut(self, text: bytes) -> int:
        """Where the last whole row ends."""
        if _TOO_LONG.match(text):
            raise ValueError(
                f"{self.label} has a line of more than {LONGEST_LINE:,} bytes, which is the limit."
                " Put each observation on a line of its own."
            )
        end = _line_start(text, len(text) - text.endswith(b"\r"))
        # An odd count of quotes is a line break inside a cell, or a lone mark such as 5".
        while b'"' in text and _count(memoryview(text)[:end], '"') % 2:
            opening = _OPEN_QUOTE.search(text, 0, end)
            if not opening or end - opening.start() > LONGEST_LINE:
                break
            end = _line_start(text, opening.start())
        return end

    def _data(self, verbatim: bool) -> Iterator[tuple[bytes, float]]:
        """The pieces below the header, with one separator between cells."""
        skip = len(_bytes(self.preamble))
        for piece, share in self._pieces(block_bytes(self.layout.width), skip):
            piece = without_comments(piece)
            yield squeeze(piece, verbatim) if self.layout.aligned else piece, share

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[CellBlock]:
        if self.is_triangle:
            cells = [[legible(row[j]) for row in self.layout.sample] for j in columns]
            yield CellBlock(pa.table(cells, [self._keys[j] for j in columns]), 0, 1)
            return
        start, limit, ending = 0, self.reading.rows, b""
        for piece, share in ahead(self._data(verbatim)):
            if limit and start + _count(piece, "\n") + _count(piece, "\r") >= limit:
                lines = split_lines(piece)
                last = next(islice(self._rows(lines), limit - start - 1, None), None)
                piece = _bytes("".join(lines[: last.stop])) if last else piece
            table = None if verbatim else self._as_numbers(piece, columns)
            if table is None:
                # Arrow can report a ragged row only if it is valid text.
                text = piece if verbatim else piece.decode(errors="backslashreplace").encode()
                table = self._as_text(text, start)
            # With a row for each line, no quote has swallowed any.
            if b'"' in piece and len(table) != _count(piece, "\n"):
                self._check_quotes(table, start)
            yield CellBlock(table.select([self._keys[j] for j in columns]), start, share)
            start, ending = start + len(table), _last_lines(ending + piece[-_SAMPLE_BYTES:])
            if start == limit:
                break
        rows = [row.cells for row in self._rows(split_lines(ending))]
        numbered = enumerate(rows, start - len(rows))
        self.last_rows = {i: cells for i, cells in numbered if len(cells) == self.layout.width}

    def _as_numbers(self, piece: bytes, columns: Sequence[int]) -> pa.Table | None:
        """The fast way, on all cores. It gives up at the first cell that needs a closer look."""
        if not self.notation.decimal and b"." in piece and re.search(rb"\.\d{3}\b", piece):
            return None
        numeric = {self._keys[j]: pa.float64() for j in columns}
        gaps = self.notation.gap_words
        try:
            return self._split(
                piece,
                column_types=dict.fromkeys(self._keys, pa.string()) | numeric,
                include_columns=self._keys if b'"' in piece else list(numeric),
                null_values=[*gaps, *map(str.upper, gaps), *map(str.title, gaps)],
                decimal_point=self.notation.decimal or ".",
            )
        except pa.ArrowInvalid:
            return None

    def _as_text(self, piece: bytes, start: int) -> pa.Table:
        ragged: list[pyarrow.csv.InvalidRow] = []

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip" if self._is_padding(row.text) else "error"

        try:
            return self._split(
                piece, on_ragged, column_types=dict.fromkeys(self._keys, pa.string())
            )
        except pa.ArrowInvalid:
            row = ragged[-1]
        index = start + row.number - len(ragged)
        if _OPEN_QUOTE.search(_bytes(row.text)):
            problem = f"{quoted(row.text)} has a quote that is never closed."
            raise ValueError(f"{self.where(index)}: {problem}")
        found = f"{row.expected_columns} columns, but {quoted(row.text)} has {row.actual_columns}"
        remedy = "Correct it, write NA in its gaps, or quote cells that hold the separator."
        raise RowError(self, BadRow(index, None, f"the table has {found}.", remedy))

    def _split(
        self, piece: bytes, on_ragged: Callable | None = None, **options: object
    ) -> pa.Table:
        # Only a single thread can number the ragged rows, and it can take a row of any length.
        size = len(piece) if on_ragged else self._block_size
        read = pyarrow.csv.ReadOptions(
            use_threads=not on_ragged, block_size=size, column_names=self._keys
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=self.layout.separator,
            newlines_in_values=b'"' in piece,
            invalid_row_handler=on_ragged,
        )
        convert = pyarrow.csv.ConvertOptions(check_utf8=False, **options)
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
            if cells.type != pa.string():
                continue
            cells = cells.cast(pa.binary())
            for row in np.flatnonzero(matches(cells, r"(?s).*[\r\n].*")).tolist():
                for line in split_lines(cells[row].as_py())[1:]:
                    parts = line.rstrip("\r\n").split(None if self.layout.aligned else separator)
                    if len(parts) == self.layout.width > 1 and any(map(is_number, parts)):
                        problem = f"the cell runs on into the row {quoted(line.strip())}."
                        raise ValueError(
                            f"{self.where(start + row, j)}: {problem} Close its quote."
                        )

    def _rows(self, lines: Iterable[str]) -> Iterator[Row]:
        for row in split_rows(lines, self.layout.separator):
            if len(row.cells) == self.layout.width or not self._is_padding("".join(row.cells)):
                yield row

    def line(self, row: int) -> int | None:
        """Empty lines and line breaks in cells are not rows, so a line has to be looked up."""
        lines = (line for piece, _ in self._data(verbatim=False) for line in split_lines(piece))
        found = row < _MOST_ROWS_SEARCHED and next(islice(self._rows(lines), row, None), None)
        return self.layout.header_lines.stop + found.start + 1 if found else None


def _line_start(text: bytes, position: int) -> int:
    return text.rfind(b"\n", 0, position) + 1 or text.rfind(b"\r", 0, position) + 1


def _last_lines(text: bytes) -> bytes:
    return b"".join(text.splitlines(keepends=True)[-JUDGED:])


def _count(text: bytes | memoryview, character: str) -> int:
    """As bytes.count, but several times as fast."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
