"""Reduce a NumPy array of rows in float64, with BLAS: nothing to compile or copy."""

import functools
import operator
from collections.abc import Iterator

import numpy as np
from jax.typing import DTypeLike

from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import (
    cholesky,
    diagonal,
    invert_lower,
    row_norms,
    times_transpose,
    triangular_root,
)
from mvn_jax._kernels.reduce import Reduction
from mvn_jax._runtime.threads import BLOCK_VALUES, in_threads
from mvn_jax._runtime.types import Array

_NARROW = 16
_FEWEST_SAMPLED = 200
_LEAST_STRIDE = 16  # a sampled row costs up to four others: it is in float64, and on one thread
_MOST_WHITENED = 1e6  # as an amplification; a scatter matrix then still has four digits


def summarize_array(
    values: np.ndarray, weights: np.ndarray | None, dtype: DTypeLike = np.float64
) -> Reduction | None:
    """The summary of rows (n, d), or None if one of positive weight is not finite.

    Their scatter matrix squares the condition number. Where that matters for a result in `dtype`,
    it is taken of whitened rows: whitened by a sample of them, or else by a first pass. A constant
    column has exact zeros in its row and its column of the root.
    """
    d = values.shape[1]
    rows = len(values) if weights is None else int(np.count_nonzero(weights))
    n = rows if weights is None else float(weights.sum())
    if rows == 0:
        return Reduction(0, np.zeros(d), np.zeros((d, d)), 0)
    with np.errstate(all="ignore"):
        mean, guess = _from_a_sample(values, weights, rows)
        if not np.isfinite(mean).all():
            return None
        if rows > d:
            mean, root = _by_scatter(values, weights, n, mean, guess, dtype)
            if not np.isfinite(mean).all():
                return None
            if root is not None:
                return Reduction(n, mean, root, rows)
        mean, root = _by_factoring(values, weights, mean)
    return (
        Reduction(n, mean, root, rows)
        if np.isfinite(root).all() and np.isfinite(mean).all()
        else None
    )


def _by_scatter(
    values: np.ndarray,
    weights: np.ndarray | None,
    n: float,
    mean: np.ndarray,
    guess: np.ndarray | None,
    dtype: DTypeLike,
) -> tuple[np.ndarray, np.ndarray | None]:
    """A better mean, and the root unless the rows are all but singular. `guess` is a sample's."""
    growth = 1.0 if guess is None else _growth(guess)
    basis = guess if _limit(np.float64, dtype) < growth < _MOST_WHITENED else None
    precisions: list[DTypeLike] = [np.float64, np.float64]
    if dtype == np.float32 and growth < 2 * _limit(np.float32, dtype):
        precisions.insert(0, np.float32)
    for precision in precisions:
        mean = mean.astype(precision)
        frame = None if basis is None else invert_lower(basis).T
        parts = in_threads(functools.partial(_scatter, values, weights, mean, frame), values)
        offset, cov = (
            functools.reduce(operator.iadd, sums) / n for sums in zip(*parts, strict=True)
        )
        if not np.isfinite(offset).all():
            return offset, None
        scale = np.sqrt(diagonal(cov))
        cov -= offset[:, None] * offset
        root = np.asarray(cholesky(cov))
        is_accurate = rounding.amplification(root, scale) < _limit(precision, dtype)
        if basis is not None:
            offset, root = basis @ offset, basis @ root
        mean = mean + offset
        if is_accurate:
            return mean, root
        if precision is np.float64:
            if not _growth(root) < _MOST_WHITENED:
                break
            basis = root
    return mean, None


def _by_factoring(
    values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """QR of [1, x - centre] squares nothing, and its first column moves the centre to the mean."""
    centre, size = centre.astype(np.float64), len(centre) + 1
    stacked = np.concatenate(in_threads(functools.partial(_root, values, weights, centre), values))
    varies, root = stacked.any(axis=0), np.zeros((size, size))
    root[np.ix_(varies, varies)] = triangular_root(stacked[:, varies])
    return centre + root[1:, 0] / root[0, 0], root[1:, 1:] / root[0, 0]


def _limit(precision: DTypeLike, dtype: DTypeLike) -> float:
    """The amplification that a plain scatter in `precision` bears, for a result in `dtype`."""
    spare = rounding.epsilon(dtype) / rounding.epsilon(precision)
    return rounding.one_pass_limit(dtype) * spare**0.5


def _growth(root: np.ndarray) -> float:
    return float(rounding.amplification(root, row_norms(root)))


def _from_a_sample(
    values: np.ndarray, weights: np.ndarray | None, rows: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Its mean, exact in a constant column, and its root, if that may save a pass worth saving."""
    d = values.shape[1]
    stride = max(1, rows // (_FEWEST_SAMPLED + 3 * d))
    is_worth_it = stride >= _LEAST_STRIDE and values.size >= BLOCK_VALUES
    stride = stride if is_worth_it else max(1, rows // _FEWEST_SAMPLED)
    used = slice(None, None, stride) if weights is None else np.flatnonzero(weights)[::stride]
    some = values[used]
    shares = np.ones(len(some)) if weights is None else weights[used]
    deviations = np.subtract(some, some[0], dtype=np.float64)
    offset = np.einsum("n,nd->d", shares, deviations) / shares.sum()
    if not is_worth_it:
        return some[0] + offset, None
    scaled = (deviations - offset) * shares[:, None] ** 0.5
    return some[0] + offset, np.asarray(cholesky(times_transpose(scaled.T)))


def _scatter(
    values: np.ndarray,
    weights: np.ndarray | None,
    centre: np.ndarray,
    frame: Array | None,
    share: slice,
) -> tuple[np.ndarray, np.ndarray]:
    """sum w r and sum w r r^T over a share of the rows, each times `frame` if there is one."""
    d = len(centre)
    total, scatter = np.zeros(d), np.zeros((d, d))
    for roots, residual in _residuals(values, weights, centre, share):
        if frame is not None:
            residual = np.matmul(frame.T, residual.T).T
        total += roots @ residual
        scatter += times_transpose(residual.T)
    return total, scatter


def _root(
    values: np.ndarray, weights: np.ndarray | None, centre: np.ndarray, share: slice
) -> np.ndarray:
    upper = np.empty((0, len(centre) + 1))
    for roots, residual in _residuals(values, weights, centre, share):
        stacked = np.empty((len(upper) + len(roots), len(centre) + 1), order="F")
        stacked[: len(upper)] = upper
        stacked[len(upper) :, 0], stacked[len(upper) :, 1:] = roots, residual
        upper = np.asarray(triangular_root(stacked)).T[: len(stacked)]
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
