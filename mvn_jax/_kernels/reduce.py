"""Reduce a JAX array of rows to their mean and the root of their covariance, where it lies.

The quick way is the Cholesky factor of the rows' scatter matrix, which squares their condition
number. Long data are whitened first where that matters. If the factor still cannot be trusted, the
rows themselves are factored by QR, which is right for any data, singular ones included.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from mvn_jax._kernels import passes, roots, rounding
from mvn_jax._kernels.blocks import (
    absorb_blocks,
    by_platform,
    exceeds,
    map_shards,
    members_in_turn,
    on_every_device,
    over_members,
    sum_shards,
)
from mvn_jax._kernels.forms import count_of
from mvn_jax._kernels.gradients import nonzero
from mvn_jax._kernels.layouts import Moments
from mvn_jax._kernels.linalg import (
    cholesky,
    diagonal,
    invert_lower,
    row_norms,
    times_transpose,
    whiten,
)
from mvn_jax._kernels.lists import rows_last
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.triangular import upper_of_rows
from mvn_jax._kernels.weights import validity, without_void_rows
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.programs import bounded_jit
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, Vector

SAMPLE_ROWS = 128  # their mean is near enough to the true one to centre the first pass
_PILOT_SHARE = 64  # one row in so many, up to `_PILOT_ROWS`, tells how to whiten a long pass
_PILOT_ROWS = 2048
_PILOT_COLUMNS = 128  # to factor more, LAPACK wakes its threads, which then slow the pass
_FACTORED_RUN = 512  # rows that a CPU factors at once: the roundings of longer sums pile up
_FACTORED_ROWS = 16  # for each column, so that the d^3 of a block is small beside its rows
_FACTORED_SHARE = 16  # an accelerator factors one row in so many at once
_FEW_VALUES = 2**12  # in a member of a batch: up to here, `vmap` needs no rule of its own
_CACHED_VALUES = 2**16  # beyond this, a CPU takes the members in turn
_SHARED_COLUMNS = 32  # beyond this, the products of all pairs leave the cache


class Reduction(NamedTuple):
    n: Scalar  # the total weight
    mean: Vector
    root: Matrix  # lower triangular, of the covariance with divisor n
    rows: Scalar  # of positive weight


@bounded_jit
def summarize_rows(rows: Array, weights: Array | None) -> tuple[Reduction, Matrix | None]:
    """The summary of rows (n, d). It is NaN if one of positive weight is not finite.

    A constant column has exact zeros in its row of the root. Weighted rows also have a remainder,
    which `roots.py` explains.
    """
    dtype = jnp.result_type(jnp.result_type(rows, float), jnp.float32)
    if weights is None:
        n = count = count_of(rows, dtype)
    else:
        weights = weights.astype(dtype)
        n, count = weights.sum() * validity(weights), jnp.sign(weights).sum()
    mean, root, remainder = _moments(rows, weights, n)
    return Reduction(n, mean, root, count), None if weights is None else remainder


class _Pass(NamedTuple):
    """What one scatter matrix says of the rows."""

    mean: Vector
    root: Matrix
    growth: Scalar  # by how much its Cholesky factor has magnified the rounding errors
    is_finite: Scalar

    @property
    def is_final(self) -> Scalar:
        return (self.growth < rounding.one_pass_limit(self.root.dtype)) | ~self.is_finite


@plain_rules
def _by_passes(rows: Array, weights: Array | None, n: Array) -> tuple[Vector, Matrix]:
    residuals = Residuals(rows, _sample_mean(rows, weights, n.dtype), None, weights)
    if _most_rank(rows) < rows.shape[1]:
        return _by_factoring(residuals, n)
    if not passes.is_long(rows):
        found = _plain_pass(residuals, n)
    elif rows.shape[1] <= _PILOT_COLUMNS:
        found = _piloted_pass(residuals, n)
    else:
        found = _repeated_pass(residuals, n)
    return control.when(
        ~found.is_final,
        lambda rough: _by_factoring(residuals._replace(mean=rough[0]), n),
        (found.mean, found.root),
    )


def _most_rank(rows: Array) -> int:
    """Of their covariance, as far as their shape tells."""
    length, d = rows.shape
    return d if jax.export.is_symbolic_dim(length) else max(1, min(length - 1, d))


_batchable = jax.custom_batching.custom_vmap(lambda *arguments: _by_passes(*arguments))


@_batchable.def_vmap
@plain_rules
def _batch(size: int, batched: PyTree, *arguments: Array) -> tuple[PyTree, tuple[bool, bool]]:
    """Weights alone vary in a bootstrap or a mixture, and may then share one pass."""
    (rows, weights, n), (length, d) = arguments, arguments[0].shape[-2:]
    one = members_in_turn(_by_passes) if exceeds(length * d, _CACHED_VALUES) else _by_passes
    separately = functools.partial(over_members, one, batched, arguments)
    if list(batched) != [False, True, True] or d > min(size, _SHARED_COLUMNS):
        return separately(), (True, True)
    centre = _sample_mean(rows, weights.sum(axis=0), n.dtype)
    moments = passes.moments_by_weights(rows, centre, weights)
    shared = jax.vmap(lambda n, moments: _judged(moments, n, centre))(n, moments)
    is_accurate = (shared.is_final & shared.is_finite).all()
    results = control.either(is_accurate, lambda: (shared.mean, shared.root), separately)
    return results, (True, True)


@jax.custom_jvp
def _moments(rows: Array, weights: Array | None, n: Array) -> tuple[Vector, Matrix, Matrix]:
    reduce = _batchable if exceeds(rows.size, _FEW_VALUES) else _by_passes
    mean, root = reduce(rows, weights, n)
    return mean, root, jnp.zeros_like(root)


def _plain_pass(residuals: Residuals, n: Array) -> _Pass:
    return _judged(passes.moments(residuals, None), n, residuals.mean)


def _piloted_pass(residuals: Residuals, n: Array) -> _Pass:
    """One pass, which is whitened if a sample of the rows is ill-conditioned."""
    rows, centre, (length, d) = residuals.rows, residuals.mean, residuals.rows.shape
    size = max(min(length // _PILOT_SHARE, _PILOT_ROWS), 4 * d)
    sample = map_shards(lambda shard, _: _spaced(shard, size), (rows, residuals.weights), None)

    def pilot(basis: Matrix | None) -> tuple[Matrix, Vector]:
        def on_shard(shard: PyTree, shared: PyTree) -> Matrix:
            (rows, weights), (centre, basis) = shard, shared
            z = Residuals(rows, centre, None, weights).formed()
            z = z if basis is None else whiten(basis, z)
            return (z.T if weights is None else z.T * weights) @ z

        scatter = sum_shards(on_shard, sample, (centre, basis))
        scale = jnp.sqrt(diagonal(scatter))
        shift = 32 * d * rounding.epsilon(scale.dtype)  # just enough for a factor to exist
        return _with_unit_pivots(_root(scatter, scale, shift)), scale

    rough, scale = pilot(None)
    is_plain = rounding.amplification(rough, scale) < rounding.one_pass_limit(n.dtype)

    def refined(last: _Frame) -> _Frame:
        basis = last.basis @ pilot(last.basis)[0]
        return _Frame.of(basis, passes.whitener_for(rows, basis))

    frame = control.when(~is_plain, refined, _Frame.plain(rough)._replace(basis=rough))
    frame = control.choose(is_plain, _Frame.plain(rough), frame)
    moments = control.either(
        ~frame.whitens,
        lambda: passes.moments(residuals, None),
        lambda: passes.moments(residuals, frame.whitener),
    )
    return _judged(moments, n, centre, frame.basis)


def _repeated_pass(residuals: Residuals, n: Array) -> _Pass:
    """A plain pass and, if that was not accurate but came near, another that it whitens."""
    first = _plain_pass(residuals, n)
    came_near = first.growth < rounding.epsilon(n.dtype) ** -0.5

    def second(first: _Pass) -> _Pass:
        basis = _with_unit_pivots(first.root)
        frame = _Frame.of(basis, invert_lower(basis).T)
        moments = passes.moments(residuals._replace(mean=first.mean), frame.whitener)
        return _judged(moments, n, first.mean, frame.basis)

    return control.when(came_near & ~first.is_final, second, first)


class _Frame(NamedTuple):
    """The coordinates z = r whitener of a pass, in which r = basis z."""

    basis: Matrix
    whitener: Matrix
    whitens: Scalar  # if not, both are the identity

    @classmethod
    def plain(cls, like: Matrix) -> "_Frame":
        identity = jnp.eye(len(like), dtype=like.dtype)
        return cls(identity, identity, jnp.array(False))

    @classmethod
    def of(cls, basis: Matrix, whitener: Matrix) -> "_Frame":
        """The plain one, if the way into z and back would magnify the rounding of a column."""
        spread = row_norms(basis)
        growth = row_norms(basis * row_norms(whitener.T * spread)) / spread
        is_stable = (growth < rounding.one_pass_limit(basis.dtype) ** 2).all()
        return control.choose(is_stable, cls(basis, whitener, is_stable), cls.plain(basis))


def _judged(moments: Moments, n: Array, centre: Vector, basis: Matrix | None = None) -> _Pass:
    offset, second = (moment / jnp.where(n == 0, 1, n) for moment in moments)
    scale = jnp.sqrt(diagonal(second))  # it sets the rounding error of the covariance
    root = _root(second - offset[:, None] * offset, scale, shift=0)
    growth = rounding.amplification(root + jnp.diag(scale == 0), scale)
    if basis is not None:
        offset, root = basis @ offset, basis @ root
    return _Pass(centre + offset, root, growth, jnp.isfinite(scale).all())


def _root(cov: Matrix, scale: Vector, shift: float) -> Matrix:
    """The Cholesky factor of cov + shift diag(scale^2), with zeros where the scale is zero."""
    safe = jnp.where(scale > 0, scale, 1)
    padding = jnp.where(scale > 0, shift, 1).astype(cov.dtype) * jnp.eye(len(cov), dtype=cov.dtype)
    return scale[:, None] * cholesky(cov / jnp.outer(safe, safe) + padding)


def _with_unit_pivots(root: Matrix) -> Matrix:
    """Invertible in spite of constant columns."""
    return root + jnp.diag(diagonal(root) == 0)


def _by_factoring(residuals: Residuals, n: Array) -> tuple[Vector, Matrix]:
    """QR of sqrt(w) [1, r] squares nothing, and its first column moves the centre to the mean."""
    d = len(residuals.mean)

    def on_shard(shard: PyTree, centre: Vector) -> Array:
        def on_block(block: PyTree, skip: Array | None) -> Array:
            rows = Residuals(block[0], centre, None, block[1])
            table = jnp.pad(rows.formed(), ((0, 0), (1, 0)), constant_values=1)
            weights = rows.kept_weights(skip)
            return table if weights is None else jnp.sqrt(weights)[:, None] * table

        def run(on_cpu: bool) -> Array:
            length, limit = shard[0].shape[0], max(_FACTORED_RUN, _FACTORED_ROWS * d)
            if not on_cpu and exceeds(length, limit):
                limit = max(limit, length // _FACTORED_SHARE)
            return absorb_blocks(on_block, _upper, shard, limit)

        return by_platform(run, shard[0])

    upper = map_shards(on_shard, (residuals.rows, residuals.weights), residuals.mean)
    if control.is_sharded(residuals):
        upper = _upper(on_every_device(upper))
    norm = jnp.where(n == 0, 1, upper[0, 0] + 0 * n)  # sqrt(n), and NaN for invalid weights
    root = jnp.pad(upper[1:, 1:].T / norm, ((0, 0), (0, d + 1 - len(upper))))
    return residuals.mean + upper[0, 1:] / norm, root


def _upper(table: Array) -> Array:
    """The R of a QR factorization."""
    length, width = table.shape
    # R is square if its shape must not depend on the rows, or on how devices share them.
    if jax.export.is_symbolic_dim(length) or (length < width and control.is_sharded(table)):
        table = jnp.pad(table, ((0, width), (0, 0)))
    # QR needs the table by columns. Unless told to copy it here, XLA would copy all the rows.
    return upper_of_rows(rows_last(table).T)


@functools.partial(_moments.defjvp, symbolic_zeros=True)
@plain_rules
def _moments_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """Differentiate the plain moments of the rows, then their root."""
    rows, weights, n = primals
    mean, root, remainder = _moments(rows, weights, n)
    rows_dot, weights_dot, _ = nonzero(tangents)

    def on_shard(per_row: PyTree, shared: PyTree) -> tuple[Array, Array]:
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
    rank = _most_rank(rows)  # the other columns of the root are zero
    if weights_dot is None:  # rows that all have the weight zero then change nothing
        n = jnp.where(n == 0, 1, n)
    root_dot, remainder_dot = roots.change(root[:, :rank], scatter / n)
    root_dot = jnp.pad(root_dot, ((0, 0), (0, len(root) - rank)))
    return (mean, root, remainder), (total / n, root_dot, remainder_dot)


def _sample_mean(rows: Array, weights: Array | None, dtype: DTypeLike) -> Array:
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
    total = counts.sum()
    return anchor + (counts[:, None] * (means - anchor)).sum(axis=0) / (total + (total == 0))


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
