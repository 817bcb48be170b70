"""NumPy's .npy files."""

from collections.abc import Iterator, Sequence
from tokenize import TokenError

import numpy as np

from mvn_jax._io.notation import NUMBERS
from mvn_jax._io.source import BadRow, CellBlock, FileSource, block_bytes, unique_names


class NpySource(FileSource):
    def look(self) -> None:
        array = self._map()
        self.least_rows, width = array.shape
        self.names, self.kinds = unique_names([""] * width), [NUMBERS] * width
        narrow = array.dtype.kind == "f" and array.itemsize < 8
        self._stored_as: np.dtype = array.dtype if narrow else np.dtype(float)

    def _map(self) -> np.ndarray:
        remedy = "Save an array of real numbers, of shape (rows, columns), with numpy.save."
        try:
            array = np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))
        except (ValueError, EOFError, TokenError):
            raise ValueError(f"{self.label} is cut short or holds objects. {remedy}") from None
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
            raise ValueError(f"{self.label} holds {array.dtype} of shape {array.shape}. {remedy}")
        return array[:, None] if array.ndim == 1 else array

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[CellBlock]:
        rows, width = self._map().shape
        rows = min(rows, self.reading.rows or rows)
        step = max(1, block_bytes(width) // (8 * width))
        everything = list(columns) == list(range(width))
        for start in range(0, rows, step):
            # Mapped pages count as memory in use until unmapped, so each window has its own map.
            window = self._map()[start : min(start + step, rows)]
            yield CellBlock(window if everything else window[:, columns], start, start / rows)

    def convert(self, block: CellBlock, columns: Sequence[int]) -> tuple[np.ndarray, list[BadRow]]:
        values = np.array(block.cells, float, order="F")  # Column statistics are faster this way.
        self.notation.blank_codes(values, self._stored_as)
        return values, []

    def epsilon(self, columns: Sequence[int]) -> np.ndarray:
        return np.full(len(columns), float(np.finfo(self._stored_as).eps))
