"""`logpdf` and `log_likelihood`: shapes, dtypes, and which route computes the distances."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mvn_jax._core.formula import log_density, log_det_cov
from mvn_jax._core.summary import Summary
from mvn_jax._kernels.blocks import PerRow, map_shards
from mvn_jax._kernels.distances import distances, total_distance
from mvn_jax._kernels.linalg import (
    NARROW,
    PyTree,
    cholesky,
    full_precision,
    invert_lower,
    solve_lower,
    times_transpose,
)
from mvn_jax._kernels.passes import unrolled_norms, without_void_rows
from mvn_jax._kernels.weights import check_weights, nan_if_invalid


def logpdf(
    x: Any,
    mean: Any,
    cov: Any = None,
    *,
    scale_tril: Any = None,
    precision: Any = None,
    mask: Any = None,
) -> Array:
    """The log-density at each row of `x`, from exactly one of `cov`, `scale_tril`, `precision`.

    `x` and `mean` have shape (..., d) and the matrix (..., d, d); they broadcast as in
    `jax.scipy.stats.multivariate_normal.logpdf`. Where `mask` is False an entry is marginalized
    out, whatever it holds.

    >>> round(float(logpdf(jnp.zeros(2), jnp.zeros(2), jnp.eye(2))), 4)
    -1.8379
    """
    kind, matrix = _one_matrix(cov, scale_tril, precision)
    return _logpdf(*map(_as_array, (x, mean, matrix, mask)), kind)


def log_likelihood(
    data: Any,
    mean: Any,
    cov: Any = None,
    *,
    scale_tril: Any = None,
    precision: Any = None,
    weights: Any = None,
    mask: Any = None,
) -> Array:
    """The sum of `logpdf` over rows of shape (n, d), each counted `weights` times.

    `data` may also be one row (d,), a column (n,) when d = 1, or a `Summary`. `mean` has shape
    (d,) or (n, d). The gradient in mean and matrix takes one pass and no memory per row.

    >>> round(float(log_likelihood(jnp.zeros((10, 2)), jnp.zeros(2), jnp.eye(2))), 3)
    -18.379
    """
    kind, matrix = _one_matrix(cov, scale_tril, precision)
    mean, matrix, weights, mask = map(_as_array, (mean, matrix, weights, mask))
    if isinstance(data, Summary):
        if weights is not None or mask is not None:
            raise ValueError("a Summary has no rows to weight or mask; give weights to summarize")
        return _summary_log_likelihood(data.unnamed(), mean, matrix, kind)
    if weights is not None:
        check_weights(weights)
    return _log_likelihood(_as_array(data), mean, matrix, weights, mask, kind)


@functools.partial(jax.jit, static_argnames="kind")
@full_precision
def _logpdf(x: Array, mean: Array, matrix: Array, mask: Array | None, kind: str) -> Array:
    x, mean, matrix = _common_float(x, mean, matrix)
    if mean.ndim == 0 and (matrix.ndim < 2 or x.ndim == 0):  # univariate, entry by entry
        x, mean, matrix = x[..., None], mean[None], matrix[..., None, None]
        mask = None if mask is None else mask[..., None]
    elif mean.ndim == 0:  # like jax.scipy, a scalar mean always means one dimension
        return _logpdf(x[..., None], mean[None], matrix[..., None, None], mask, kind)
    return _row_densities(x, mean, _scale_tril(matrix, kind, mean.shape[-1]), mask)


@functools.partial(jax.jit, static_argnames="kind")
@full_precision
def _log_likelihood(
    rows: Array, mean: Array, matrix: Array, weights: Array | None, mask: Array | None, kind: str
) -> Array:
    rows, mean, matrix = _common_float(rows, mean, matrix)
    d = matrix.shape[-1] if matrix.ndim else (mean.shape[-1] if mean.ndim else 1)
    scale_tril = _scale_tril(matrix, kind, d)
    if d == 1:
        rows, mean, mask = jax.tree.map(
            lambda a: a[:, None] if a.shape[:1] > (1,) and a.ndim == 1 else a, (rows, mean, mask)
        )
    rows = jnp.atleast_2d(rows)
    n = len(rows)
    mean = jnp.broadcast_to(mean, (d,)) if mean.ndim == 0 else mean
    if rows.shape != (n, d) or mean.shape not in [(d,), (1, d), (n, d)]:
        raise ValueError(
            f"for a {d} x {d} {kind}, data must have shape (n, {d}) and mean ({d},) or (n, {d}); "
            f"got {rows.shape} and {mean.shape}"
        )
    if scale_tril.shape[:-2] not in [(), (1,), (n,)]:
        raise ValueError(
            f"{kind} must have shape ({d}, {d}) or ({n}, {d}, {d}), not {matrix.shape}"
        )
    if weights is not None:
        if weights.shape != (n,):
            raise ValueError(f"weights must have shape ({n},), one per row, not {weights.shape}")
        weights = nan_if_invalid(weights.astype(rows.dtype))

    if mask is not None or not _worth_inverting(n, scale_tril) or scale_tril.ndim > 2:
        if weights is None:
            return _row_densities(rows, mean, scale_tril, mask).sum()
        mean = without_void_rows(mean, weights) if mean.shape == (n, d) else mean
        densities = _row_densities(without_void_rows(rows, weights), mean, scale_tril, mask)
        return (weights * densities).sum()
    if mean.ndim == 2:
        rows, mean = rows - mean, jnp.zeros(d, rows.dtype)
    count = float(n) if weights is None else weights.sum()
    distance = total_distance(rows, weights, mean, scale_tril)
    return log_density(count * d, count * log_det_cov(scale_tril), distance)


@functools.partial(jax.jit, static_argnames="kind")
@full_precision
def _summary_log_likelihood(summary: Summary, mean: Array, matrix: Array, kind: str) -> Array:
    d = len(summary.mean)
    _, mean, matrix = _common_float(summary.mean, mean, matrix)
    if mean.shape not in [(), (d,)] or matrix.ndim > 2:
        raise ValueError(
            f"the rows of a Summary share one mean of shape ({d},) and one {kind}; "
            f"got shapes {mean.shape} and {matrix.shape}"
        )
    return summary.log_likelihood(mean, _scale_tril(matrix, kind, d))


def _row_densities(x: Array, mean: Array, scale_tril: Array, mask: Array | None) -> Array:
    d = scale_tril.shape[-1]
    try:
        *batch, _ = shape = jnp.broadcast_shapes(x.shape, mean.shape, scale_tril.shape[:-1])
    except ValueError:
        raise ValueError(
            f"x, mean and the matrix must have shapes (..., d), (..., d) and (..., d, d) that "
            f"broadcast; got {x.shape}, {mean.shape} and {scale_tril.shape}"
        ) from None
    if shape[-1] != d:
        raise ValueError(f"x has {shape[-1]} columns, but the matrix is {d} x {d}")
    if mask is not None:
        if mask.ndim == 0 or mask.shape[-1] != d or mask.dtype.kind not in "biu":
            raise ValueError(
                f"mask must be boolean, of shape (..., {d}); got {mask.dtype}{list(mask.shape)}"
            )
        return _masked_densities(x, mean, scale_tril, mask.astype(bool))

    n = math.prod(batch)
    if d <= NARROW and scale_tril.ndim > 2:
        distance = unrolled_norms(x - mean, jnp.zeros(d, x.dtype), scale_tril)
    elif not _worth_inverting(n, scale_tril):
        residual = jnp.broadcast_to(x - mean, shape)
        if scale_tril.ndim == 2:
            z = solve_lower(scale_tril, residual.reshape(n, d).T).T.reshape(shape)
        else:
            z = solve_lower(jnp.broadcast_to(scale_tril, (*shape, d)), residual[..., None])[..., 0]
        distance = (z * z).sum(axis=-1)
    elif scale_tril.ndim > 2:
        z = jnp.einsum("...ij,...j->...i", invert_lower(scale_tril), x - mean)
        distance = (z * z).sum(axis=-1)
    else:
        if mean.ndim > 1 or x.shape != shape:
            x, mean = x - mean, jnp.zeros(d, x.dtype)
        distance = distances(x.reshape(n, d), mean, scale_tril).reshape(batch)
    return log_density(d, log_det_cov(scale_tril), distance)


def _masked_densities(x: Array, mean: Array, scale_tril: Array, mask: Array) -> Array:
    """Marginal densities in static shapes: masked entries become independent standard normals."""
    d = mask.shape[-1]

    def marginal(residual: Array, mask: Array, cov: Array) -> Array:
        observed_cov = jnp.where(
            mask[..., :, None] & mask[..., None, :], cov, jnp.eye(d, dtype=cov.dtype)
        )
        padded = _row_densities(residual, jnp.zeros(d, cov.dtype), cholesky(observed_cov), None)
        return padded - log_density((~mask).sum(axis=-1, dtype=cov.dtype), 0, 0)

    def in_batches(per_row: PerRow, cov: PyTree) -> Array:
        one_row = jax.checkpoint(lambda row: marginal(row[0], row[1], cov))
        return lax.map(one_row, per_row, batch_size=max(1, 2**18 // d**2))

    try:
        jnp.broadcast_shapes(x.shape, mean.shape, mask.shape)
    except ValueError:
        raise ValueError(f"mask has shape {mask.shape}, but the data {x.shape}") from None
    residual = jnp.where(mask, x, 0) - jnp.where(mask, mean, 0)
    cov = times_transpose(scale_tril)
    if cov.ndim > 2 or mask.shape != residual.shape or mask.size * d <= 2**18:
        densities = marginal(residual, mask, cov)
    else:  # a d x d matrix for every row at once would not fit in memory
        per_row = (residual.reshape(-1, d), mask.reshape(-1, d))
        densities = map_shards(in_batches, per_row, cov).reshape(mask.shape[:-1])
    # An invalid matrix gives NaN even where the mask hides it.
    return densities + 0 * lax.stop_gradient(log_det_cov(scale_tril))


def _worth_inverting(rows: int, scale_tril: Array) -> bool:
    """Whether enough rows share each factor to pay for its inverse."""
    return rows >= 2 * math.prod(scale_tril.shape[:-1])


def _scale_tril(matrix: Array, kind: str, d: int) -> Array:
    """The Cholesky factor of the covariance. A scalar stands for that multiple of the identity."""
    if matrix.ndim == 0:
        matrix = matrix * jnp.eye(d, dtype=matrix.dtype)
    if matrix.shape[-2:] != (d, d):
        raise ValueError(f"{kind} must have shape (..., {d}, {d}), not {matrix.shape}")
    if kind == "scale_tril":
        return jnp.tril(matrix)
    if kind == "cov":
        return cholesky(matrix)
    # Factoring with the axes reversed gives precision = U U^T with U upper, and L = U^-T.
    upper = cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1]
    return invert_lower(upper.mT)


def _one_matrix(cov: Any, scale_tril: Any, precision: Any) -> tuple[str, Any]:
    forms = {"cov": cov, "scale_tril": scale_tril, "precision": precision}
    given = [(kind, matrix) for kind, matrix in forms.items() if matrix is not None]
    if len(given) != 1:
        raise ValueError("give exactly one of cov, scale_tril and precision")
    return given[0]


def _as_array(value: Any) -> Any:
    if value is None or isinstance(value, jax.Array | np.ndarray | int | float):
        return value
    if isinstance(value, list | tuple):
        return jnp.asarray(value)
    array = np.asarray(value)  # a frame of nullable numbers gives objects
    return array.astype(float) if array.dtype == object else array


def _common_float(*arrays: Array) -> list[Array]:
    dtype = jnp.result_type(*arrays, float)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError("the data, mean and matrix must be real, not complex")
    return [array.astype(jnp.promote_types(dtype, jnp.float32)) for array in arrays]
