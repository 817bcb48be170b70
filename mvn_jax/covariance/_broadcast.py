"""Rows and covariances with any batch axes, brought to a pass over (n, d) rows where one pays."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from mvn_jax._kernels.blocks import exceeds
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array
from mvn_jax.covariance import _passes
from mvn_jax.covariance._base import Structure
from mvn_jax.covariance._passes import Formula

Shape = tuple[int, ...]

_ROWS_FOR_A_PASS = 64  # for each member of a batch, as for each component of a mixture
_SLIGHT_WIDTH = 4  # up to here, a sum over the members can take longer than their densities


def each_row(formula: Formula, residuals: Residuals, covariance: Structure) -> Array:
    """The formula's value for each row."""
    xp, batch = namespace(residuals, covariance), covariance.batch_shape
    shape = shape_of(residuals, covariance)
    if batch and xp is jnp and exceeds(math.prod(shape[:-1]), _ROWS_FOR_A_PASS * math.prod(batch)):
        return _by_member(formula, residuals, covariance)
    if batch or _too_few(shape):
        formed = xp.broadcast_to(residuals.formed(), shape)
        return _passes.at_once(formula, covariance, formed, residuals.mask)
    return _passes.each_row(formula, covariance, _flat(residuals, shape)).reshape(shape[:-1])


def total(formula: Formula, residuals: Residuals, covariance: Structure) -> jax.Array:
    """The weighted sum of the formula's values."""
    shape = shape_of(residuals, covariance)
    if covariance.batch_shape or _too_few(shape):
        return jnp.asarray(_passes.total_at_once(formula, covariance, residuals))
    return jnp.asarray(_passes.total(formula, covariance, _flat(residuals, shape)))


def shape_of(residuals: Residuals, covariance: Structure) -> Shape:
    """That of all residuals, after broadcasting."""
    rows, mean, d = residuals.rows, residuals.mean, covariance.width
    try:
        shape = jnp.broadcast_shapes(rows.shape, mean.shape, (*covariance.batch_shape, d))
    except ValueError:
        shape = (0,)
    if shape[-1] != d or (rows.shape[-1:] not in [(), (d,)] and mean.shape[-1] != d):
        raise ValueError(
            "the data, the mean and the matrix must have shapes (..., d), (..., d) and (..., d, d) "
            f"that broadcast; got {rows.shape}, {mean.shape} and {(*covariance.batch_shape, d, d)}"
        )
    if residuals.mask is None:
        return shape
    try:
        if residuals.mask.shape[-1] == d:
            return jnp.broadcast_shapes(shape, residuals.mask.shape)
    except ValueError:
        pass
    raise ValueError(f"mask has shape {residuals.mask.shape}, but the data {rows.shape}")


def _by_member(formula: Formula, residuals: Residuals, covariance: Structure) -> Array:
    """`vmap` over the first batch axis of the covariance."""
    size, depth = covariance.batch_shape[0], len(covariance.batch_shape)

    def member(index: Array) -> Array:
        def pick(array: Array, rank: int = 1) -> Array:
            if (axis := array.ndim - rank - depth) < 0:
                return array
            if array.shape[axis] == 1:
                return array.squeeze(axis)
            return lax.dynamic_index_in_dim(array, index, axis, keepdims=False)

        return each_row(formula, residuals.each_part(pick), covariance.map_batch(pick))

    values = jax.vmap(member, out_axes=-depth)(jnp.arange(size))
    if covariance.width > _SLIGHT_WIDTH:
        return values
    # Made flat, they are really transposed, which spares a sum over the members a slow stride.
    return lax.optimization_barrier(values.ravel()).reshape(values.shape)


def _too_few(shape: Shape) -> bool:
    """Whether there is at most one row, for which a pass would prepare more than it saves."""
    return all(size in (0, 1) for size in shape[:-1]) or 0 in shape


def _flat(residuals: Residuals, shape: Shape) -> Residuals:
    """With rows (n, d), and a mean of the same shape or of (d,)."""
    xp, d = namespace(residuals), shape[-1]

    def table(array: Array) -> Array:
        return xp.broadcast_to(array, shape).reshape(math.prod(shape[:-1]), d)

    def vector_or_table(array: Array) -> Array:
        is_shared = all(size == 1 for size in array.shape[:-1])
        return xp.broadcast_to(array.reshape(-1), (d,)) if is_shared else table(array)

    rows, mask = jax.tree.map(table, (residuals.rows, residuals.mask))
    mean, fine = jax.tree.map(vector_or_table, (residuals.mean, residuals.fine))
    weights = None if residuals.weights is None else residuals.weights.reshape(-1)
    return Residuals(rows, mean, fine, weights, mask)
