"""Squared Mahalanobis distances, with derivatives that need no second pass over the rows.

With z = L^-1 (x - m), u = L^-1 dm and E = L^-1 dL,

    d|z|^2 = 2 z . L^-1 dx - 2 z . u - 2 z^T E z,

so a sum over rows depends on them only through sum z and sum z z^T.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from mvn_jax._kernels import passes
from mvn_jax._kernels.blocks import map_shards
from mvn_jax._kernels.layouts import Layout
from mvn_jax._kernels.linalg import NARROW, squared_norms, whiten
from mvn_jax._kernels.modes import namespace, plain_rules
from mvn_jax._kernels.sums import Residuals
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._types import PyTree


def suits(residuals: Residuals, scale_tril: Any) -> bool:
    """Whether these are complete rows with one mean, and enough of them to pay for an inverse."""
    rows, mean, fine, _, mask, used = residuals
    if namespace(residuals, scale_tril) is not jnp or scale_tril.ndim > 2 or mean.ndim > 1:
        return False
    return fine is None and mask is None and used is None and rows.dtype == scale_tril.dtype


def count(rows: Any, dtype: Any) -> Array:
    n = rows.shape[0]
    return jnp.asarray(n if jax.export.is_symbolic_dim(n) else float(n), dtype)


def any_distances(residuals: Any, scale_tril: Any) -> Any:
    """|z|^2 for each row, with any batch axes."""
    d = scale_tril.shape[-1]
    if namespace(residuals, scale_tril) is jnp and d <= NARROW and scale_tril.ndim > 2:
        return passes.unrolled_norms(residuals, jnp.zeros(d, scale_tril.dtype), scale_tril)
    return squared_norms(whiten(scale_tril, residuals))


@jax.custom_jvp
@plain_rules
def distances(rows: Array, mean: Array, scale_tril: Array) -> Array:
    """|z|^2 for each of the rows (n, d)."""
    if len(mean) <= NARROW:
        return passes.unrolled_norms(rows, mean, scale_tril)
    return passes.squared_norms(rows, mean, passes.whitener_for(rows, scale_tril))


@plain_rules
def _distances_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rows, mean, scale_tril = primals
    rows_dot, mean_dot, scale_dot = (None if is_zero(tangent) else tangent for tangent in tangents)

    def on_shard(per_row: PyTree, shared: PyTree) -> tuple[Array, Array]:
        (rows, rows_dot), (mean, whitener, shift, stretch) = per_row, shared
        layout = Layout(0, len(mean))  # only for its tiles
        z = jnp.concatenate(layout.whiten(lambda cut: rows[:, cut] - mean[cut], whitener), axis=1)
        half = jnp.zeros_like(z[:, 0])
        if rows_dot is not None:
            half += (layout.unwhiten(z, whitener) * rows_dot).sum(axis=1)
        if shift is not None:
            half -= z @ shift
        if stretch is not None:
            half -= ((z @ stretch) * z).sum(axis=1)
        return (z * z).sum(axis=1), 2 * half

    whitener = passes.whitener_for(rows, scale_tril)
    shift = None if mean_dot is None else mean_dot @ whitener
    stretch = None if scale_dot is None else whitener.T @ scale_dot
    return map_shards(on_shard, (rows, rows_dot), (mean, whitener, shift, stretch))


distances.defjvp(_distances_jvp, symbolic_zeros=True)


@jax.custom_jvp
@plain_rules
def total_distance(rows: Array, weights: Array | None, mean: Array, scale_tril: Array) -> Array:
    """sum w |z|^2."""
    return passes.sum_of_squares(rows, weights, mean, passes.whitener_for(rows, scale_tril))


@plain_rules
def _total_distance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    rows, weights, mean, scale_tril = primals
    rows_dot, weights_dot, mean_dot, scale_dot = tangents
    if is_zero(rows_dot) and is_zero(weights_dot):
        whitener = passes.whitener_for(rows, scale_tril)
        total, scatter = passes.moments(rows, weights, mean, whitener)
        change = whitened_change(total, scatter, whitener, mean_dot, scale_dot)
        return jnp.trace(scatter), -2 * change

    moving = [index for index, tangent in enumerate(tangents) if not is_zero(tangent)]

    def row_by_row(*moved: Array) -> Array:
        rows, weights, *gaussian = (
            dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        ).values()
        if weights is None:
            return distances(rows, *gaussian).sum()
        return (weights * distances(without_void_rows(rows, weights), *gaussian)).sum()

    return jax.jvp(row_by_row, [primals[i] for i in moving], [tangents[i] for i in moving])


total_distance.defjvp(_total_distance_jvp, symbolic_zeros=True)


def whitened_change(
    total: Array, scatter: Array, whitener: Array, mean_dot: Any, scale_dot: Any
) -> Array:
    """total . u + <scatter, E>. With a mean per row, `total` has one row for each."""
    change = jnp.zeros((), whitener.dtype)
    if not is_zero(mean_dot):
        change += (total @ whitener.T * mean_dot).sum()
    if not is_zero(scale_dot):
        change += (whitener @ scatter * scale_dot).sum()
    return change


def is_zero(tangent: Any) -> bool:
    return tangent is None or isinstance(tangent, SymbolicZero)
