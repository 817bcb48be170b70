"""The covariance of the estimates, from the observed, the expected or the sandwich information.

It is held as steps in local coordinates, whose outer products add up to it. Each matrix here is
per row, and known by its products with a direction.
"""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Float

from mvn_jax._data.likelihood import Data, log_density
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.sums import Residuals
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.types import Array, Scalar
from mvn_jax._solve.curvature import dense_matrix, derivatives
from mvn_jax._solve.local import Flat, Local
from mvn_jax.covariance import Dense, _passes
from mvn_jax.covariance._base import check_dense_size

Information = Literal["observed", "expected", "sandwich"]
Steps = Float[Array, "k size"]
Square = Float[Array, "k k"]


def observed_steps(local: Local, data: Data) -> Steps:
    hessian, places = dense_matrix(lambda step: derivatives(local, data, step)[2], local)
    return _inverse_root(-hessian, places, local) * data.n**-0.5


def expected_steps(local: Local, data: Data) -> Steps:
    check_dense_size(data.values.shape[1], "the expected information")
    hessian, places = dense_matrix(functools.partial(_expected_product, local, data), local)
    information = -hessian
    if local.boundary.size:
        information = information + _held(constant(information), local.boundary.any())
    return _inverse_root(information, places, local) * data.n**-0.5


def sandwich_steps(local: Local, data: Data, observed: Steps) -> Steps:
    """The `observed` steps are the bread, and the scatter of the rows' scores is the meat."""
    meat, places = dense_matrix(functools.partial(_score_product, local, data), local)
    bread = observed[:, places] * data.n**0.5
    return _semidefinite_root(bread @ meat @ bread.T).T @ observed


def _inverse_root(information: Square, places: Array, local: Local) -> Steps:
    root = linalg.invert_lower(linalg.cholesky(information))
    steps = namespace(root).zeros((len(places), len(local.origin())), root.dtype)
    return linalg.put(steps, (slice(None), places), root)


def _held(information: Square, at_boundary: Scalar) -> Square:
    """The projection on the directions that leave a boundary.

    A variance there is a square at zero, so they move nothing to first order, and have no expected
    information. Giving them some changes no other error, and leaves a matrix that has an inverse.
    """

    def projection(_: Square) -> Square:
        values, axes = linalg.eigh(information)
        is_null = values < rounding.epsilon(values.dtype) ** (1 / 3)
        return (axes * is_null) @ axes.T

    return control.when(at_boundary, projection, 0 * information)


def _semidefinite_root(matrix: Array) -> Array:
    """Through eigenvectors that are held constant, as those of a repeated value have no slope."""
    xp, (values, axes) = namespace(matrix), linalg.eigh(constant(matrix))
    kept = values > len(values) * rounding.epsilon(values.dtype) * values[-1]
    whitener = kept * axes / xp.sqrt(xp.where(kept, values, 1))
    near_identity = whitener.T @ matrix @ whitener + xp.diag(~kept)
    return matrix @ whitener @ linalg.invert_lower(linalg.cholesky(near_identity)).T


@program
def _expected_product(local: Local, data: Data, direction: Flat) -> Flat:
    """E[H] times `direction`, for rows with the same gaps as the data.

    Take rows that equal their mean, and make the mean and the covariance linear in the step. The
    Hessian is then minus the information in the mean, and plus the information in the covariance.
    The Hessian of REML's term is just what the restricted likelihood has less of the latter.
    """
    at_zero = dataclasses.replace(data, values=jnp.zeros_like(data.values), sums=None)
    origin, direction = control.varying_like((local.here(data), direction), ())

    def moments(step: Flat) -> tuple[Array, Array]:
        mean, covariance = local.gaussian(local.moved(step).params, data)
        return mean, covariance.dense()

    (mean, cov), change = jax.linearize(moments, origin)

    def surrogate(step: Flat) -> Array:
        mean_change, cov_change = change(step)
        in_cov = at_zero.objective(jnp.zeros_like(mean), Dense(cov + cov_change))
        return (at_zero.log_likelihood(mean_change, Dense(cov)) - in_cov) / data.n

    return jax.jvp(jax.grad(surrogate), (origin,), (direction,))[1]


@program
def _score_product(local: Local, data: Data, direction: Flat) -> Flat:
    """The average of s s^T over the rows' scores s, times `direction`."""

    def densities(step: Flat) -> Array:
        mean, covariance = local.gaussian(local.moved(step).params, data)
        residuals = Residuals(data.values, mean[0] if len(mean) == 1 else mean, mask=data.mask)
        return _passes.each_row(log_density, covariance, residuals)

    origin, direction = control.varying_like((local.here(data), direction), ())
    _, scores = jax.linearize(densities, origin)
    along = jnp.where(data.weights > 0, data.weights * scores(direction), 0)
    return jax.linear_transpose(scores, origin)(along / data.n)[0]
