"""The local coordinates in which the solver works.

A gradient has units, so "small" means nothing until it has none. A model therefore describes the
neighbours of its parameters by a step in which the Fisher information of one row is about the
identity: a step of 0.1 moves the distribution by about a tenth of its own width.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, PyTree, Scalar, pytree, static
from mvn_jax.covariance import Structure

Flat = Float[Array, " size"]  # a step, or a gradient, as one vector
# From parameters to the mean and the covariance of the rows of some data. It is a pytree.
GaussianOf = Callable[[PyTree, Data], tuple[Float[Array, "#m d"], Structure]]


class Rounding(NamedTuple):
    noise: Scalar  # about the rounding error of the gradient
    singularity: Scalar  # above 1, rounding cannot tell the covariance from a singular one


def scoring_step(gradient: PyTree, rate: Scalar) -> PyTree:
    """Where the information is the identity, Fisher scoring is the plain gradient step."""
    return jax.tree.map(lambda entry: -rate * entry, gradient)


@pytree
class Local:
    """Parameters, with the coordinates around them. Its functions are pytrees too."""

    params: PyTree
    move: Callable[[PyTree, PyTree], PyTree]  # (params, step) to the params that it leads to
    gaussian: GaussianOf
    rounding: Callable[[PyTree], Rounding]
    # The diagonal of the information, shaped like a step. Zero marks what is no parameter.
    information: PyTree
    # Which of the model's variances have run to zero.
    boundary: Bool[Array, " variances"]
    natural_step: Callable[[PyTree, Scalar], PyTree] = Partial(scoring_step)
    radius: Scalar = math.inf  # how far `move` may lead before it has to be made afresh
    exact: bool = static(default=True)  # False if the information is only roughly as stated

    def moved(self, step: Flat) -> "Local":
        return dataclasses.replace(self, params=self.move(self.params, self.unflatten(step)))

    def loss(self, step: Flat, data: Data) -> Array:
        """Minus the objective per row, which is the log-likelihood unless there is a term."""
        mean, covariance = self.gaussian(self.moved(step).params, data)
        return -data.objective(mean, covariance) / data.n

    @property
    def free(self) -> Bool[Array, " size"]:
        return flatten(self.information) > 0

    def origin(self) -> Flat:
        leaves = jax.tree.leaves(self.information)
        return np.zeros(sum(leaf.size for leaf in leaves), jax.tree.leaves(self.params)[0].dtype)

    def here(self, *others: PyTree) -> Flat:
        """The origin, to differentiate at. `shard_map` would sum the gradients in a constant."""
        return control.varying_like(jax.numpy.asarray(self.origin()), (self, others))

    def unflatten(self, step: Flat) -> PyTree:
        of_parameters = namespace(step, self.information).where(self.free, step, 0)
        return unflatten(of_parameters, self.information)


@dataclasses.dataclass(frozen=True, eq=False)
class LocalLoss:
    """What optax calls `value_fn`: the loss as a function of the sum of all steps.

    Line searches refuse other extra arguments, so this also carries what our own optimizers use.
    """

    local: Local
    data: Data
    travelled: Flat
    last_step: Flat  # as the loop took it, perhaps halved
    value: Scalar
    noise: Scalar

    def __call__(self, params: PyTree) -> Array:
        value = self.local.loss(flatten(params) - self.travelled, self.data)
        # A change within rounding counts as none, which leaves a line search to its slopes.
        change = jax.lax.stop_gradient(value) - self.value
        return value - jax.numpy.where(abs(change) < self.noise, change, 0)


def flatten(tree: PyTree) -> Array:
    """Unlike `ravel_pytree`, these two leave NumPy arrays as they are, and so compile nothing."""
    return namespace(tree).concatenate([leaf.reshape(-1) for leaf in jax.tree.leaves(tree)])


def unflatten(vector: Array, like: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(like)
    parts, start = [], 0
    for leaf in leaves:
        parts.append(vector[start : start + leaf.size].reshape(leaf.shape))
        start += leaf.size
    return jax.tree.unflatten(structure, parts)


def fixed(value: PyTree) -> Callable[..., PyTree]:
    """A function, and a pytree, that gives `value` wherever the parameters are."""
    return Partial(_first, value)


def _first(value: PyTree, *_: PyTree) -> PyTree:
    return value
