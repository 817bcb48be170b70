"""Reduce a JAX array of rows to their mean and the root of their covariance, where it lies."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mvn_jax._kernels import passes, rounding
from mvn_jax._kernels.blocks import sum_shards
from mvn_jax._kernels.distances import is_zero
from mvn_jax._kernels.linalg import cholesky, diagonal, times_transpose
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._kernels.triangular import cholesky_change
from mvn_jax._kernels.weights import nan_if_invalid, without_void_rows
from mvn_jax._types import PyTree

_MAX_PASSES = 6  # each further pass gains a factor of about 1 / (32 d eps) in condition number
SAMPLE_ROWS = 128  # their mean is near enough to the true one to centre the first pass


class Reduction(NamedTuple):
    n: Any  # the total weight
    mean: Any
    root: Any  # lower triangular, of the covariance with divisor n
    rows: Any  # of positive weight


@jax.jit
@plain_rules
def summarize_rows(rows: Array, weights: Array | None) -> Reduction:
    """The summary of rows (n, d). It is NaN if one of positive weight is not finite."""
    rows = rows.astype(jnp.result_type(jnp.result_type(rows, float), jnp.float32))
    if weights is None:
        n = count = jnp.asarray(float(len(rows)), rows.dtype)
    else:
        weights = nan_if_invalid(weights.astype(rows.dtype))
        n, count = weights.sum(), (weights > 0).sum(dtype=rows.dtype)
    return Reduction(n, *_mean_and_root(rows, weights, n), count)


class _Pass(NamedTuple):
    """The moments of the rows after whitening by `basis`."""

    count: Any
    mean: Array
    basis: Array
    cov: Array
    scale: Array  # the root mean square, which sets the rounding error of `cov`
    root: Array  # of the covariance of the rows themselves
    accurate: Array


@jax.custom_jvp
@plain_rules
def _mean_and_root(rows: Array, weights: Array | None, n: Array) -> tuple[Array, Array]:
    """One centred pass for ordinary data; more, each whitened by the last, if ill-conditioned."""
    d = rows.shape[1]
    identity = jnp.eye(d, dtype=rows.dtype)
    shift = 32 * d * rounding.epsilon(rows.dtype)  # enough for a Cholesky factor to exist

    def shifted(cov: Array, scale: Array, amount: Any) -> Array:
        safe = jnp.where(scale > 0, scale, 1)
        padding = jnp.where(scale > 0, amount, 1) * identity
        return scale[:, None] * cholesky((cov / jnp.outer(safe, safe) + padding) / (1 + amount))

    def measure(count: Any, centre: Array, basis: Array | None) -> _Pass:
        total, scatter = passes.moments(rows, weights, centre, basis, solve=True)
        offset, second = (moment / jnp.where(n == 0, 1, n) for moment in (total, scatter))
        cov, scale = second - jnp.outer(offset, offset), jnp.sqrt(diagonal(second))
        root = shifted(cov, scale, jnp.where(count == _MAX_PASSES, shift, 0).astype(cov.dtype))
        accurate = rounding.amplification(root, scale) < rounding.one_pass_limit(rows.dtype)
        if basis is None:
            return _Pass(count, centre + offset, identity, cov, scale, root, accurate)
        return _Pass(count, centre + basis @ offset, basis, cov, scale, basis @ root, accurate)

    def needs_another(last: _Pass) -> Array:
        return ~last.accurate & (last.count < _MAX_PASSES) & jnp.isfinite(last.scale).all()

    def another(last: _Pass) -> _Pass:
        scale = jnp.where(last.scale > 0, last.scale, 1)
        return measure(last.count + 1, last.mean, last.basis @ shifted(last.cov, scale, shift))

    final = lax.while_loop(needs_another, another, measure(1, _sample_mean(rows, weights), None))
    return final.mean, final.root


@plain_rules
def _mean_and_root_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Differentiate the plain moments of the whitened rows, then their Cholesky factor."""
    rows, weights, n = primals
    mean, root = _mean_and_root(rows, weights, n)
    rows_dot, weights_dot, _ = (None if is_zero(tangent) else tangent for tangent in tangents)

    def on_shard(per_row: PyTree, shared: Any) -> tuple[Array, Array]:
        (rows, weights, rows_dot, weights_dot), (mean, root) = per_row, shared
        residual = rows - mean if weights is None else without_void_rows(rows - mean, weights)
        total, scatter = jnp.zeros_like(mean), jnp.zeros_like(root)
        if rows_dot is not None:
            moved = rows_dot if weights is None else weights[:, None] * rows_dot
            total, scatter = moved.sum(axis=0), moved.T @ residual + residual.T @ moved
        if weights_dot is not None:
            total += weights_dot @ residual
            scatter += (weights_dot * residual.T) @ residual
            scatter -= weights_dot.sum() * times_transpose(root)
        return total, scatter

    total, scatter = sum_shards(on_shard, (rows, weights, rows_dot, weights_dot), (mean, root))
    return (mean, root), (total / n, cholesky_change(root, scatter / n))


_mean_and_root.defjvp(_mean_and_root_jvp, symbolic_zeros=True)


def _sample_mean(rows: Array, weights: Array | None) -> Array:
    def on_shard(per_row: PyTree, _: None) -> tuple[Array, Array]:
        stride = max(1, len(per_row[0]) // SAMPLE_ROWS)
        rows, weights = jax.tree.map(lambda array: array[::stride], per_row)
        if weights is None:
            return rows.sum(axis=0), jnp.asarray(len(rows), rows.dtype)
        return weights @ without_void_rows(rows, weights), weights.sum()

    total, count = sum_shards(on_shard, (rows, weights), None)
    return total / jnp.where(count > 0, count, 1)
