"""CSV and other delimited text. Cells are read as text, so no type guessed early can lose one."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .arrow import ArrowSource
from .layout import find_layout, is_filler, split_rows
from .notation import BLANK, NUMBERS, ROW_INDEX, Notation, is_number
from .source import CHUNK_BYTES, unique_names
from .text import quoted

_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 16, 200  # The sample has at least this much of both.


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
        self._has_rows = any(line.strip() for line in lines[layout.data_line :])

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
    def _open(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """The file as stored, and its content."""
        try:
            with pa.OSFile(str(self.path)) as file:
                yield file, pa.CompressedInputStream(file, "gzip") if self.gzipped else file
        except (UnicodeDecodeError, pa.ArrowInvalid) as error:
            if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
                problem = "is not UTF-8 text, Parquet or .npy. Save it as CSV in UTF-8."
            else:
                problem = "has a row that never ends. Look for a quote that is not closed."
            raise ValueError(f"{self.label} {problem}") from None
        except OSError:
            raise ValueError(f"{self.label} is damaged or cut short. Copy it again.") from None

    @contextmanager
    def _lines(self) -> Iterator[io.TextIOWrapper]:
        with self._open() as (_, content), io.TextIOWrapper(content, "utf-8", newline="") as text:
            yield text

    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[pa.Table, float]]:
        # Gaps that Arrow spots while it splits the rows spare their column the slower cleaning.
        words = self.notation.gap_words
        return self._blocks(columns, sorted(words | {word.upper() for word in words}))

    def verbatim_blocks(self) -> Iterator[tuple[pa.Table, float]]:
        return self._blocks(range(len(self.names)), [])

    def _blocks(self, columns: Sequence[int], gaps: list[str]) -> Iterator[tuple[pa.Table, float]]:
        if not self._has_rows:
            return
        with self._open() as (file, content):
            size, batches, start, held = file.size(), [], 0, 0
            content.read(len(self.preamble))
            for batch in self._batches(content, gaps):
                self._check_quotes(batch, start)
                batches.append(batch)
                start, held = start + len(batch), held + batch.get_total_buffer_size()
                if held >= 2 * CHUNK_BYTES:
                    yield pa.Table.from_batches(batches).select(columns), file.tell() / size
                    batches, held = [], 0
            if batches:
                yield pa.Table.from_batches(batches).select(columns), 1.0

    def _batches(self, content: pa.NativeFile, gaps: list[str]) -> Iterator[pa.RecordBatch]:
        ragged: list[tuple[int, str, int]] = []
        skipped, separator = 0, self.layout.separator

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            nonlocal skipped
            if self._is_padding(row.text):
                skipped += 1
                return "skip"
            ragged.append((row.number - 1 - skipped, row.text, row.actual_columns))
            return "error"

        keys = [str(j) for j in range(self.layout.width)]
        try:
            yield from pyarrow.csv.open_csv(
                content,
                pyarrow.csv.ReadOptions(
                    column_names=keys, block_size=self._block_size, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()),
                    null_values=gaps,
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            if not ragged:
                raise
            row, text, cells = ragged[0]
            raise ValueError(
                f"{self.label}, {self.place(row)}: the table has {len(keys)} columns, but"
                f" {quoted(text)} has {cells}. Correct or delete the row, and put quotes around"
                " cells that hold the separator."
            ) from None

    def _is_padding(self, text: str) -> bool:
        return is_filler(text.replace(self.layout.separator, "").strip())

    def _check_quotes(self, batch: pa.RecordBatch, start: int) -> None:
        """A quote that is not closed in a text column would swallow the rows after it."""
        separator = re.escape(self.layout.separator)
        whole_row = rf"[\r\n]([^\r\n{separator}]*{separator}){{{min(self.layout.width - 1, 500)}}}"
        for j, kind in enumerate(self.kinds):
            if kind != NUMBERS and b"\n" in bytes(batch[j].buffers()[2]):
                found = pc.indices_nonzero(pc.match_substring_regex(batch[j], whole_row))
                for row in found.to_pylist():
                    cell = batch[j][row].as_py()
                    if any(map(is_number, re.split(f"[\r\n{separator}]", cell)[1:])):
                        problem = f"{quoted(cell)} runs on into the next rows. Close its quote."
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
