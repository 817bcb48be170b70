"""Reduce a JAX array of rows to their mean and the root of their covariance, where it lies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._kernels import passes, rounding
from mvn_jax._kernels.blocks import exceeds, map_shards, members_in_turn, over_members, sum_shards
from mvn_jax._kernels.forms import count_of
from mvn_jax._kernels.gradients import nonzero
from mvn_jax._kernels.linalg import cholesky, diagonal, row_norms, times_transpose, whiten
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.triangular import cholesky_change
from mvn_jax._kernels.weights import validity, without_void_rows
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree

_MAX_PASSES = 6  # each further pass gains a factor of about 1 / (32 d eps) in condition number
SAMPLE_ROWS = 128  # their mean is near enough to the true one to centre the first pass
_PILOT_SHARE = 64  # one row in so many, up to `_PILOT_ROWS`, tells how to whiten a long pass
_PILOT_ROWS = 2048
_PILOT_COLUMNS = 128  # to factor more, LAPACK wakes its threads, which then slow the pass
_FEW_VALUES = 2**12  # in a member of a batch: up to here, `vmap` needs no rule of its own
_CACHED_VALUES = 2**16  # beyond this, a CPU takes the members in turn
_SHARED_COLUMNS = 32  # beyond this, the products of all pairs leave the cache


class Reduction(NamedTuple):
    n: Any  # the total weight
    mean: Any
    root: Any  # lower triangular, of the covariance with divisor n
    rows: Any  # of positive weight


@jax.jit
@plain_rules
def summarize_rows(rows: Array, weights: Array | None) -> Reduction:
    """The summary of rows (n, d). It is NaN if one of positive weight is not finite.

    A constant column has exact zeros in its row and its column of the root.
    """
    dtype = jnp.result_type(jnp.result_type(rows, float), jnp.float32)
    if weights is None:
        n = count = count_of(rows, dtype)
    else:
        weights = weights.astype(dtype)
        n, count = weights.sum() * validity(weights), jnp.sign(weights).sum()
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


@plain_rules
def _by_passes(rows: Array, weights: Array | None, n: Array) -> tuple[Array, Array]:
    """One pass for most data; more, each whitened by the last, if that was not accurate."""

    def needs_another(last: _Pass) -> Array:
        return ~last.accurate & (last.count < _MAX_PASSES) & jnp.isfinite(last.scale).all()

    def another(last: _Pass) -> _Pass:
        basis = last.basis @ _basis(last.cov, last.scale)
        moments = passes.moments(Residuals(rows, last.mean, None, weights), basis, solve=True)
        return _judged(n, last.count + 1, last.mean, basis, moments)

    residuals = Residuals(rows, _sample_mean(rows, weights, n.dtype), None, weights)
    if passes.is_long(rows) and rows.shape[1] <= _PILOT_COLUMNS:
        basis, moments, is_stable = _piloted_moments(residuals)
        first = _judged(n, 1, residuals.mean, basis, moments)
        first = first._replace(accurate=first.accurate & is_stable)
    else:
        first = _judged(n, 1, residuals.mean, None, passes.moments(residuals, None))
    final = control.while_loop(needs_another, another, first)
    return final.mean, final.root


_batchable: Any = jax.custom_batching.custom_vmap(lambda *arguments: _by_passes(*arguments))


@_batchable.def_vmap
@plain_rules
def _batch(size: int, batched: Any, *arguments: Any) -> tuple[Any, tuple[bool, bool]]:
    """Weights alone vary in a bootstrap or a mixture, and may then share one pass."""
    (rows, weights, n), (length, d) = arguments, arguments[0].shape[-2:]
    one = members_in_turn(_by_passes) if exceeds(length * d, _CACHED_VALUES) else _by_passes
    separately = functools.partial(over_members, one, batched, arguments)
    if list(batched) != [False, True, True] or d > min(size, _SHARED_COLUMNS):
        return separately(), (True, True)
    centre = _sample_mean(rows, weights.sum(axis=0), n.dtype)
    moments = passes.moments_by_weights(rows, centre, weights)
    shared = jax.vmap(lambda n, moments: _judged(n, 1, centre, None, moments))(n, moments)
    results = control.either(shared.accurate.all(), lambda: (shared.mean, shared.root), separately)
    return results, (True, True)


@jax.custom_jvp
def _mean_and_root(rows: Array, weights: Array | None, n: Array) -> tuple[Array, Array]:
    return (_batchable if exceeds(rows.size, _FEW_VALUES) else _by_passes)(rows, weights, n)


def _judged(n: Array, count: Any, centre: Array, basis: Array | None, moments: Any) -> _Pass:
    offset, second = (moment / jnp.where(n == 0, 1, n) for moment in moments)
    cov, scale = second - jnp.outer(offset, offset), jnp.sqrt(diagonal(second))
    root = _root(cov, scale, shifted=count == _MAX_PASSES)
    identity = jnp.eye(len(cov), dtype=n.dtype)
    growth = rounding.amplification(root + identity * (scale == 0), scale)
    accurate = growth < rounding.one_pass_limit(n.dtype)
    if basis is None:
        return _Pass(count, centre + offset, identity, cov, scale, root, accurate)
    return _Pass(count, centre + basis @ offset, basis, cov, scale, basis @ root, accurate)


def _piloted_moments(residuals: Residuals) -> tuple[Array, Any, Array]:
    """A basis from a sample, the moments in it, and whether a product was stable."""
    rows, centre, (n, d) = residuals.rows, residuals.mean, residuals.rows.shape
    size = max(min(n // _PILOT_SHARE, _PILOT_ROWS), 4 * d)
    sample = map_shards(lambda shard, _: _spaced(shard, size), (rows, residuals.weights), None)
    limit = rounding.one_pass_limit(centre.dtype)

    def pilot(basis: Array | None) -> tuple[Array, Array]:
        def on_shard(shard: PyTree, shared: PyTree) -> Array:
            z = Residuals(shard[0], shared[0], None, shard[1]).formed()
            z = z if shared[1] is None else whiten(shared[1], z)
            return (z.T if shard[1] is None else z.T * shard[1]) @ z

        scatter = sum_shards(on_shard, sample, (centre, basis))
        scale = jnp.sqrt(diagonal(scatter))
        return _basis(scatter, scale), scale

    def plain() -> Any:
        return jnp.eye(d, dtype=centre.dtype), passes.moments(residuals, None), True

    def whitened() -> Any:
        basis = rough @ pilot(rough)[0]
        inverse = passes.whitener_for(rows, basis)
        # The rounding of each column, into z and back. Substitution would cancel it.
        spread = row_norms(basis)
        growth = row_norms(basis * row_norms(inverse.T * spread)) / spread
        return basis, passes.moments(residuals, inverse), growth.max() < limit**2

    rough, scale = pilot(None)
    return control.either(rounding.amplification(rough, scale) < limit, plain, whitened)


def _root(cov: Array, scale: Array, shifted: Any) -> Array:
    """The Cholesky factor. If `shifted`, of a matrix just enough larger for one to exist."""
    d, safe = len(cov), jnp.where(scale > 0, scale, 1)
    shift = jnp.where(shifted, 32 * d * rounding.epsilon(cov.dtype), 0).astype(cov.dtype)
    padding = jnp.where(scale > 0, shift, 1) * jnp.eye(d, dtype=cov.dtype)
    return scale[:, None] * cholesky((cov / jnp.outer(safe, safe) + padding) / (1 + shift))


def _basis(cov: Array, scale: Array) -> Array:
    return _root(cov, scale, shifted=True) + jnp.diag(scale == 0)


@functools.partial(_mean_and_root.defjvp, symbolic_zeros=True)
@plain_rules
def _mean_and_root_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Differentiate the plain moments of the rows, then their Cholesky factor."""
    rows, weights, n = primals
    mean, root = _mean_and_root(rows, weights, n)
    rows_dot, weights_dot, _ = nonzero(tangents)

    def on_shard(per_row: PyTree, shared: Any) -> tuple[Array, Array]:
        (rows, weights, rows_dot, weights_dot), (mean, root) = per_row, shared
        residual = Residuals(rows, mean, None, weights).formed()
        total, scatter = jnp.zeros_like(mean), jnp.zeros_like(root)
        if rows_dot is not None:
            moved = rows_dot.astype(n.dtype) if weights is None else weights[:, None] * rows_dot
            total, scatter = moved.sum(axis=0), moved.T @ residual + residual.T @ moved
        if weights_dot is not None:
            total += weights_dot @ residual
            scatter += (weights_dot * residual.T) @ residual
            scatter -= weights_dot.sum() * times_transpose(root)
        return total, scatter

    total, scatter = sum_shards(on_shard, (rows, weights, rows_dot, weights_dot), (mean, root))
    return (mean, root), (total / n, cholesky_change(root, scatter / n))


