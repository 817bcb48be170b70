"""Cholesky factors: the map from free matrices, and how far one Gaussian is from another."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float

from mvn_jax._kernels.linalg import diagonal, exp_on_diagonal, solve_lower, whiten
from mvn_jax._runtime.modes import namespace, plain_rules
from mvn_jax._runtime.types import Array, Matrix, Scalar, Vector


@plain_rules
def to_scale_tril(raw: Float[Array, "... d d"]) -> Float[jax.Array, "... d d"]:
    """A Cholesky factor from any (..., d, d) array: its lower triangle, diagonal exponentiated.

    >>> to_scale_tril(jnp.zeros((2, 2))).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    return jnp.asarray(exp_on_diagonal(_square(raw, "raw")))


@plain_rules
def from_scale_tril(scale_tril: Float[Array, "... d d"]) -> Float[jax.Array, "... d d"]:
    """The inverse of `to_scale_tril`: the lower triangle, with the logarithm of the diagonal."""
    return jnp.asarray(with_diagonal(_square(scale_tril, "scale_tril"), jnp.log))


def with_diagonal(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """The lower triangle, with `function` applied to its diagonal."""
    xp, values = namespace(matrix), function(diagonal(matrix))
    return xp.where(xp.eye(matrix.shape[-1], dtype=bool), values[..., None], xp.tril(matrix, -1))


def separation(
    mean: Vector, scale_tril: Matrix, other_mean: Vector, other: Matrix
) -> tuple[Scalar, Scalar]:
    """The largest local coordinate of another Gaussian around this one, and KL(other || this)."""
    xp, shift = namespace(scale_tril, other), whiten(scale_tril, other_mean - mean)
    stretch = solve_lower(scale_tril, other)
    logs, shear = xp.log(diagonal(stretch)), xp.tril(stretch, -1)
    distance = xp.stack([xp.abs(part).max() for part in (shift, logs, shear)]).max()
    # Every term is of second order, so nothing cancels near zero.
    return distance, (
        (shift**2).sum() + (shear**2).sum() + (xp.expm1(2 * logs) - 2 * logs).sum()
    ) / 2


def _square(matrix: Array, name: str) -> jax.Array:
    matrix = jnp.asarray(matrix)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must have shape (..., d, d), not {matrix.shape}")
    return matrix
