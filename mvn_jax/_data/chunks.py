"""A run of host rows, with NaN in their gaps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from mvn_jax._kernels import blas
from mvn_jax._runtime.types import Names
from mvn_jax._summary import Summary

CHUNK_VALUES = 2**20


class Chunk(NamedTuple):
    values: Float[np.ndarray, "m d"]  # any covariates come first
    weights: Float[np.ndarray, " m"] | None
    epsilon: Float[np.ndarray, " d"]  # of the type that each column was stored in
    columns: Names = None

    @property
    def counts(self) -> np.ndarray:
        return np.ones(len(self.values)) if self.weights is None else self.weights

    def rows(self, chosen: slice | np.ndarray) -> "Chunk":
        weights = None if self.weights is None else self.weights[chosen]
        return self._replace(values=self.values[chosen], weights=weights)

    def copy(self) -> "Chunk":
        """One that may be kept: an iterator may reuse its buffer for the next chunk."""
        weights = None if self.weights is None else self.weights.copy()
        return self._replace(values=self.values.copy(order="K"), weights=weights)

    def select(self, places: Sequence[int]) -> "Chunk":
        """These columns, in this order."""
        names = self.columns and tuple(self.columns[place] for place in places)
        return Chunk(self.values[:, places], self.weights, self.epsilon[list(places)], names)

    def split(self) -> Iterator["Chunk"]:
        size = 2 * chunk_rows(self.values.shape[1])
        for start in range(0, max(len(self.values), 1), size):  # an empty one still has its width
            yield self.rows(slice(start, start + size))

    def summarized(self, dtype: DTypeLike = np.float64) -> Summary | None:
        """None if a row of positive weight is not finite."""
        reduction = blas.summarize_array(self.values, self.weights, dtype)
        if reduction is None:
            return None
        n, mean, root, rows = reduction
        return Summary(n, mean, root, rows, 0, self.epsilon, self.columns)

    def checked_summary(self) -> Summary:
        """Of rows that are known to be finite."""
        summary = self.summarized()
        assert summary is not None
        return summary


Piece = Chunk | Summary


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    chunks = [chunk for chunk in chunks if len(chunk.values)] or chunks[-1:]
    if len(chunks) == 1:
        return chunks[0]
    weighted = any(chunk.weights is not None for chunk in chunks)
    return Chunk(
        np.concatenate([chunk.values for chunk in chunks]),
        np.concatenate([chunk.counts for chunk in chunks]) if weighted else None,
        np.max([chunk.epsilon for chunk in chunks], axis=0),
        chunks[-1].columns,
    )


def chunk_rows(d: int) -> int:
    """Each merge of summaries costs d^3, so a chunk has several rows for each column."""
    return max(CHUNK_VALUES // d, min(8 * d, 2**27 // d))
