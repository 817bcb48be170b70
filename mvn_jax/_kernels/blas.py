"""Reduce a NumPy array of rows in float64, with BLAS: nothing to compile or copy."""

import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import cholesky, diagonal, times_transpose, triangular_root
from mvn_jax._kernels.reduce import SAMPLE_ROWS, Reduction
from mvn_jax._kernels.threads import blas_threads, serial_blas, serial_unless_large

_BLOCK_VALUES = 2**16  # a block and its centred copy stay in a core's cache
_VALUES_PER_THREAD = 2**20  # at up to 63 columns; the work grows with more
_NARROW = 16


def summarize_array(
    values: np.ndarray, weights: np.ndarray | None, dtype: Any = np.float64
) -> Reduction | None:
    """The summary of rows (n, d), or None if one of positive weight is not finite.

    With `dtype` float32 the root is computed in float32, where that keeps enough digits. A constant
    column has exact zeros in its row and its column of the root.
    """
    d = values.shape[1]
    rows = len(values) if weights is None else int(np.count_nonzero(weights))
    n = rows if weights is None else float(weights.sum())
    if rows == 0:
        return Reduction(0, np.zeros(d), np.zeros((d, d)), 0)
    with np.errstate(all="ignore"):
        mean, sample = _sample(values, weights)
        if not np.isfinite(mean).all():
            return None
        for precision, limit in _attempts(np.dtype(dtype), sample) if rows > d else []:
            centre = mean.astype(precision)
            parts = _in_threads(functools.partial(_scatter, values, weights, centre), values)
            offset, cov = (
                functools.reduce(operator.iadd, sums) / n for sums in zip(*parts, strict=True)
            )
            if not np.isfinite(offset).all():
                return None
            mean, cov = centre + offset, cov.astype(precision, copy=False)
            scale, offset = np.sqrt(diagonal(cov)), offset.astype(precision, copy=False)
            cov -= offset[:, None] * offset
            root = cholesky(cov)
            if rounding.amplification(root, scale) < limit:
                return Reduction(n, mean, root, rows)

        # Ill-conditioned: QR of [1, x - mean] squares nothing, and its first column recentres.
        parts = _in_threads(functools.partial(_root, values, weights, mean), values)
        stacked = np.concatenate(parts)
        varies = stacked.any(axis=0)
        root = np.zeros((d + 1, d + 1))
        root[np.ix_(varies, varies)] = triangular_root(stacked[:, varies])
        if not np.isfinite(root).all():
            return None
        return Reduction(n, mean + root[1:, 0] / root[0, 0], root[1:, 1:] / root[0, 0], rows)


def _attempts(dtype: np.dtype, sample: np.ndarray) -> list[tuple[Any, float]]:
    """The precisions in which to try a plain scatter, and the amplification that each can bear."""
    limit = rounding.one_pass_limit(dtype)
    if dtype == np.float64:
        return [(dtype, limit)]
    # For a float32 result, float64 has nine digits to spare.
    finer = np.float64, limit * (rounding.epsilon(dtype) / rounding.epsilon(np.float64)) ** 0.5
    cov = times_transpose(sample.T)
    if (
        len(sample) > 2 * len(cov)
        and rounding.amplification(cholesky(cov), diagonal(cov) ** 0.5) > 2 * limit
    ):
        return [finer]
    return [(dtype, limit), finer]


def _sample(values: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean of some rows, exact in a constant column, and their weighted deviations from it."""
    if weights is None:
        some = values[:: max(1, len(values) // SAMPLE_ROWS)]
        deviations = np.subtract(some, some[0], dtype=np.float64)
        offset = deviations.sum(axis=0) / len(some)
        return some[0] + offset, deviations - offset
    used = np.flatnonzero(weights)
    used = used[:: max(1, len(used) // SAMPLE_ROWS)]
    deviations = np.subtract(values[used], values[used[0]], dtype=np.float64)
    offset = weights[used] @ deviations / weights[used].sum()
    return values[used[0]] + offset, (deviations - offset) * weights[used, None] ** 0.5


def _scatter(
    values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray, share: slice
) -> Any:
    """sum w r and sum w r r^T over a share of the rows."""
    d = len(centre)
    total, scatter = np.zeros(d), np.zeros((d, d))
    for roots, residual in _residuals(values, weights, centre, share):
        total += roots @ residual
        scatter += times_transpose(residual.T)
    return total, scatter


def _root(values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray, share: slice) -> Any:
    upper = np.empty((0, len(centre) + 1))
    for roots, residual in _residuals(values, weights, centre, share):
        stacked = np.empty((len(upper) + len(roots), len(centre) + 1), order="F")
        stacked[: len(upper)] = upper
        stacked[len(upper) :, 0], stacked[len(upper) :, 1:] = roots, residual
        upper = triangular_root(stacked).T[: len(stacked)]
    return upper


def _residuals(
    values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray, share: slice
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of sqrt(w) and of sqrt(w) (x - centre), in a buffer that is used again."""
    values, d = values[share], len(centre)
    size = min(len(values), max(_BLOCK_VALUES // d, 4 * d))
    # With few columns, both NumPy and BLAS are fast only along the rows.
    by_column = d < _NARROW or values.strides[0] < values.strides[1]
    buffer = np.empty((size, d), centre.dtype, order="F" if by_column else "C")
    ones = np.ones(size, centre.dtype)
    for start in range(0, len(values), size):
        block = values[start : start + size]
        residual, roots = buffer[: len(block)], ones[: len(block)]
        if by_column:
            np.subtract(block.T, centre[:, None], out=residual.T, order="C")
        else:
            np.subtract(block, centre, out=residual)
        if weights is not None:
            roots = np.sqrt(weights[share][start : start + size], dtype=centre.dtype)
            residual[roots == 0] = 0
            residual *= roots[:, None]
        yield roots, residual


def _in_threads(function: Callable[[slice], Any], values: np.ndarray) -> list[Any]:
    """Give each core a share of the rows: BLAS does not spread a tall, thin product by itself."""
    n, d = values.shape
    workers = min(values.size * max(1, d // 32) // _VALUES_PER_THREAD, n // (2 * d), 2**24 // d**2)
    workers = min(workers, blas_threads()) if workers > 1 else 1
    if workers == 1:
        with serial_unless_large(values):
            return [function(slice(None))]

    def share(worker: int) -> Any:
        with np.errstate(all="ignore"):
            return function(slice(n * worker // workers, n * (worker + 1) // workers))

    with serial_blas(), ThreadPoolExecutor(workers) as pool:
        return list(pool.map(share, range(workers)))
