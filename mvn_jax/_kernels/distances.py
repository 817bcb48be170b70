"""Squared Mahalanobis distances, with derivatives that need no second pass over the rows.

With z = L^-1 (x - m), u = L^-1 dm and E = L^-1 dL,

    d|z|^2 = 2 z . L^-1 dx - 2 z . u - 2 z^T E z,

so a sum over rows depends on them only through sum z and sum z z^T.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from mvn_jax._kernels import passes, rounding
from mvn_jax._kernels.blocks import exceeds, over_shards
from mvn_jax._kernels.gradients import joined, nonzero
from mvn_jax._kernels.layouts import Layout, Moments
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, plain_rules
from mvn_jax._runtime.types import Array, PyTree

Arguments = tuple[Residuals, Array]  # and L
Result = TypeVar("Result")

# A gradient in each row is quicker if z is stored, which is done for up to so many values.
_STORED_VALUES = 2**23


@jax.custom_jvp
@plain_rules
def distances(residuals: Residuals, scale_tril: Array) -> Array:
    """|z|^2 for each of the rows (n, d)."""
    return passes.squared_norms(residuals, scale_tril, summed=False)


@functools.partial(distances.defjvp, symbolic_zeros=True)
@plain_rules
def _distances_jvp(primals: Arguments, tangents: Arguments) -> tuple[Array, Array]:
    (residuals, scale_tril), (moved, scale_dot) = primals, nonzero(tangents)
    rows_dot, mean_dot = _own_and_shared(moved)

    whitener = passes.whitener_for(residuals.rows, scale_tril)
    shift = jnp.zeros_like(whitener[0]) if mean_dot is None else mean_dot @ whitener
    stretch = jnp.zeros_like(whitener) if scale_dot is None else whitener.T @ scale_dot
    if rows_dot is None:
        raw = whitener @ stretch @ whitener.T, whitener @ shift
        half = _raw_if_safe(
            lambda: passes.quadratic(residuals, None, *raw),
            lambda: passes.quadratic(residuals, whitener, stretch, shift),
            residuals,
            scale_tril,
            whitener,
        )
        return distances(residuals, scale_tril), -2 * half

    def on_shard(per_row: PyTree, shared: PyTree) -> PyTree:
        (rows, rows_dot), (common, whitener, shift, stretch) = per_row, shared
        layout = Layout(rows)  # only for its tiles
        z = jnp.concatenate(layout.whiten(joined(rows, common), whitener), axis=1)
        half = (layout.unwhiten(z, whitener) * rows_dot).sum(axis=1)
        if mean_dot is not None:
            half -= z @ shift
        if scale_dot is not None:
            half -= ((z @ stretch) * z).sum(axis=1)
        return None, ((z * z).sum(axis=1), 2 * half)

    per_row, common = residuals.split()
    return over_shards(on_shard, (per_row, rows_dot), (common, whitener, shift, stretch))[1]


@jax.custom_jvp
@plain_rules
def total_distance(residuals: Residuals, scale_tril: Array) -> Array:
    """sum w |z|^2."""
    return passes.squared_norms(residuals, scale_tril, summed=True)


@functools.partial(total_distance.defjvp, symbolic_zeros=True)
@plain_rules
def _total_distance_jvp(primals: Arguments, tangents: Arguments) -> tuple[Array, Array]:
    (residuals, scale_tril), (moved, scale_dot) = primals, nonzero(tangents)
    (rows_dot, mean_dot), weights = _own_and_shared(moved), residuals.weights
    norms = None
    change: Array = jnp.zeros((), scale_tril.dtype)
    if rows_dot is not None and not exceeds(residuals.rows.size, _STORED_VALUES):
        norms, norms_dot = _distances_jvp(primals, tangents)
        change, mean_dot, scale_dot = _weighted_sum(norms_dot, weights), None, None
    elif rows_dot is not None:
        norms, pulls = passes.pulls(residuals, passes.whitener_for(residuals.rows, scale_tril))
        change = 2 * (pulls * rows_dot).sum()
    if moved.weights is not None:
        norms = distances(residuals, scale_tril) if norms is None else norms
        change += _weighted_sum(norms, moved.weights)
    if norms is not None and mean_dot is None and scale_dot is None:
        return _weighted_sum(norms, weights), change
    whitener = passes.whitener_for(residuals.rows, scale_tril)

    def whitened_afterwards() -> Moments:
        total, scatter = passes.moments(residuals, None)
        return total @ whitener, whitener.T @ scatter @ whitener

    total, scatter = _raw_if_safe(
        whitened_afterwards,
        lambda: passes.moments(residuals, whitener),
        residuals,
        scale_tril,
        whitener,
    )
    change -= 2 * whitened_change(total, scatter, whitener, mean_dot, scale_dot)
    return jnp.trace(scatter), change


def _weighted_sum(values: Array, weights: Array | None) -> Array:
    return (values if weights is None else weights * values).sum()


def _own_and_shared(moved: Residuals) -> tuple[Array | None, Array | None]:
    """The change in the residuals that is each row's own, and that in a mean which they share."""
    if moved.mean is None or moved.mean.ndim == 1:
        return moved.rows, moved.mean
    return -moved.mean if moved.rows is None else moved.rows - moved.mean, None


def _raw_if_safe(
    raw: Callable[[], Result],
    whitened: Callable[[], Result],
    residuals: Residuals,
    scale_tril: Array,
    whitener: Array,
) -> Result:
    """Not to whiten the rows halves the work of a pass, but squares the condition number."""
    if not passes.is_long(residuals.rows):
        return whitened()
    spread, inverse = row_norms(constant(scale_tril)), constant(whitener)
    growth = row_norms(inverse.T * spread).max()
    in_range = (abs(jnp.log(spread)) < jnp.log(jnp.finfo(spread.dtype).max) / 4).all()
    is_safe = (growth < rounding.one_pass_limit(spread.dtype)) & in_range
    return control.either(is_safe, raw, whitened)


def whitened_change(
    total: Array, scatter: Array, whitener: Array, mean_dot: Array | None, scale_dot: Array | None
) -> Array:
    """total . u + <scatter, E>."""
    change = jnp.zeros((), whitener.dtype)
    if mean_dot is not None:
        change += (total @ whitener.T * mean_dot).sum()
    if scale_dot is not None:
        change += (whitener @ scatter * scale_dot).sum()
    return change
