"""Arrange rows with gaps for the likelihood: shorten frequent patterns, group the rest by size."""

import itertools

import numpy as np

from mvn_jax._core.incomplete import Group, Rows
from mvn_jax._core.summary import Summary
from mvn_jax._data.moments import summarize_array
from mvn_jax._data.sources import Chunk, concatenate, weights_of

_BLOCK_VALUES = 2**14


def pattern_keys(gaps: np.ndarray) -> np.ndarray:
    """One sortable value per row, equal where the same columns are missing."""
    n, d = gaps.shape
    size = next((bits for bits in (8, 16, 32, 64) if d <= bits), -(-d // 8) * 8)
    padded = np.zeros((n, size), bool)
    padded[:, :d] = gaps
    return np.packbits(padded).view(f"u{size // 8}" if size <= 64 else f"V{size // 8}")


def shorten(chunk: Chunk) -> Chunk:
    """Replace the rows of each frequent pattern by a few with the same mean and covariance."""
    values, weights, columns = chunk
    d = values.shape[1]
    keys = pattern_keys(np.isnan(values))
    order = np.argsort(keys, kind="stable" if keys.itemsize <= 2 else None)  # stable is by radix
    keys = keys[order]
    edges = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
    counts = np.diff(edges)
    frequent = counts > max(4 * d, 64)
    if counts[frequent].sum() < len(values) / 20:  # not worth a copy of the rest
        return chunk
    rare = order[np.repeat(~frequent, counts)]
    parts = [Chunk(values.take(rare, axis=0), None if weights is None else weights[rare], columns)]
    for start, stop in zip(edges[:-1][frequent], edges[1:][frequent], strict=True):
        rows = order[start:stop]
        observed = ~np.isnan(values[rows[0]])
        part = values.take(rows, axis=0)[:, observed]
        summary = summarize_array(part, None if weights is None else weights[rows])
        if summary is None:
            raise ValueError("the values are too large to square in float64; rescale them")
        parts.append(stand_in_rows(summary, observed)._replace(columns=columns))
    return concatenate(parts)


def stand_in_rows(summary: Summary, observed: np.ndarray) -> Chunk:
    """2p weighted rows, in the p observed columns, that have exactly this summary."""
    count = 2 * len(summary.mean)
    reach = np.sqrt(count / 2) * summary.root.T
    values = np.full((count, len(observed)), np.nan)
    values[:, observed] = summary.mean + np.concatenate([reach, -reach])
    return Chunk(values, np.full(count, summary.n / count), summary.columns)


def arrange(chunk: Chunk, centre: np.ndarray | None, keep_origins: bool) -> Rows:
    """Sort the rows, less `centre`, into a few groups of rounded shapes."""
    values, weights = chunk.values, weights_of(chunk)
    d = values.shape[1]
    gaps = np.isnan(values)
    missing = count_by_row(gaps)
    used = (weights > 0) & (missing < d)
    lists_observed = used & (missing > d / 2)
    if _cost(missing[lists_observed], d).sum() < 0.1 * _cost(missing[used], d).sum():
        lists_observed[:] = False  # too few to be worth compiling for

    def group(rows: np.ndarray, width: int, observed_side: bool) -> Group:
        size = _power_of_two(min(max(len(rows), 128), max(32, _BLOCK_VALUES // (width**2 + d))))
        used_blocks = -(-len(rows) // size)
        shape = (max(_round_up(used_blocks), 4), size)
        blocks = np.zeros((shape[0], d, size))
        for block, start in zip(blocks, range(0, len(rows), size), strict=False):
            part = values.take(rows[start : start + size], axis=0)
            block[:, : len(part)] = (part if centre is None else part - centre).T
        listed = _lists(gaps.take(rows, axis=0) ^ observed_side, width, shape)
        origins = _padded(rows, shape) if keep_origins else None
        return Group(
            blocks,
            _padded(weights[rows], shape),
            listed,
            origins,
            np.int32(used_blocks),
            observed_side,
        )

    groups = []
    for observed_side in (False, True):
        members = np.flatnonzero(used & (lists_observed == observed_side))
        lengths = d - missing[members] if observed_side else missing[members]
        for shorter, width in itertools.pairwise([-1, *_widths(lengths, d)]):
            rows = members[(lengths > shorter) & (lengths <= width)]
            groups.append(group(rows, width, observed_side))
    return Rows(tuple(groups), weights[used].sum(), (weights * (d - missing))[used].sum())


def count_by_row(flags: np.ndarray) -> np.ndarray:
    """Several times faster than `count_nonzero` along short rows."""
    return np.einsum("ij->i", flags.view(np.uint8), dtype=np.int16).astype(np.int64)


def _cost(width: np.ndarray | int, d: int) -> np.ndarray:
    """Roughly the time for one row: its products, its gathers and scatters, and its elimination."""
    return np.asarray(d * (10 + d / 8) + width**2 * (16.0 + width))


def _widths(lengths: np.ndarray, d: int) -> list[int]:
    """The list lengths to pad to. One that saves under 15% of the work is not compiled."""
    counts: dict[int, int] = {}
    for length, count in enumerate(np.bincount(lengths).tolist()):
        if count:
            width = length and min(d, _round_up(max(length, 4)))
            counts[width] = counts.get(width, 0) + count
    while len(counts) > 1:
        widths, rows = np.array(list(counts)), np.array(list(counts.values()))
        costs = _cost(widths, d)
        waste = rows[:-1] * np.diff(costs)
        cheapest = waste.argmin()
        if waste[cheapest] > max(0.15 * rows @ costs, 2e6):
            break
        counts[int(widths[cheapest + 1])] += counts.pop(int(widths[cheapest]))
    return list(counts)


def _lists(chosen: np.ndarray, width: int, shape: tuple[int, int]) -> np.ndarray:
    """The chosen columns of each row, as (blocks, width, rows)."""
    n, d = chosen.shape
    lists = np.tile(np.arange(d, d + width, dtype=np.int16), (shape[0] * shape[1], 1))
    filled = np.arange(width) < count_by_row(chosen)[:, None]
    lists[:n][filled] = np.flatnonzero(chosen) % d
    return np.ascontiguousarray(lists.reshape(*shape, width).mT)


def _padded(vector: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.pad(vector, (0, shape[0] * shape[1] - len(vector))).reshape(shape)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _round_up(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    if count <= 2:
        return count
    power = _power_of_two(count)
    return 3 * power // 4 if 4 * count <= 3 * power else power
