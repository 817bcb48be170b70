"""One pass over host data: complete chunks become a summary, and rows with gaps are kept."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np

from mvn_jax._arrays.wording import column_label
from mvn_jax._data import chunks
from mvn_jax._data.chunks import Chunk, Piece, concatenate
from mvn_jax._data.needs import MOST_DENSE_COLUMNS, Needs
from mvn_jax._data.patterns import shorten, stand_in_rows
from mvn_jax._kernels.sums import count_by_row
from mvn_jax._runtime.placement import to_host
from mvn_jax._runtime.types import Names
from mvn_jax._summary import Summary

ONLY_A_SUMMARY = "this needs the rows themselves, which a Summary does not have"
NO_ROWS = "the data are empty: no row has a value and a positive weight"
_LARGEST = 1e145  # the squares of a billion billion such values still have a finite sum


class Tally(NamedTuple):
    """What has been read."""

    used_rows: int = 0
    empty_rows: int = 0
    missing_cells: int = 0
    total_weight: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, self, other))


@dataclasses.dataclass
class Reader:
    needs: Needs
    complete_only: bool = False
    sample_values: int = 0  # about so many are kept, in evenly spaced rows
    tap: Callable[[Piece], None] | None = None  # sees each piece as it was read

    columns: Names = None
    summary: Summary | None = None
    kept: list[Chunk] = dataclasses.field(default_factory=list)
    samples: list[Chunk] = dataclasses.field(default_factory=list)
    stride: int = 1
    in_place: bool = False  # every row is kept, even an empty one
    has_all_rows: bool = True  # none came as a summary
    seen_rows: int = 0
    tally: Tally = dataclasses.field(default_factory=Tally)
    shortened_size: int = 4 * chunks.CHUNK_VALUES

    @property
    def leading(self) -> int:
        return self.needs.leading

    def read(self, pieces: Iterable[Piece]) -> Self:
        for piece in pieces:
            d = len(piece.epsilon) - self.leading
            self.needs.check_width(d, len(piece.values) if isinstance(piece, Chunk) else 0)
            self.columns, self.in_place = self.columns or piece.columns, self.needs.own_rows(d)
            if isinstance(piece, Chunk):
                self._add_chunk(piece, d)
            elif self.in_place:
                raise ValueError(ONLY_A_SUMMARY)
            else:
                self.has_all_rows, self.samples = False, []  # no sample would stand for these rows
                self._add_summary(to_host(piece))
            if self.tap:
                self.tap(piece)
        if not self.has_all_rows:
            self._reduce_complete_rows()
        return self

    def all_rows(self) -> Chunk:
        """The kept rows, with stand-ins for the summary."""
        if self.summary is not None and self.summary.n > 0:
            self.kept.append(stand_in_rows(self.summary, np.ones(len(self.summary.mean), bool)))
        self.kept, self.summary = [concatenate(self.kept)._replace(columns=self.columns)], None
        return self.kept[0]

    def whole_summary(self) -> Summary:
        """Of rows that were all complete, and of which none were kept."""
        if self.summary is None:
            raise ValueError(NO_ROWS)
        rows, empty_rows = self.tally.used_rows, self.tally.empty_rows
        return dataclasses.replace(
            self.summary, rows=rows, empty_rows=empty_rows, columns=self.columns
        )

    def sample(self) -> Chunk | None:
        if not self.samples:
            return None
        rows = usable_rows(concatenate(self.samples), self.leading)
        return rows._replace(values=rows.values.astype(np.float64, copy=False))

    def _add_summary(self, summary: Summary) -> None:
        self._merge(summary)
        counted = Tally(int(summary.rows), int(summary.empty_rows), 0, float(summary.n))
        self.tally = self.tally.plus(counted)

    def _merge(self, summary: Summary) -> None:
        self.summary = summary if self.summary is None else self.summary.merge(summary)

    def _add_chunk(self, chunk: Chunk, d: int) -> None:
        self._sample(chunk)
        keeps = not self.needs.takes_summary(self.seen_rows + len(chunk.values), d)
        if not keeps and not self.tally.missing_cells:
            self._reduce_complete_rows()
        if not keeps and (summary := chunk.summarized()) is not None:
            self._add_summary(summary)
            self.seen_rows += len(chunk.values)
            return
        for part in chunk.split():
            self._add_rows(part, keeps)
            self.seen_rows += len(part.values)

    def _reduce_complete_rows(self) -> None:
        """Those that were kept while it looked as if there might be too few for a summary."""
        if self.kept and not self.tally.missing_cells:
            rows, self.kept = concatenate(self.kept), []
            self._merge(rows.checked_summary())

    def _add_rows(self, given: Chunk, keeps: bool) -> None:
        # Copies, as an iterator may reuse its buffer.
        values = given.values.astype(np.float64, order="C")
        weights = None if given.weights is None else given.weights.copy()
        chunk = Chunk(values, weights, given.epsilon, self.columns)
        used, tally = self._checked_and_counted(chunk)
        self.tally = self.tally.plus(tally)
        if not (self.in_place or used.all()):
            chunk = chunk.rows(used)
        if not (tally.missing_cells or keeps):
            self._merge(chunk.checked_summary())
            return
        self.kept.append(chunk)
        # Shortening whenever the rows have doubled bounds memory by the patterns, in linear time.
        if not keeps and sum(part.values.size for part in self.kept) > 2 * self.shortened_size:
            rows, self.kept = concatenate(self.kept), []
            self.kept = [shorten(rows)]
            self.shortened_size = max(self.shortened_size, self.kept[0].values.size)

    def _checked_and_counted(self, chunk: Chunk) -> tuple[np.ndarray, Tally]:
        """Which rows have a value and a positive weight. The others are filled with NaN."""
        values, weights = chunk.values, chunk.weights
        n, d = len(values), values.shape[1] - self.leading
        if weights is not None:
            values[weights == 0] = np.nan
        gaps = np.isnan(values[:, self.leading :])
        used = count_by_row(gaps) < d
        values[~used] = np.nan
        self._check(values, used)

        used_rows = int(np.count_nonzero(used))
        missing_cells = int(np.count_nonzero(gaps)) - d * (n - used_rows)
        if missing_cells and self.complete_only:
            row, column = np.argwhere(gaps & used[:, None])[0]
            raise ValueError(
                f"{self._place(row, column)} is missing. Incomplete data have no summary and no "
                "closed form; use fit, which maximizes the likelihood of the observed entries"
            )
        offered_rows = n if weights is None else int(np.count_nonzero(weights))
        total_weight = used_rows if weights is None else float(weights[used].sum())
        return used, Tally(used_rows, offered_rows - used_rows, missing_cells, total_weight)

    def _check(self, values: np.ndarray, used: np.ndarray) -> None:
        low, high = (end.reduce(values, None, initial=0) for end in (np.fmin, np.fmax))
        if max(-low, high) > _LARGEST:
            row, column = np.argwhere(np.abs(values) > _LARGEST)[0]
            cause = (
                "infinite" if np.isinf(values[row, column]) else "too large to square in float64"
            )
            gap = ", or write NaN for a gap" * bool(column >= self.leading)
            raise ValueError(f"{self._place(row, column)} is {cause}; correct it{gap}")
        for row, column in np.argwhere(np.isnan(values[:, : self.leading]) & used[:, None])[:1]:
            raise ValueError(
                f"{self._place(row, column)} is missing, in a row that has values to fit. Fill it "
                "in, or fit that covariate as one of the columns, which may have gaps"
            )

    def _sample(self, chunk: Chunk) -> None:
        """Keep every `stride`-th row, and double the stride whenever that is too many."""
        d = chunk.values.shape[1]
        if not self.sample_values or not self.has_all_rows or d > MOST_DENSE_COLUMNS:
            return
        while self.seen_rows + len(chunk.values) > sample_rows(self.sample_values, d) * self.stride:
            self.stride *= 2
            self.samples = self.samples and [concatenate(self.samples).rows(slice(0, None, 2))]
        some = chunk.rows(slice(-self.seen_rows % self.stride, None, self.stride))
        self.samples.append(some.copy())

    def _place(self, row: int, column: int) -> str:
        if self.needs.design is None:
            where = f"column {column_label(self.columns, column)}"
        elif column < self.leading:  # the leading columns are not the data's own
            where = f"covariate {column}"
        else:
            names = self.columns and self.columns[self.leading :]
            where = f"column {column_label(names, column - self.leading)}"
        return f"the value at row index {self.seen_rows + row}, {where},"


def sample_rows(values: int, d: int) -> int:
    return max(values // d, 6 * d)


def usable_rows(chunk: Chunk, leading: int) -> Chunk:
    """Without the rows that are empty or have weight zero."""
    return chunk.rows(~np.isnan(chunk.values[:, leading:]).all(axis=1) & (chunk.counts > 0))
