"""What is minimized: the negative log-likelihood per row of some evidence, seen through a chart."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from mvn_jax._core.charts import ModelChart
from mvn_jax._core.gaussian import Point
from mvn_jax._core.incomplete import Rows
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._types import Array, PyTree


class Evidence(Protocol):
    """Data in a form that has a likelihood: a `Summary`, prepared `Rows`, or literal rows."""

    @property
    def n(self) -> Array: ...

    def log_likelihood(self, mean: Array, scale_tril: Array) -> Array: ...


class Position(NamedTuple):
    """A point, with everything that the optimizer and the stopping rule need to know there."""

    point: PyTree
    basis: PyTree
    value: Array
    gradient: PyTree
    gradient_norm: Array  # its largest absolute entry
    noise: Array  # about the rounding error of that norm
    singular: Array  # too near a singular covariance to go on
    at_boundary: Array | None


class Guide(NamedTuple):
    """An easier problem on the way to the real one: part of the Gaussian is held or rescaled."""

    held: Point
    holds_mean: Array
    holds_cov: Array
    units: Array  # of the model's columns, in those of the data

    def apply(self, gaussian: Point) -> Point:
        return Point(
            jnp.where(self.holds_mean, self.held.mean, gaussian.mean),
            jnp.where(
                self.holds_cov, self.held.scale_tril, gaussian.scale_tril / self.units[:, None]
            ),
        )


class Objective(NamedTuple):
    evidence: Evidence
    chart: Any  # a CholeskyChart or a ModelChart
    guide: Guide | None = None

    def loss(self, gaussian: Point) -> Array:
        gaussian = gaussian if self.guide is None else self.guide.apply(gaussian)
        return -self.evidence.log_likelihood(*gaussian) / self.evidence.n

    def local_loss(self, position: Position, step: PyTree) -> Array:
        return self.loss(self.chart.gaussian(self.chart.move(position.point, position.basis, step)))

    def locate(self, point: PyTree) -> Position:
        basis, value, gradient, noise, at_boundary = self.chart.survey(point, self.loss)
        norm = jnp.stack([jnp.abs(leaf).max() for leaf in jax.tree.leaves(gradient)]).max()

        mean, scale_tril = self.chart.gaussian(point)
        spread, roundoff = row_norms(scale_tril), rounding.epsilon(value.dtype) / 2
        growth = rounding.amplification(scale_tril, spread)
        singular = jnp.asarray(False)
        if isinstance(self.chart, ModelChart) or isinstance(self.evidence, Rows):
            growth = growth**2  # these form the covariance or its inverse, not just a root
            singular = roundoff * growth > rounding.WORST_TOLERANCE
        if isinstance(self.chart, ModelChart):  # only the Cholesky chart works on centred data
            growth += rounding.amplification(scale_tril, rounding.magnitudes(mean, spread))
        return Position(
            point, basis, value, gradient, norm, noise + roundoff * growth, singular, at_boundary
        )

    def step_from(self, point: PyTree, vector: Array) -> PyTree:
        """The step whose free entries are `vector`."""
        zeros, unflatten = ravel_pytree(self.chart.origin(point))
        return unflatten(zeros.at[np.flatnonzero(self.chart.free(point))].set(vector))


@jax.jit
@plain_rules
def move(objective: Objective, position: Position, vector: Array) -> tuple[PyTree, Array]:
    """The point that a flat step leads to, and the loss there."""
    step = objective.step_from(position.point, vector)
    point = objective.chart.move(position.point, position.basis, step)
    return point, objective.local_loss(position, step)
