"""Replace the many rows that share a pattern of gaps by a few with the same likelihood."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from mvn_jax._data.chunks import Chunk, concatenate
from mvn_jax._kernels import linalg
from mvn_jax._runtime.types import Array
from mvn_jax._summary import Summary

_BLOCK = 64  # rows of one pattern, whose moments are one product
_MOST_LUMPED_COLUMNS = 32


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


def shorten(chunk: Chunk) -> Chunk:
    """With 2 k stand-ins for the rows of each frequent pattern of k observed columns."""
    rare, frequent = _by_pattern(chunk, least=max(4 * chunk.values.shape[1], 64))
    parts = [stand_in_rows(summary, observed) for _, observed, summary in frequent]
    return (
        concatenate([chunk.rows(rare), *parts])._replace(
            epsilon=chunk.epsilon, columns=chunk.columns
        )
        if parts
        else chunk
    )


def stand_in_rows(summary: Summary, observed: np.ndarray) -> Chunk:
    """2 k weighted rows, in the k observed columns, that have exactly this summary."""
    count = 2 * len(summary.mean)
    reach = np.sqrt(count / 2) * summary.root.T
    values, epsilon = np.full((count, len(observed)), np.nan), np.zeros(len(observed))
    values[:, observed], epsilon[observed] = (
        summary.mean + np.concatenate([reach, -reach]),
        summary.epsilon,
    )
    return Chunk(values, np.full(count, summary.n / count), epsilon)


def lump(chunk: Chunk, weights: Array) -> tuple[Chunk, Array]:
    """As `shorten`, for weights that are not known yet, as in a bootstrap under `vmap`.

    The stand-ins are fixed, and it is their weights that follow. A log-density is quadratic in the
    row, so it is a sum over the points 0, +e_i, -e_i and e_i + e_j of a pattern's whitened rows,
    with weights that are linear in the rows' own. Some of those are negative.
    """
    width = chunk.values.shape[1]
    least = (width + 1) * (width + 2) if width <= _MOST_LUMPED_COLUMNS else len(chunk.values)
    rare, frequent = _by_pattern(chunk, max(least, _BLOCK))
    i, j = np.tril_indices(width, -1)
    identity = np.eye(width)
    points = np.concatenate([np.zeros((1, width)), identity, -identity, identity[i] + identity[j]])
    stand_ins, kept, members, whitened = [chunk.values[rare]], [], [], []
    for rows, observed, summary in frequent:
        spread = linalg.row_norms(summary.root)
        slack = 1e-6 * np.where(spread > 0, spread, 1)  # so that collinear columns have a root too
        root = np.zeros((width, width))
        root[np.ix_(observed, observed)] = own = linalg.triangular_root(
            np.vstack([summary.root.T, np.diag(slack)])
        )
        z = np.zeros((-(-len(rows) // _BLOCK) * _BLOCK, width + 1))
        z[: len(rows), 0] = 1
        z[: len(rows), 1:][:, observed] = linalg.whiten(
            own, chunk.values[rows][:, observed] - summary.mean
        )
        centre = linalg.put(np.full(width, np.nan), observed, summary.mean)
        kept.append(~points[:, ~observed].any(axis=1))
        stand_ins.append(centre + points[kept[-1]] @ root.T)
        members.append(np.resize(rows, len(z)).reshape(-1, _BLOCK))
        whitened.append(z.reshape(-1, _BLOCK, width + 1))
    if not kept:
        return chunk, weights

    blocks = jnp.asarray(np.concatenate(whitened), weights.dtype)
    owners = np.repeat(np.arange(len(members)), [len(part) for part in members])
    products = jnp.einsum(
        "bn,bnij->bij", weights[np.concatenate(members)], blocks[..., None] * blocks[..., None, :]
    )
    moments = jnp.zeros((len(kept), width + 1, width + 1), weights.dtype).at[owners].add(products)
    total, first, second = moments[:, 0, :1], moments[:, 0, 1:], moments[:, 1:, 1:]
    squares, pairs = linalg.diagonal(second), second[:, i, j]
    others = [(squares + first) / 2 - (second.sum(axis=2) - squares), (squares - first) / 2, pairs]
    shares = jnp.concatenate(
        [total - sum(part.sum(axis=1, keepdims=True) for part in others), *others], axis=1
    )
    lumped = jnp.concatenate([weights[rare], shares.reshape(-1)[np.flatnonzero(kept)]])
    return chunk._replace(values=np.concatenate(stand_ins)), lumped


def _by_pattern(
    chunk: Chunk, least: int
) -> tuple[np.ndarray, Iterator[tuple[np.ndarray, np.ndarray, Summary]]]:
    """The rows of rare patterns; and for each other one its rows, its columns and their summary."""
    keys = pattern_keys(np.isnan(chunk.values))
    order = np.argsort(keys, kind="stable" if keys.itemsize <= 2 else None)  # stable is by radix
    keys = keys[order]
    edges = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
    counts = np.diff(edges)
    frequent = counts > least
    if counts[frequent].sum() < len(keys) / 20:  # not worth a copy of the rest
        frequent[:] = False

    def summaries() -> Iterator[tuple[np.ndarray, np.ndarray, Summary]]:
        for start, stop in zip(edges[:-1][frequent], edges[1:][frequent], strict=True):
            rows = order[start:stop]
            observed = ~np.isnan(chunk.values[rows[0]])
            part = Chunk(
                chunk.values.take(rows, axis=0)[:, observed],
                None if chunk.weights is None else chunk.weights[rows],
                chunk.epsilon[observed],
            )
            summary = part.summarized()
            assert summary is not None  # the reader has checked the values
            yield rows, observed, summary

    return order[np.repeat(~frequent, counts)], summaries()
