"""Reduce a NumPy array of rows in float64, with BLAS: nothing to compile or copy."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import (
    cholesky,
    diagonal,
    invert_lower,
    row_norms,
    times_transpose,
    triangular_root,
)
from mvn_jax._kernels.reduce import SAMPLE_ROWS, Reduction
from mvn_jax._kernels.threads import BLOCK_VALUES, in_threads, serial_blas

_NARROW = 16
_FEWEST_SAMPLED = 200
_MOST_WHITENED = 1e6  # as an amplification; a scatter matrix then still has four digits


def summarize_array(
    values: np.ndarray, weights: np.ndarray | None, dtype: Any = np.float64
) -> Reduction | None:
    """The summary of rows (n, d), or None if one of positive weight is not finite.

    Their scatter matrix squares the condition number. Where that matters it is taken of whitened
    rows: whitened by a sample of them, or else by a first pass. With `dtype` float32 a first
    pass is in float32, and is the only one if that keeps enough digits.
    """
    d = values.shape[1]
    rows = len(values) if weights is None else int(np.count_nonzero(weights))
    n = rows if weights is None else float(weights.sum())
    if rows == 0:
        return Reduction(0, np.zeros(d), np.zeros((d, d)), 0)
    with np.errstate(all="ignore"):
        mean = _sample_mean(values, weights)
        if not np.isfinite(mean).all():
            return None
        whitener = _sample_whitener(values, weights, mean)
        attempts = [np.float32] * (dtype == np.float32 and whitener is None) + 2 * [np.float64]
        for precision in attempts if rows > d else ():
            mean = mean.astype(precision)
            frame = None if whitener is None else invert_lower(whitener).T
            parts = in_threads(functools.partial(_scatter, values, weights, mean, frame), values)
            offset, cov = (
                functools.reduce(operator.iadd, sums) / n for sums in zip(*parts, strict=True)
            )
            if not np.isfinite(offset).all():
                return None
            scale = np.sqrt(diagonal(cov))
            cov -= offset[:, None] * offset
            root = cholesky(cov)
            is_accurate = rounding.amplification(root, scale) < rounding.one_pass_limit(precision)
            if whitener is not None:
                offset, root = whitener @ offset, whitener @ root
            mean, whitener = mean + offset, root
            if is_accurate:
                return Reduction(n, mean, root, rows)
            if not _can_whiten(root):
                whitener = None
                if precision is np.float64:
                    break

        # All but singular: QR of [1, x - mean] squares nothing, and its first column recentres.
        parts = in_threads(functools.partial(_root, values, weights, mean), values)
        root = triangular_root(np.concatenate(parts))
        if not np.isfinite(root).all():
            return None
        return Reduction(n, mean + root[1:, 0] / root[0, 0], root[1:, 1:] / root[0, 0], rows)


def _sample_mean(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    kept = slice(None, None, max(1, len(values) // SAMPLE_ROWS))
    if weights is None:
        return values[kept].mean(axis=0, dtype=np.float64)
    used = np.flatnonzero(weights)
    used = used[:: max(1, len(used) // SAMPLE_ROWS)]
    return weights[used] @ values[used] / weights[used].sum()


def _sample_whitener(values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray) -> Any:
    """None if the rows look well-conditioned, or are too few for a sample to save a pass."""
    stride = len(values) // (_FEWEST_SAMPLED + 4 * len(centre))
    if stride < 3 or values.size < BLOCK_VALUES:
        return None
    with serial_blas():
        root = cholesky(_scatter(values, weights, centre, None, slice(0, None, stride))[1])
        is_plain = rounding.amplification(root, row_norms(root)) < rounding.one_pass_limit(float)
        return None if is_plain or not _can_whiten(root) else root


def _can_whiten(root: np.ndarray) -> bool:
    return bool(rounding.amplification(root, row_norms(root)) < _MOST_WHITENED)


def _scatter(
    values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray, frame: Any, share: slice
) -> Any:
    """sum w r and sum w r r^T over a share of the rows, each times `frame` if there is one."""
    d = len(centre)
    total, scatter = np.zeros(d), np.zeros((d, d))
    for roots, residual in _residuals(values, weights, centre, share):
        if frame is not None:
            residual = (frame.T @ residual.T).T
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
    size = min(len(values), max(BLOCK_VALUES // d, 4 * d))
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
