"""NumPy's .npy files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from mvn_jax._io.notation import NUMBERS, Notation
from mvn_jax._io.source import CHUNK_BYTES, Source, unique_names


class NpySource(Source):
    def __init__(self, path: Path, label: str, notation: Notation) -> None:
        super().__init__(path, label, notation)
        self.rows, width = self._map().shape
        self.names, self.kinds = unique_names([""] * width), [NUMBERS] * width

    def _map(self) -> np.ndarray:
        remedy = "Save an array of real numbers, of shape (rows, columns), with numpy.save."
        try:
            array = np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))
        except (ValueError, EOFError, TokenError):
            raise ValueError(f"{self.label} is cut short or holds objects. {remedy}") from None
        if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
            raise ValueError(f"{self.label} holds {array.dtype} of shape {array.shape}. {remedy}")
        return array[:, None] if array.ndim == 1 else array

    def blocks(
        self, columns: Sequence[int], verbatim: bool = False
    ) -> Iterator[tuple[np.ndarray, float]]:
        step = max(1, CHUNK_BYTES // (8 * len(self.names)))
        everything = list(columns) == list(range(len(self.names)))
        for start in range(0, self.rows, step):
            # Mapped pages count as memory in use until unmapped, so each window has its own map.
            window = self._map()[start : start + step]
            yield window if everything else window[:, columns], (start + len(window)) / self.rows

    def numbers(self, block: np.ndarray, columns: Sequence[int], start: int) -> np.ndarray:
        values = np.array(block, np.float64, order="F")  # Column statistics are faster this way.
        self.notation.blank_codes(values, single=block.dtype == np.float32)
        return values
