"""The fixed coordinates that people write by hand: the mean, and a free matrix for the factor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mvn_jax._kernels import linalg
from mvn_jax._kernels.cholesky import from_scale_tril, to_scale_tril, with_diagonal
from mvn_jax._runtime.types import Array, Matrix
from mvn_jax._solve.local import Local
from mvn_jax.models._built_in import Step

Pair = tuple[Array, Matrix]  # the mean, and the free matrix


class FixedCoordinates(NamedTuple):
    """How the free matrix stands for the Cholesky factor L."""

    to_free: Callable[[Matrix], Matrix]
    to_factor: Callable[[Matrix], Matrix]

    def pair(self, params: Step, anchor: Array) -> Pair:
        """The solver measures the mean from `anchor`, where a plain loop has the mean itself."""
        return anchor + params.mean, self.to_free(params.covariance)

    def steps_from(self, local: Local, anchor: Array) -> Callable[[Pair], Step]:
        """The function from a pair to the step in local coordinates that leads there."""
        here, to_mean_step = local.params, jnp.linalg.inv(_mean_basis(local))

        def step_to(pair: Pair) -> Step:
            mean, free = pair
            shift = to_mean_step @ (mean - anchor - here.mean).reshape(-1)
            stretch = linalg.solve_lower(here.covariance, self.to_factor(free))
            return Step(shift.reshape(mean.shape), from_scale_tril(stretch))

        return step_to


def _inverse_softplus(value: Array) -> Array:
    return value + jnp.log(-jnp.expm1(-value))


FIXED = {
    "log-cholesky": FixedCoordinates(from_scale_tril, to_scale_tril),
    "softplus-cholesky": FixedCoordinates(
        lambda factor: with_diagonal(factor, _inverse_softplus),
        lambda free: with_diagonal(free, jax.nn.softplus),
    ),
    # The precision is W^T W, for W = L^-1.
    "precision-cholesky": FixedCoordinates(
        lambda factor: from_scale_tril(linalg.invert_lower(factor)),
        lambda free: linalg.invert_lower(to_scale_tril(free)),
    ),
}
COORDINATES = ("local", *FIXED)


def _mean_basis(local: Local) -> Array:
    """The matrix from a local step to the change in the coefficients of the mean."""
    zeros = local.unflatten(local.origin())

    def coefficients_after(step: Array) -> Array:
        return local.move(local.params, zeros._replace(mean=step)).mean

    size = zeros.mean.size
    return jax.jacfwd(coefficients_after)(zeros.mean).reshape(size, size)
