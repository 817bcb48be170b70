"""Each column's count and range, and what looks suspect: codes for "missing", and row numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mvn_jax._io.text import Message, listing, option, quoted

_KEPT = 4  # Distinct values at each end: room for a few codes and a real value behind them.
_LEAST_COUNTED = 4  # Rows. Fewer may rise by one by chance.
_USUAL_CODES = [
    sign * float("9" * nines + end)
    for sign in (1, -1)
    for nines in range(1, 15)
    for end in ("", ".9", ".99", ".999", ".9999", "97", "98")
]


class ColumnProfile:
    """`count`, `minimum` and `maximum` of the observed cells of each column, in constant memory."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self.count = np.zeros(len(columns), np.int64)
        self.minimum, self.maximum = np.full((2, len(columns)), np.nan)
        self._low, self._high = np.full((2, len(columns)), np.nan)  # The range of ordinary values.
        self._outsiders: dict[int, Counter[float]] = defaultdict(Counter)
        self._counting = np.arange(len(columns))  # The columns that have risen by one in each row.
        self._previous = np.empty((0, len(columns)))  # Their last row.

    def update(
        self,
        values: np.ndarray,
        weights: np.ndarray | None = None,
        *,
        new_file: bool = False,
        finite: bool = False,
    ) -> None:
        """Take in rows of shape (m, d), with NaN in the gaps, which `finite` rules out."""
        if len(self._counting):
            self._follow_counters(values, new_file)
        if weights is not None and not weights.all():
            values = values[weights > 0]
        if not len(values):
            return
        if not self.count.any():
            self._seed(values[:32])
        ends = np.stack([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)])
        self.count += len(values) - (0 if finite else np.isnan(values).sum(axis=0))
        self.minimum, self.maximum = np.fmin(self.minimum, ends[0]), np.fmax(self.maximum, ends[1])
        odd = (_is_far_out(ends, self._low, self._high) & ~np.isnan(ends)).any(axis=0)
        np.fmin(self._low, ends[0], out=self._low, where=~odd)
        np.fmax(self._high, ends[1], out=self._high, where=~odd)
        for j in np.flatnonzero(odd).tolist():
            self._tally(j, values[:, j])

    def _follow_counters(self, values: np.ndarray, new_file: bool) -> None:
        values = values[:, self._counting]
        values = values[~np.isnan(values).all(axis=1)]
        values = values if new_file else np.concatenate([self._previous, values])
        counts = (values[1:] == values[:-1] + 1).all(axis=0) & (values[:1] % 1 == 0).all(axis=0)
        self._counting, self._previous = self._counting[counts], values[-1:, counts]

    def _seed(self, values: np.ndarray) -> None:
        """Values between two others are ordinary, which spares most columns the first tally."""
        values = np.where(np.isin(values, _USUAL_CODES), np.nan, values)
        inner = (values > np.fmin.reduce(values)) & (values < np.fmax.reduce(values))
        values = np.where(inner, values, np.nan)
        self._low, self._high = np.fmin.reduce(values), np.fmax.reduce(values)

    def _tally(self, j: int, column: np.ndarray) -> None:
        """Count the values beyond the ordinary range, and widen it by those not far out."""
        inside = (column >= self._low[j]) & (column <= self._high[j])
        distinct, times = np.unique(column[~inside & ~np.isnan(column)], return_counts=True)
        middle, tally = np.s_[_KEPT:-_KEPT], self._outsiders[j]
        tally.update(
            dict(zip(*(np.delete(x, middle).tolist() for x in (distinct, times)), strict=True))
        )
        known = np.array([*tally, self._low[j], self._high[j]])
        known = np.unique(known[~np.isnan(known) & ~np.isin(known, _USUAL_CODES)])
        if len(known) > 2:  # Each end is judged by all the others.
            far = _is_far_out(known[[0, -1]], known[[1, 0]], known[[-1, -2]])
            known = known[int(far[0]) : len(known) - int(far[1])]
        if len(known):
            self._low[j], self._high[j] = known[0], known[-1]
        for value in [value for value in tally if self._low[j] <= value <= self._high[j]]:
            del tally[value]

    def notes(self) -> Iterator[Message]:
        for j, tally in sorted(self._outsiders.items()):
            low, high = self._low[j], self._high[j]
            for value, times in sorted(tally.items()):
                if times > 1 and low < high and _is_far_out(np.array(value), low, high):
                    code = int(value) if value.is_integer() else value
                    yield Message(
                        f"Column {quoted(self._columns[j])} has the far-out value {code} in"
                        f" {times:,} rows, and it was used as a number. If it marks a gap, use ",
                        option(missing=[code]),
                        ".",
                    )
        names = [
            quoted(self._columns[j])
            for j in self._counting.tolist()
            if self.count[j] >= _LEAST_COUNTED
        ]
        if names:
            found = f"Column {listing(names)} counts the rows, and was used as a variable."
            yield Message(found, " If it only numbers them, use ", option(exclude=[...]), ".")


def _is_far_out(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Also where the range is NaN. The usual codes need less evidence."""
    with np.errstate(over="ignore"):
        gap, width = np.maximum(low - values, values - high), high - low
        usual = ~(gap < width) | ((values < 0) & (low >= 0))
        other = ~(gap <= 10 * width) & ((values != 0) | ~(width > 0))
    return np.where(np.isin(values, _USUAL_CODES), usual, other)
