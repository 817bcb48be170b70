"""A last row that holds the sums of the rows above it, as a spreadsheet has it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mvn_jax._io.source import Block, Source

_LEAST_ROWS = 3  # Above the totals. With fewer, or with one column, they may match by chance.
_NEAR = 0.1  # A cell this close to the sum, relative to itself, is looked at as it is printed.


class Rows(NamedTuple):
    start: int  # The rows before them.
    values: np.ndarray
    finite: bool  # Known from the sums, which spares the search for gaps and infinities.


def without_totals(source: Source, columns: list[int], blocks: Iterable[Block]) -> Iterator[Rows]:
    """The blocks as numbers, less a row of totals, which is noted in `source`."""
    sums, count, suspect = np.zeros(len(columns)), 0, False
    held: list[Rows] = []  # From a row that may be the totals, until another has a value.
    for block in blocks:
        values = source.numbers(block, columns)
        with np.errstate(all="ignore"):
            added = np.einsum("ij->j", values)
            rows = Rows(block.start, values, bool(np.isfinite(added).all()))
            filled = range(len(values)) if rows.finite else np.flatnonzero(~np.isnan(values).all(1))
            if len(filled):
                sums += added if rows.finite else np.nansum(values, axis=0)
                count, row = count + len(filled), int(filled[-1])
                error = np.abs(sums - 2 * values[row])
                suspect = count > _LEAST_ROWS and (error < _NEAR * np.abs(values[row])).any()
        if len(filled):
            yield from held
            held = []
        if suspect:
            held.append(rows)
        else:
            yield rows
    if held:
        start, values, _ = held[0]
        if _are_totals(source, columns, start + row, values[row], error, count - 1):
            source.totals_row = start + row
            held[0] = held[0]._replace(values=np.delete(values, row, axis=0))
    yield from held


def _are_totals(
    source: Source, columns: list[int], row: int, last: np.ndarray, error: np.ndarray, count: int
) -> bool:
    """Whether `last`, which misses the sums of `count` rows by `error`, holds their totals."""
    size = np.abs(last)
    near, matches = error < _NEAR * size, False
    if not (error[~near] > 1).any():  # A total of zero is near only by its digits.
        digit = source.last_digits(row, columns)
        # The fractions above it were rounded for printing too, after they had been added.
        addends = np.where(digit < 1, np.minimum(count * digit / 2, size / 1000), 0)
        arithmetic = 4 * source.epsilon(columns) * size + 1e-12 * np.nanmax(size)
        matches = not (error > digit / 2 + addends + arithmetic).any()
        # A column without a total leaves doubt, unless the others match to three digits.
        telling = size >= 100 * np.where(digit, digit, 1) if np.isnan(last).any() else size > 0
        if matches and telling.sum() >= 2:
            source.note_row(row, "left out, as it holds the totals of the rows above it")
            return True
    if matches or near.sum() > max(1, len(columns) / 2):
        source.note_row(row, "near the sums of the rows above it, but used. Delete any totals.")
    return False
