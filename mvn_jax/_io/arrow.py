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

from mvn_jax._io.notation import AMBIGUOUS, NUMBER, PADDING
from mvn_jax._io.source import Source


class ArrowSource(Source):
    """A source whose blocks are Arrow tables."""

    def numbers(self, block: pa.Table, columns: Sequence[int], start: int) -> np.ndarray:
        values = np.empty((len(block), len(columns)), order="F")
        for out, cells, column in zip(values.T, block.columns, columns, strict=True):
            if is_numeric(cells.type) or pa.types.is_boolean(cells.type):
                _copy(cells.cast(pa.float64(), safe=False), out)
            else:
                self._parse(cells, out, column, start)
            self.notation.blank_codes(out, single=cells.type == pa.float32())
        return values

    def _parse(self, cells: pa.ChunkedArray, out: np.ndarray, column: int, start: int) -> None:
        try:
            cells = cells.cast(pa.string())
        except pa.ArrowException:
            problem = "it holds no numbers. Leave the column out."
            raise self.cell_error(start, column, problem) from None
        decimal = self.notation.decimal
        if decimal != ",":
            with suppress(pa.ArrowInvalid):  # Most columns need no cleaning.
                cells[:64].cast(pa.float64())  # A cast does not stop at its first failure.
                return _copy(cells.cast(pa.float64()), out)

        cells = pc.replace_substring(pc.utf8_trim(cells, PADDING), "\u2212", "-")
        foreign = {".": ".*,.*", ",": r".*\..*", "": AMBIGUOUS}[decimal]
        good = matches(cells, NUMBER) & ~matches(cells, foreign)
        gaps = matches(cells, "|".join(map(re.escape, self.notation.gap_words)))
        bad = ~(good | gaps | _flags(cells.is_null()))
        if bad.any():
            row = int(bad.argmax())
            raise self.cell_error(start + row, column, self.notation.complaint(cells[row].as_py()))
        parsed = np.empty(good.sum())
        plain = pc.replace_substring(cells.filter(from_numpy(good)), ",", ".")
        _copy(plain.cast(pa.float64()), parsed)
        out[good], out[~good] = parsed, np.nan


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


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
