"""Roots L of covariances S = L L^T, which may be singular: their derivative, and their pooling."""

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


def change(root: Root, cov_change: Matrix) -> Root:
    """A dL with dL L^T + L dL^T = dS. It is the triangular one, unless L is singular.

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
        lambda: jnp.zeros_like(root),
        lambda: _singular_change(root, cov_change, ~is_regular),
    )
    return jnp.where(is_regular, triangular.cholesky_change(invertible, cov_change), singular)


def _singular_change(root: Root, cov_change: Matrix, is_singular: Array) -> Root:
    """The smallest dL in standard units, from the singular values of L = U diag(s) V^T."""
    fixed = lax.stop_gradient(root)
    spread = row_norms(fixed)
    spread = jnp.where(spread > 0, spread, 1)
    left, values, right = _svd(fixed / spread[:, None])
    values = jnp.where(values > rounding.epsilon(root.dtype) * values[0], values, 0)

    along = (cov_change / spread[:, None] / spread) @ left
    within = left.T @ along
    squares = values[:, None] ** 2 + values**2
    moved = left @ (within * (values / jnp.where(squares > 0, squares, 1)))
    if len(values) < len(root):  # U does not span all directions
        reciprocals = (values > 0) / jnp.where(values > 0, values, 1)
        moved += (along - left @ within) * reciprocals
    return spread[:, None] * (moved @ right) * _one_without_derivative(root, is_singular)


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
def triangulated(root: Root) -> Matrix:
    """The lower-triangular root of the same covariance, for k >= d."""
    return triangular.root_of_rows(root.T)


@triangulated.defjvp
@plain_rules
def _triangulated_jvp(primals: tuple[Root], tangents: tuple[Root]) -> tuple[Matrix, Matrix]:
    lower, half = triangulated(*primals), primals[0] @ tangents[0].T
    return lower, change(lower, half + half.T)


@jax.custom_jvp
@plain_rules
def pooling_step(root: Matrix, other: Matrix, gap: Vector, share: Scalar) -> Matrix:
    """What to add to `root` for the root of `_pooled_cov`, right to its own last digits.

    The difference of the two roots would lose the step when `share` is near the rounding error.
    Householder's reflections [I; U] turn [R; B] into [-R'; 0]. With K = U^T U, cut down to its
    diagonal and twice its upper triangle, R' - R = K (R + R'), in which nothing cancels.
    """
    d, kept = len(root), jnp.sqrt(1 - share)
    on_diagonal = jnp.eye(d, dtype=bool)
    before = (
        kept * jnp.where(on_diagonal, jnp.abs(root), root).T
    )  # -0 would turn a reflection round
    added = jnp.sqrt(share) * jnp.concatenate([other.T, kept * gap[None]])
    packed = triangular.householder(jnp.concatenate([before, added]))
    after, reflections = triangular.upper_factor(packed), packed[d:]
    overlaps = reflections.T @ reflections
    step = (jnp.triu(overlaps) + jnp.triu(overlaps, 1)) @ (before + after)
    return step.T - share / (1 + kept) * root


@pooling_step.defjvp
@plain_rules
def _pooling_step_jvp(primals: PyTree, tangents: PyTree) -> tuple[Matrix, Matrix]:
    step = pooling_step(*primals)
    _, cov_change = jax.jvp(_pooled_cov, primals, tangents)
    return step, change(primals[0] + step, cov_change) - tangents[0]


def _pooled_cov(root: Matrix, other: Matrix, gap: Vector, share: Scalar) -> Matrix:
    """Of two sets of rows whose means are `gap` apart. The other has this share of the weight."""
    within = (1 - share) * times_transpose(root) + share * times_transpose(other)
    return within + share * (1 - share) * gap[:, None] * gap
