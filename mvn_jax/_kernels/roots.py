"""Roots L of covariances S, which may be singular: their derivative, and their pooling.

No change of a singular L makes L L^T grow, to first order, in a direction in which it is zero. But
S does so when a row comes in from the weight zero. So S is held as L L^T + E. The remainder E is
always zero, and is there for its derivative alone.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from mvn_jax._kernels import rounding, triangular
from mvn_jax._kernels.blocks import matrices_in_turn
from mvn_jax._kernels.linalg import row_norms, times_transpose
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, Matrix, PyTree, Scalar, Vector

Root = Float[Array, "d k"]

_SINGULAR = 32  # a pivot of fewer roundings than this counts as zero


def change(root: Root, cov_change: Matrix) -> tuple[Root, Matrix]:
    """dL and dE with dL L^T + L dL^T + dE = dS. Unless L is singular, dL is triangular and dE zero.

    A singular L has no second derivative that would give that of S, so it gets NaN.
    """
    d, k = root.shape
    if k < d:
        return _singular_change(root, cov_change, jnp.array(True))
    fixed = lax.stop_gradient(root)
    growth = rounding.amplification(fixed, row_norms(fixed))
    is_regular = growth * rounding.epsilon(root.dtype) < 1 / _SINGULAR
    invertible = jnp.where(is_regular, root, jnp.eye(d, dtype=root.dtype))
    singular = control.either(
        is_regular,
        lambda: (jnp.zeros_like(root), jnp.zeros_like(root)),
        lambda: _singular_change(root, cov_change, ~is_regular),
    )
    regular = triangular.cholesky_change(invertible, cov_change), jnp.zeros_like(root)
    return control.choose(is_regular, regular, singular)


def _singular_change(root: Root, cov_change: Matrix, is_singular: Array) -> tuple[Root, Matrix]:
    """The smallest dL in standard units, from the singular values of L = U diag(s) V^T."""
    fixed = lax.stop_gradient(root)
    spread = row_norms(fixed)
    spread = jnp.where(spread > 0, spread, 1)[:, None]
    left, values, right = _svd(fixed / spread)
    is_spanned = values > _SINGULAR * rounding.epsilon(root.dtype) * values[0]
    left, values = left * is_spanned, jnp.where(is_spanned, values, 1)

    standard = cov_change / spread / spread.T
    along = standard @ left
    within = left.T @ along
    across = along - left @ within
    moved = left @ (within * (values / (values[:, None] ** 2 + values**2))) + across / values
    outside = standard - left @ along.T - across @ left.T
    one = _one_without_derivative(root, is_singular)
    return spread * (moved @ right) * one, spread * outside * spread.T * one


def faint_columns(root: Matrix, remainder: Matrix) -> Matrix:
    """Columns F that are too small to change L L^T, but whose F F^T has the derivative of E."""
    precision = jnp.finfo(root.dtype)
    spread = row_norms(lax.stop_gradient(root))
    size = jnp.maximum(precision.eps**2 * spread, 2 * precision.tiny**0.5)
    return jnp.diag(size) + remainder / (2 * size)


_svd = matrices_in_turn(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))


@jax.custom_jvp
def _one_without_derivative(root: Root, is_singular: Array) -> Array:
    """One. Its derivative is NaN if `is_singular`, and else zero."""
    return jnp.ones((), root.dtype)


@_one_without_derivative.defjvp
@plain_rules
def _one_jvp(primals: tuple[Root, Array], tangents: PyTree) -> tuple[Array, Array]:
    root, is_singular = primals
    slope = jnp.where(is_singular, jnp.nan, 0).astype(root.dtype)
    return _one_without_derivative(root, is_singular), slope * tangents[0].sum()


@jax.custom_jvp
def triangulated(root: Root, remainder: Matrix) -> tuple[Matrix, Matrix]:
    """The lower-triangular root of the same covariance, for k >= d, and its remainder."""
    return triangular.root_of_rows(root.T), remainder


@triangulated.defjvp
@plain_rules
def _triangulated_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    (root, _), (root_dot, remainder_dot) = primals, tangents
    (lower, remainder), half = triangulated(*primals), root @ root_dot.T
    return (lower, remainder), change(lower, half + half.T + remainder_dot)


@jax.custom_jvp
@plain_rules
def pooling_step(
    root: Matrix, other: Matrix, gap: Vector, share: Scalar, remainder: Matrix
) -> tuple[Matrix, Matrix]:
    """What to add to `root` for the root of `_pooled_cov`, and the remainder of that.

    The difference of the two roots would lose the step when `share` is near the rounding error.
    Householder's reflections [I; U] turn [R; B] into [-R'; 0]. With K = U^T U, cut down to its
    diagonal and twice its upper triangle, R' - R = K (R + R'), in which nothing cancels.
    """
    d, kept = len(root), jnp.sqrt(1 - share)
    on_diagonal = jnp.eye(d, dtype=bool)
    # A pivot of -0 would turn its reflection round.
    before = kept * jnp.where(on_diagonal, jnp.abs(root), root).T
    added = jnp.sqrt(share) * jnp.concatenate([other.T, kept * gap[None]])
    packed = triangular.householder(jnp.concatenate([before, added]))
    after, reflections = triangular.upper_factor(packed), packed[d:]
    overlaps = reflections.T @ reflections
    step = (jnp.triu(overlaps) + jnp.triu(overlaps, 1)) @ (before + after)
    return step.T - share / (1 + kept) * root, remainder


@pooling_step.defjvp
@plain_rules
def _pooling_step_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    step, remainder = pooling_step(*primals)
    _, cov_change = jax.jvp(_pooled_cov, primals, tangents)
    root_dot, remainder_dot = change(primals[0] + step, cov_change)
    return (step, remainder), (root_dot - tangents[0], remainder_dot)


def _pooled_cov(
    root: Matrix, other: Matrix, gap: Vector, share: Scalar, remainder: Matrix
) -> Matrix:
    """Of two sets of rows whose means are `gap` apart. The other has this share of the weight."""
    within = (1 - share) * times_transpose(root) + share * times_transpose(other)
    return within + share * (1 - share) * gap[:, None] * gap + remainder
