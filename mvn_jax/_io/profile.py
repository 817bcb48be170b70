"""Each column's count and range, and values that look like codes for "missing"."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_KEPT = 4  # Distinct values at each end: room for a few codes and a real value behind them.
_NINES = re.compile(r"-?(9+(\.9+)?|99+[78])")


class ColumnProfile:
    """`count`, `minimum` and `maximum` of the observed cells of each column, in constant memory."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self.count = np.zeros(len(columns), np.int64)
        self.minimum = np.full(len(columns), np.nan)
        self.maximum = np.full(len(columns), np.nan)
        self._extremes: list[Counter[float]] = [Counter() for _ in columns]
        # Values strictly between these two cannot be among the extremes.
        self._low = np.full(len(columns), np.inf)
        self._high = np.full(len(columns), -np.inf)

    def update(self, values: np.ndarray) -> None:
        """Take in rows of shape (m, d), with NaN in the gaps."""
        if not len(values):
            return
        low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
        gaps = np.isnan(values)
        self.count += len(values) - (gaps.sum(axis=0) if gaps.any() else 0)
        self.minimum, self.maximum = np.fmin(self.minimum, low), np.fmax(self.maximum, high)
        for j in np.flatnonzero((low <= self._low) | (high >= self._high)):
            self._tally(int(j), values[:, j])

    def _tally(self, j: int, column: np.ndarray) -> None:
        outer = column[(column <= self._low[j]) | (column >= self._high[j])]
        distinct, times = np.unique(outer, return_counts=True)
        middle = np.s_[_KEPT:-_KEPT]
        distinct, times = np.delete(distinct, middle), np.delete(times, middle)
        tally = self._extremes[j]
        tally.update(dict(zip(distinct.tolist(), times.tolist(), strict=True)))
        ordered = sorted(tally)
        for value in ordered[middle]:
            del tally[value]
        if len(ordered) >= _KEPT:
            self._low[j], self._high[j] = ordered[_KEPT - 1], ordered[-_KEPT]

    def suspected_codes(self) -> list[tuple[str, float, int]]:
        """(column, value, times) for each repeated value far outside the rest of its column."""
        return [
            (name, value, tally[value])
            for name, tally in zip(self.columns, self._extremes, strict=True)
            for value in sorted(tally)
            if tally[value] > 1 and _is_far_out(value, list(tally))
        ]


def _is_far_out(value: float, extremes: list[float]) -> bool:
    rest = [other for other in extremes if other != value and not _is_nines(other)]
    if len(rest) < 2:
        return False
    low, high = min(rest), max(rest)
    gap = max(low - value, value - high)
    if _is_nines(value):  # The usual codes need less evidence.
        return gap >= high - low or value < 0 <= low
    return value != 0 and gap > 10 * (high - low)


def _is_nines(value: float) -> bool:
    return _NINES.fullmatch(f"{value:.15g}") is not None