def _sample_mean(rows: Array, weights: Array | None, dtype: Any) -> Array:
    """It is taken about a row that counts, which makes it exact in a constant column."""

    def on_shard(shard: PyTree, _: None) -> tuple[Array, Array]:
        (rows, weights), (some, counts) = shard, _spaced(shard, SAMPLE_ROWS)
        if weights is None:
            anchor = some[0].astype(dtype)
            return (anchor + (some - anchor).mean(axis=0))[None], jnp.ones(1, dtype)
        anchor, heaviest = control.either(
            counts.max() > 0, lambda: _heaviest(some, counts), lambda: _heaviest(rows, weights)
        )
        count = counts.sum() + heaviest
        offset = counts @ without_void_rows(some - anchor, counts) / jnp.where(count > 0, count, 1)
        return (anchor + offset)[None], count[None]

    means, counts = map_shards(on_shard, (rows, weights), None)
    if len(means) == 1:
        return means[0]
    anchor = jnp.where(counts[:, None] == counts.max(), means, -jnp.inf).max(axis=0)
    return anchor + (counts[:, None] * (means - anchor)).sum(axis=0) / (
        counts.sum() + (counts.max() == 0)
    )


def _heaviest(rows: Array, weights: Array) -> tuple[Array, Array]:
    """The row of the largest weight, or zeros if none counts, and that weight."""
    place = lax.argmax(weights, 0, np.uint32)
    row, weight = (lax.dynamic_index_in_dim(part, place, 0, False) for part in (rows, weights))
    return jnp.where(weight > 0, row, 0).astype(weights.dtype), weight


def _spaced(per_row: PyTree, count: int) -> PyTree:
    """About so many rows. An odd stride is less likely to meet a period of the data."""
    n = per_row[0].shape[0]
    stride = n // count | 1 if isinstance(n, int) else 1
    return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, n, stride), per_row)
