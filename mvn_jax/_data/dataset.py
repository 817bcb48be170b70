"""Users' data, reduced to the least that the likelihood needs."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from mvn_jax._core.model import Pilot
from mvn_jax._core.summary import Summary
from mvn_jax._data.arrays import Names
from mvn_jax._data.patterns import count_by_row, pattern_keys
from mvn_jax._data.placement import Home
from mvn_jax._data.sources import Chunk, split, weights_of
from mvn_jax._kernels.linalg import triangular_root
from mvn_jax._kernels.modes import is_traced
from mvn_jax._types import Array


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A `summary` if the rows are complete and share a mean, or else the float64 `rows`."""

    summary: Summary | None
    rows: Chunk | None
    columns: Names
    used_rows: Array
    empty_rows: Array
    missing_cells: int = 0
    home: Home | None = None  # None for host data, and under jit
    stored_as: Any = None  # the dtype that the rows were rounded to
    sample: Chunk | None = None  # evenly spaced rows, if they were asked for

    @property
    def width(self) -> int:
        return len(self.summary.mean) if self.summary else self.observed.shape[1]

    @property
    def total_weight(self) -> Array:
        if self.rows is None:
            return self.summary and self.summary.n
        return weights_of(self.rows)[self.observed.any(axis=1)].sum()

    @property
    def centre(self) -> Array:
        return self.summary.mean if self.summary else self.column_moments[0]

    def facts(self) -> dict[str, Any]:
        """What a `Fit` tells about its data."""
        rows, empty = (
            count if is_traced(count) else int(count) for count in (self.used_rows, self.empty_rows)
        )
        counts = {"rows_used": rows, "empty_rows": empty, "missing_cells": self.missing_cells}
        return counts | {
            "patterns": self.patterns,
            "columns": self.columns,
            "column_means": self.centre,
        }

    def on_host(self, dtype: Any) -> "Dataset":
        """With the summary as NumPy arrays, on which small steps need no compilation."""
        if self.summary is None:
            return self
        summary = jax.device_get(self.summary)
        mean, root = (np.asarray(part, dtype) for part in (summary.mean, summary.root))
        stored_as = summary.root.dtype if self.stored_as is None else self.stored_as
        summary = dataclasses.replace(summary, mean=mean, root=root)
        return dataclasses.replace(self, summary=summary, stored_as=stored_as)

    @functools.cached_property
    def observed(self) -> np.ndarray:
        """Which cells of `rows` count."""
        assert self.rows is not None
        return ~np.isnan(self.rows.values) & (weights_of(self.rows) > 0)[:, None]

    @functools.cached_property
    def patterns(self) -> int:
        if not self.missing_cells:
            return 1
        keys = np.sort(pattern_keys(self.observed)[count_by_row(self.observed) > 0])
        return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))

    @functools.cached_property
    def column_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the observed cells of each column of `rows`."""
        assert self.rows is not None
        sums = np.zeros((3, self.rows.values.shape[1]))
        # Relative to an observed value, so that a constant column gives exact zeros.
        first = self.rows.values[self.observed.argmax(axis=0), np.arange(sums.shape[1])]
        for block in split(self.rows, 2**15):
            weights, residual = weights_of(block), block.values - first
            gaps = np.isnan(residual)
            np.putmask(residual, gaps, 0)
            sums += weights @ ~gaps, weights @ residual, weights @ residual**2
        offset, second = sums[1:] / np.where(sums[0] > 0, sums[0], np.nan)
        return first + offset, np.sqrt(np.maximum(second - offset**2, 0))

    def pilot(self, correlations: bool) -> Pilot:
        if self.summary is not None:
            return Pilot(self.summary.mean, self.summary.root)
        assert self.rows is not None
        mean, spread = self.column_moments
        if not correlations:
            return Pilot(mean, np.diag(spread))
        # The correlations of some rows with zeros in their gaps: too weak, but a valid start.
        some = slice(None, None, max(1, len(self.rows.values) // max(2000, 10 * len(mean))))
        residual = np.nan_to_num(self.rows.values[some] - mean) * np.sqrt(
            weights_of(self.rows)[some, None]
        )
        norms = np.linalg.norm(residual, axis=0)
        unit = np.concatenate([residual / np.where(norms > 0, norms, 1), np.diag(norms == 0)])
        return Pilot(mean, spread[:, None] * triangular_root(unit))
