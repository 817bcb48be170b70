"""A normal distribution, and the map between free matrices and Cholesky factors."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._kernels.linalg import (
    cholesky,
    diagonal,
    exp_on_diagonal,
    row_norms,
    solve_lower,
    times_transpose,
)
from mvn_jax._kernels.modes import is_traced, namespace
from mvn_jax._types import Array


def to_scale_tril(raw: Array) -> jax.Array:
    """A Cholesky factor from any (..., d, d) array: its lower triangle, diagonal exponentiated.

    >>> to_scale_tril(jnp.zeros((2, 2))).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    raw = _square(jnp.asarray(raw), "raw")
    return exp_on_diagonal(raw)


def from_scale_tril(scale_tril: Array) -> jax.Array:
    """The inverse of `to_scale_tril`: the lower triangle, with the logarithm of the diagonal."""
    scale_tril = _square(jnp.asarray(scale_tril), "scale_tril")
    return _with_diagonal(scale_tril, jnp.log(diagonal(scale_tril)))


def _with_diagonal(matrix: jax.Array, values: jax.Array) -> jax.Array:
    on_diagonal = jnp.eye(matrix.shape[-1], dtype=bool)
    return jnp.where(on_diagonal, values[..., None], jnp.tril(matrix, -1))


def _square(matrix: Array, name: str) -> Array:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must have shape (..., d, d), not {matrix.shape}")
    return matrix


def mean_and_matrix(mean: Any, matrix: Any, name: str) -> tuple[Array, Array]:
    """Checked arrays of shapes (d,) and (d, d): float64 NumPy, unless either one is JAX's."""
    xp = namespace(mean, matrix)
    mean, matrix = xp.atleast_1d(xp.asarray(mean)), xp.atleast_2d(xp.asarray(matrix))
    if xp.iscomplexobj(mean) or xp.iscomplexobj(matrix):
        raise ValueError(f"mean and {name} must be real, not complex")
    if mean.ndim != 1 or matrix.shape != 2 * mean.shape:
        raise ValueError(
            f"mean and {name} must have shapes (d,) and (d, d), not {mean.shape} and {matrix.shape}"
        )
    dtype = np.float64 if xp is np else jnp.result_type(mean, matrix, jnp.float32)
    mean, matrix = mean.astype(dtype), matrix.astype(dtype)
    if name == "scale_tril":
        matrix = xp.tril(matrix)
    if not is_traced((mean, matrix)):
        values = np.asarray(matrix)
        if not (np.isfinite(mean).all() and np.isfinite(values).all()):
            raise ValueError(f"mean and {name} must be finite")
        spread = np.sqrt(np.abs(diagonal(values)))
        slack = np.sqrt(np.finfo(dtype).eps) * np.outer(spread, spread)
        if name == "cov" and (np.abs(values - values.T) > slack).any():
            raise ValueError("cov is not symmetric")
    return mean, matrix


class Point(NamedTuple):
    """A Gaussian as the optimizer holds it: unchecked, and without the product L L^T."""

    mean: Array
    scale_tril: Array


@jax.tree_util.register_pytree_node_class
class Gaussian:
    """A mean of shape (d,) with a covariance, given as `cov` or as its Cholesky factor.

    >>> Gaussian([0.0], [[4.0]]).scale_tril.tolist()
    [[2.0]]
    """

    mean: Array
    cov: Array
    scale_tril: Array
    from_cov = False  # if so, it has the rounding of a covariance and not of a factor

    def __init__(self, mean: Any, cov: Any = None, *, scale_tril: Any = None) -> None:
        if (cov is None) == (scale_tril is None):
            raise ValueError("give exactly one of cov and scale_tril")
        if cov is None:
            self.mean, factor = mean_and_matrix(mean, scale_tril, "scale_tril")
            self.scale_tril = factor * namespace(factor).sign(diagonal(factor))
            self.cov = times_transpose(factor)
        else:
            self.mean, self.cov = mean_and_matrix(mean, cov, "cov")
            self.scale_tril, self.from_cov = cholesky(self.cov), True
        if not is_traced(self.scale_tril) and not (diagonal(self.scale_tril) > 0).all():
            raise ValueError("the covariance is not positive definite")

    def __repr__(self) -> str:
        return f"Gaussian(mean={self.mean!r}, cov={self.cov!r})"

    def tree_flatten(self) -> tuple[tuple[Array, Array, Array], None]:
        return (self.mean, self.cov, self.scale_tril), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Array, Array, Array]) -> Self:
        gaussian = object.__new__(cls)
        gaussian.mean, gaussian.cov, gaussian.scale_tril = leaves
        return gaussian


def correlation(scale_tril: Array) -> Array:
    return times_transpose(scale_tril / row_norms(scale_tril)[..., None])


def separation(near: Point, far: Point) -> tuple[float, float]:
    """The largest local coordinate of `far` around `near`, and KL(far || near). NumPy only."""
    shift = solve_lower(near.scale_tril, np.atleast_2d(far.mean - near.mean).T)
    stretch = solve_lower(near.scale_tril, far.scale_tril)
    with np.errstate(all="ignore"):
        logs, shear = np.log(diagonal(stretch)), np.tril(stretch, -1)
        distance = np.max([np.abs(part).max() for part in (shift, logs, shear)])
        # Every term is of second order, so nothing cancels near zero.
        divergence = (shift**2).sum() + (shear**2).sum() + (np.expm1(2 * logs) - 2 * logs).sum()
    return float(distance), float(divergence) / 2
