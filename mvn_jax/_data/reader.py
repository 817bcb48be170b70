"""One pass over host data: complete chunks become a summary, and rows with gaps are kept."""

import dataclasses
from typing import Any, Self

import numpy as np

from mvn_jax._core.summary import Summary
from mvn_jax._data.arrays import Names, column_label
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.moments import summarize_array
from mvn_jax._data.patterns import count_by_row, shorten, stand_in_rows
from mvn_jax._data.placement import to_host
from mvn_jax._data.sources import CHUNK_VALUES, Chunk, concatenate, pieces, split

NO_ROWS = "the data are empty: no row has a value and a positive weight"
_LARGEST = 1e145  # the squares of a billion billion such values still have a finite sum


@dataclasses.dataclass
class Reader:
    complete_only: bool
    keep_rows: bool
    sample_values: int

    columns: Names = None
    summary: Summary | None = None
    kept: list[Chunk] = dataclasses.field(default_factory=list)
    samples: list[Chunk] = dataclasses.field(default_factory=list)
    stride: int = 1
    stored_as: Any = np.float64
    seen_rows: int = 0
    used_rows: int = 0
    empty_rows: int = 0
    missing_cells: int = 0
    shortened_size: int = 4 * CHUNK_VALUES

    def read(self, data: Any, weights: Any) -> Self:
        for piece in pieces(data, weights):
            self.columns = self.columns or piece.columns
            if isinstance(piece, Summary):
                if self.keep_rows:
                    raise ValueError("a model with a mean per row needs the rows, not a Summary")
                self.sample_values, self.samples = 0, []  # no sample would stand for these rows
                self._add_summary(to_host(piece))
            else:
                self._add_chunk(piece)
        return self

    def dataset(self, allow_empty: bool) -> Dataset:
        if not self.used_rows and (not allow_empty or self.summary is None):
            raise ValueError(NO_ROWS)
        summary, rows = self.summary, None
        if self.kept:
            summary, rows = None, self.all_rows()
        elif summary is not None:
            summary = dataclasses.replace(summary, empty_rows=self.empty_rows, columns=self.columns)
        sample = usable_rows(concatenate(self.samples)) if self.samples else None
        counts = (self.used_rows, self.empty_rows, self.missing_cells)
        return Dataset(summary, rows, self.columns, *counts, None, self.stored_as, sample)

    def all_rows(self) -> Chunk:
        """The kept rows, with stand-ins for the summary."""
        if self.summary is not None and self.summary.n > 0:
            self.kept.append(stand_in_rows(self.summary, np.ones(len(self.summary.mean), bool)))
        rows, self.kept, self.summary = concatenate(self.kept), [], None
        return (rows if self.keep_rows else shorten(rows))._replace(columns=self.columns)

    def _add_summary(self, summary: Summary) -> None:
        self.summary = summary if self.summary is None else self.summary.merge(summary)
        self.used_rows += int(summary.rows)
        self.empty_rows += int(summary.empty_rows)

    def _add_chunk(self, chunk: Chunk) -> None:
        if chunk.values.dtype == np.float32:
            self.stored_as = np.float32
        self._sample(chunk)
        summary = None if self.keep_rows else summarize_array(chunk.values, chunk.weights)
        if summary is not None:
            self._add_summary(summary)
            self.seen_rows += len(chunk.values)
            return
        for part in split(chunk):
            self._add_with_gaps(part)
            self.seen_rows += len(part.values)

    def _add_with_gaps(self, chunk: Chunk) -> None:
        values, weights = chunk.values.astype(np.float64), chunk.weights
        d = values.shape[1]
        if weights is not None:
            values[weights == 0] = np.nan
        low, high = (end.reduce(values, None, initial=0) for end in (np.fmin, np.fmax))
        if max(-low, high) > _LARGEST:
            row, column = np.argwhere(np.abs(values) > _LARGEST)[0]
            cause = (
                "infinite" if np.isinf(values[row, column]) else "too large to square in float64"
            )
            raise ValueError(
                f"{self._place(row, column)} is {cause}; correct it, or write NaN for a gap"
            )

        gaps = np.isnan(values)
        used = count_by_row(gaps) < d
        count = int(np.count_nonzero(used))
        cells = int(np.count_nonzero(gaps)) - d * (len(values) - count)
        if cells and self.complete_only:
            row, column = np.argwhere(gaps & used[:, None])[0]
            raise ValueError(
                f"{self._place(row, column)} is missing. Incomplete data have no summary and no "
                "closed form; use fit, which maximizes the likelihood of the observed entries"
            )
        self.missing_cells += cells
        offered = len(values) if weights is None else int(np.count_nonzero(weights))
        self.empty_rows += offered - count
        if count < len(values) and not self.keep_rows:
            values, weights = values[used], None if weights is None else weights[used]
        summary = None if cells or self.keep_rows else summarize_array(values, weights)
        if summary is not None:
            self._add_summary(summary)
            return
        self.used_rows += count
        self.kept.append(Chunk(values, weights, self.columns))
        # Shortening whenever the rows have doubled bounds memory by the patterns, in linear time.
        if (
            not self.keep_rows
            and sum(part.values.size for part in self.kept) > 2 * self.shortened_size
        ):
            rows, self.kept = concatenate(self.kept), []
            self.kept = [shorten(rows)]
            self.shortened_size = max(self.shortened_size, self.kept[0].values.size)

    def _sample(self, chunk: Chunk) -> None:
        """Keep every `stride`-th row, and double the stride whenever that is too many."""
        if not self.sample_values:
            return
        limit = sample_rows(self.sample_values, chunk.values.shape[1])
        while self.seen_rows + len(chunk.values) > limit * self.stride:
            self.stride *= 2
            self.samples = (
                [_select(concatenate(self.samples), slice(0, None, 2))] if self.samples else []
            )
        self.samples.append(_select(chunk, slice(-self.seen_rows % self.stride, None, self.stride)))

    def _place(self, row: int, column: int) -> str:
        label = column_label(self.columns, column)
        return f"the value at row index {self.seen_rows + row}, column {label},"


def sample_rows(values: int, d: int) -> int:
    return max(values // d, 6 * d)


def usable_rows(chunk: Chunk) -> Chunk:
    """Without the rows that are empty or have weight zero."""
    used = ~np.isnan(chunk.values).all(axis=1)
    return _select(chunk, used if chunk.weights is None else used & (chunk.weights > 0))


def _select(chunk: Chunk, rows: Any) -> Chunk:
    weights = None if chunk.weights is None else chunk.weights[rows].copy()
    return Chunk(chunk.values[rows].astype(np.float64), weights, chunk.columns)
