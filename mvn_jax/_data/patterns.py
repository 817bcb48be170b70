"""Replace the many rows that share a pattern of gaps by a few with the same likelihood."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from mvn_jax._data.chunks import Chunk, concatenate
from mvn_jax._data.likelihood import Rows
from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array
from mvn_jax._summary import Summary

_FEWEST_REPLACED_ROWS = 64  # of one pattern: fewer do not pay for their summary
_LEAST_REPLACED_SHARE = 1 / 20  # of all rows: less does not pay for a copy of the rest
_BLOCK_ROWS_PER_COLUMN = 32  # of which the stand-ins of traced rows leave two


def pattern_keys(gaps: np.ndarray) -> np.ndarray:
    """One sortable value per row, equal where the same columns are missing."""
    n, d = gaps.shape
    size = next((bits for bits in (8, 16, 32, 64) if d <= bits), -(-d // 8) * 8)
    padded = np.zeros((n, size), bool)
    padded[:, :d] = gaps
    return np.packbits(padded).view(f"u{size // 8}" if size <= 64 else f"V{size // 8}")


def distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def distinct_patterns(gaps: np.ndarray) -> np.ndarray:
    """The keys that occur, but for that of an empty row."""
    keys = distinct(pattern_keys(gaps))
    return keys[keys != pattern_keys(np.ones((1, gaps.shape[1]), bool))]


def shorten(chunk: Chunk) -> Chunk:
    """With 2 k stand-ins for the rows of each frequent pattern of k observed columns."""
    rare, frequent = _by_pattern(np.isnan(chunk.values))
    if not frequent:
        return chunk
    stand_ins = [_stand_ins_of_pattern(chunk, rows) for rows in frequent]
    shortened = concatenate([chunk.rows(rare), *stand_ins])
    return shortened._replace(epsilon=chunk.epsilon, columns=chunk.columns)


def shorten_traced(rows: Rows, gaps: np.ndarray) -> Rows | None:
    """The same for centred rows of which only the gaps are known; None if that saves too little.

    Each frequent pattern is cut into blocks of one size, so that one program summarizes them all.
    The result has no derivative.
    """
    leading = 0 if rows.design is None else rows.design.shape[1]
    width = leading + gaps.shape[1]
    size, (rare, frequent) = _BLOCK_ROWS_PER_COLUMN * width, _by_pattern(gaps)
    padded = [np.pad(places, (0, -len(places) % size), constant_values=-1) for places in frequent]
    blocks = np.concatenate([rare[:0], *padded]).reshape(-1, size)
    sources = np.concatenate([rare, blocks[:, 0].repeat(2 * width)])
    if 2 * len(sources) > len(gaps):
        return None

    rows = constant(rows)
    table = rows.values if rows.design is None else jnp.hstack([rows.design, rows.values])
    stand_ins, shares = _stand_ins_of_blocks(table[blocks], (blocks >= 0) * rows.weights[blocks])
    order = np.argsort(sources, stable=True)  # which keeps them sorted by their number of gaps
    table = jnp.concatenate([table[rare], stand_ins])[order]
    return dataclasses.replace(
        rows,
        values=table[:, leading:],
        weights=jnp.concatenate([rows.weights[rare], shares])[order],
        mask=~gaps[sources[order]],
        design=table[:, :leading] if leading else None,
    )


def _stand_ins_of_blocks(blocks: Array, weights: Array) -> tuple[Array, Array]:
    """2 k rows for each block of k columns, and their weights. QR of [1, x] gives its summary."""
    k, with_ones = blocks.shape[-1], jnp.pad(blocks, ((0, 0), (0, 0), (1, 0)), constant_values=1)
    upper = linalg.triangular_root(jnp.sqrt(weights)[..., None] * with_ones).mT
    upper = upper[:, :, 1:] / jnp.where(upper[:, :1, :1] > 0, upper[:, :1, :1], 1)
    stand_ins = _around(upper[:, 0], upper[:, 1:].mT)
    return stand_ins.reshape(-1, k), (weights.sum(axis=1) / (2 * k)).repeat(2 * k)


def stand_in_rows(summary: Summary, observed: np.ndarray) -> Chunk:
    """2 k weighted rows, in the k observed columns, that have exactly this summary."""
    count = 2 * len(summary.mean)
    values, epsilon = np.full((count, len(observed)), np.nan), np.zeros(len(observed))
    values[:, observed] = _around(summary.mean, summary.root)
    epsilon[observed] = summary.epsilon
    return Chunk(values, np.full(count, summary.n / count), epsilon)


def _around(mean: Array, root: Array) -> Array:
    """2 k rows (..., 2 k, k) that have this mean, and this root of their covariance."""
    reach = mean.shape[-1] ** 0.5 * root.mT
    return mean[..., None, :] + namespace(mean, root).concatenate([reach, -reach], axis=-2)


def _by_pattern(gaps: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows of all rare patterns, and those of each frequent one."""
    keys = pattern_keys(gaps)
    order = np.argsort(keys, kind="stable" if keys.itemsize <= 2 else None)  # stable is by radix
    keys = keys[order]
    edges = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
    counts = np.diff(edges)
    is_frequent = counts > max(4 * gaps.shape[1], _FEWEST_REPLACED_ROWS)
    if counts[is_frequent].sum() < _LEAST_REPLACED_SHARE * len(keys):
        return order, []
    frequent = [order[edges[group] : edges[group + 1]] for group in np.flatnonzero(is_frequent)]
    return order[np.repeat(~is_frequent, counts)], frequent


def _stand_ins_of_pattern(chunk: Chunk, rows: np.ndarray) -> Chunk:
    observed = ~np.isnan(chunk.values[rows[0]])
    values = chunk.values.take(rows, axis=0)[:, observed]
    weights = None if chunk.weights is None else chunk.weights[rows]
    summary = Chunk(values, weights, chunk.epsilon[observed]).checked_summary()
    return stand_in_rows(summary, observed)
