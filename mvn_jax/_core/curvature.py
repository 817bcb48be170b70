"""Second derivatives of the log-likelihood per row, in local coordinates, by autodiff."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._core.gaussian import Point
from mvn_jax._core.incomplete import Rows
from mvn_jax._core.objective import Objective, Position
from mvn_jax._core.summary import Summary
from mvn_jax._kernels.linalg import cholesky, times_transpose
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import Array, PyTree


@jax.jit
@plain_rules
def hessian_product(objective: Objective, position: Position, vector: Array) -> Array:
    """H v, by forward over reverse mode."""

    def log_likelihood(vector: Array) -> Array:
        return -objective.local_loss(position, objective.step_from(position.point, vector))

    return _times_hessian(log_likelihood, vector)


@jax.jit
@plain_rules
def expected_hessian_product(objective: Objective, position: Position, vector: Array) -> Array:
    """E[H] v = -(Fisher information) v, for rows with the same gaps as the data.

    Take rows that equal the mean, and make mean and covariance linear in the step. The Hessian
    is then minus the information in the mean, and plus the information in the covariance.
    """
    at_zero = Objective(_zeroed(objective.evidence), objective.chart)

    def moments(vector: Array) -> tuple[Array, Array]:
        return _outputs(objective, position, vector)[:2]

    (mean, cov), change = jax.linearize(moments, jnp.zeros_like(vector))

    def surrogate(vector: Array) -> Array:
        mean_change, cov_change = change(vector)
        in_cov = at_zero.loss(Point(jnp.zeros_like(mean), cholesky(cov + cov_change)))
        return in_cov - at_zero.loss(Point(mean_change, cholesky(cov)))

    return _times_hessian(surrogate, vector)


@jax.jit
@plain_rules
def spread_along(objective: Objective, position: Position, directions: Array) -> PyTree:
    """The root sum of squares of the change in (mean, cov, params) along each direction."""
    outputs, change = jax.linearize(
        lambda v: _outputs(objective, position, v), jnp.zeros_like(directions[0])
    )

    def add(total: PyTree, direction: Array) -> tuple[PyTree, None]:
        return jax.tree.map(lambda sum_, term: sum_ + term**2, total, change(direction)), None

    total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, outputs), directions)
    return jax.tree.map(jnp.sqrt, total)


def parameter_count(objective: Objective, position: Position) -> int:
    return int(np.count_nonzero(objective.chart.free(position.point)))


def _times_hessian(function: Any, vector: Array) -> Array:
    return jax.jvp(jax.grad(function), (jnp.zeros_like(vector),), (vector,))[1]


def _outputs(
    objective: Objective, position: Position, vector: Array
) -> tuple[Array, Array, PyTree]:
    chart, step = objective.chart, objective.step_from(position.point, vector)
    point = chart.move(position.point, position.basis, step)
    mean, scale_tril = chart.gaussian(point)
    return mean, times_transpose(scale_tril), chart.params(point)


def _zeroed(evidence: Any) -> Rows | Summary:
    if isinstance(evidence, Summary):
        return dataclasses.replace(evidence, mean=0 * evidence.mean, root=0 * evidence.root)
    groups = (dataclasses.replace(group, values=0 * group.values) for group in evidence.groups)
    return evidence._replace(groups=tuple(groups))
