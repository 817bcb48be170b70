"""Arrow columns as float64, for the formats that Arrow reads.

Arrow's own conversions to and from Python values import pandas, which takes longer than reading
a small file. So arrays cross as buffers, and kernels get options but never scalars.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mvn_jax._io.notation import AMBIGUOUS, BLANK, NUMBERS, PADDING, SPACERS, number_pattern
from mvn_jax._io.source import BadRow, CellBlock, FileSource
from mvn_jax._io.text import Message, option, quoted

_CAST = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)


class ArrowSource(FileSource):
    """A source whose blocks are Arrow tables."""

    def look_further(self, columns: Sequence[int]) -> None:
        for block in self.blocks(columns):
            for cells, j in zip(block.cells.columns, columns, strict=True):
                if self.kinds[j] == BLANK and cells.type == pa.string():
                    self.kinds[j] = self.notation.kind(as_utf8(cells).to_pylist())
                elif self.kinds[j] == BLANK:
                    values = self.numbers(block._replace(cells=pa.table([cells], [""])), [j])
                    self.kinds[j] = BLANK if np.isnan(values).all() else NUMBERS
            if all(self.kinds[j] != BLANK for j in columns):
                return

    def convert(self, block: CellBlock, columns: Sequence[int]) -> tuple[np.ndarray, list[BadRow]]:
        values, bad = np.empty((len(block.cells), len(columns)), order="F"), []
        for out, cells, column in zip(values.T, block.cells.columns, columns, strict=True):
            if any(is_kind(cells.type) for is_kind in _CAST):
                _copy(cells.cast(pa.float64(), safe=False), out)
            else:  # Decimals too, which are rounded correctly only by way of text.
                bad += self._parse(cells, out, column, block.start)
            self.notation.blank_codes(out, stored_as(cells.type))
        return values, bad

    def _parse(
        self, cells: pa.ChunkedArray, out: np.ndarray, column: int, start: int
    ) -> list[BadRow]:
        decimal, thousands = self.notation.decimal, self.notation.thousands
        if pa.types.is_decimal(cells.type):
            decimal = "."
        try:
            cells = cells.cast(pa.string())
        except pa.ArrowException:
            out[:] = np.nan
            return [BadRow(start, column, "it holds no numbers.", "Leave the column out.")]
        if decimal != "," and (decimal or not matches(cells, AMBIGUOUS).any()):
            with suppress(pa.ArrowInvalid):  # Most columns need no cleaning.
                cells[:64].cast(pa.float64())  # A cast does not stop at its first failure.
                _copy(cells.cast(pa.float64()), out)
                return []

        # This byte is a no-break space in every Windows code page, and Excel puts it in numbers.
        cells = pc.utf8_trim(pc.replace_substring(as_utf8(cells), r"\xa0", " "), PADDING)
        good = matches(cells, number_pattern(decimal or ".,", thousands))
        if not decimal and (doubtful := matches(cells, AMBIGUOUS)).any():
            self._check_marks(cells, doubtful, column, start)
        gaps = matches(cells, "|".join(map(re.escape, self.notation.gap_words)))
        bad = np.flatnonzero(~(good | gaps | _flags(cells.is_null())))[:1].tolist()
        parsed, plain = np.empty(good.sum()), cells.filter(from_numpy(good))
        plain = pc.replace_substring_regex(plain, f"[{thousands}{SPACERS}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
        _copy(plain.cast(pa.float64()), parsed)
        out[good], out[~good] = parsed, np.nan
        return [BadRow(start + i, column, *self.notation.complaint(cells[i].as_py())) for i in bad]

    def _check_marks(
        self, cells: pa.ChunkedArray, doubtful: np.ndarray, column: int, start: int
    ) -> None:
        """The first rows did not show the decimal mark, so another cell here has to."""
        row = int(doubtful.argmax())
        cell = cells[row].as_py()
        if not (matches(cells, f".*[{cell[-4]}].*") & ~doubtful).any():
            doubt = f"{quoted(cell)} is ambiguous. If its mark is for decimals, use "
            same, other = option(decimal=cell[-4]), option(decimal=".,".replace(cell[-4], ""))
            where = f"{self.where(start + row, column)}: "
            raise ValueError(Message(where, doubt, same, " and if for thousands, use ", other))


def as_utf8(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells of a text file hold its bytes unchecked, and some kernels need valid text."""
    try:
        return cells.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        raw = cells.cast(pa.binary()).to_pylist()
        return pa.chunked_array([[cell.decode(errors="backslashreplace") for cell in raw]])


def stored_as(kind: pa.DataType) -> np.dtype:
    return np.dtype(f"f{kind.byte_width}" if pa.types.is_floating(kind) else float)


def from_numpy(vector: np.ndarray) -> pa.Array:
    data = np.packbits(vector, bitorder="little") if vector.dtype == bool else vector
    data = np.ascontiguousarray(data, data.dtype.newbyteorder("="))
    kind = pa.from_numpy_dtype(vector.dtype.newbyteorder("="))
    return pa.Array.from_buffers(kind, len(vector), [None, pa.py_buffer(data)])


def matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return _flags(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True))


def _flags(flags: pa.ChunkedArray) -> np.ndarray:
    out = np.empty(len(flags))
    _copy(flags.cast(pa.float64()), out)
    return out == 1


def _copy(doubles: pa.ChunkedArray, out: np.ndarray) -> None:
    for part in filter(len, doubles.chunks):
        valid, data = part.buffers()
        here, out = out[: len(part)], out[len(part) :]
        here[:] = np.frombuffer(data, np.float64, len(part), 8 * part.offset)
        if part.null_count:
            bits = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")
            np.putmask(here, bits[part.offset :][: len(part)] == 0, np.nan)
