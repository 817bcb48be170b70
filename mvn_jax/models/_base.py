"""What `fit` asks of a model, beyond what the solver does."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from mvn_jax._data.likelihood import Data, log_density
from mvn_jax._data.marginals import Marginals
from mvn_jax._data.needs import Needs
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar, Vector
from mvn_jax._solve.local import Local, Rounding
from mvn_jax._solve.search import Solution, step_while
from mvn_jax.covariance import Structure

_ANY_NUMBER = 2**31 - 1


class Estimates(NamedTuple):
    """Parameters in the user's terms."""

    named: PyTree
    mean: Callable[[], Array]  # a pytree, as a mean for each row is formed only on demand
    covariance: Structure
    slopes: Float[Array, "p d"] | None = None  # on named covariates, about their averages


class Saturated(NamedTuple):
    log_likelihood: Scalar  # NaN if it has no maximum
    n_parameters: Scalar


class Init(NamedTuple):
    """Where the caller wants a built-in model to start."""

    mean: Array
    covariance: Structure
    own: PyTree = None  # the covariance's parameters, if they are those of the same family
    coefficients: Array | None = None  # as users see them, if they are for the same covariates


class Bound:
    """A model as a pytree of arrays. It has what `_solve.local.Model` lists, and more."""

    marginals: Marginals
    # What is maximized, if not the plain likelihood; see `_objectives.py`.
    shrinkage: Scalar | None = None
    reml = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def gaussian(self) -> Callable[[PyTree, Data], tuple[Array, Structure]]:
        raise NotImplementedError

    def optimizer(self, data: Data) -> Any:
        raise NotImplementedError

    def needs(self) -> Needs:
        raise NotImplementedError

    def adapted(self, dataset: Any) -> Self:
        """Checked against these data, and with what it takes from them."""
        raise NotImplementedError

    def prepared(self, data: Data) -> Data:
        """The data as `gaussian` expects them."""
        return data

    def obstacle(self, data: Data) -> Scalar:
        """The status that no fit can get past, where that is plain at once; else CONVERGED."""
        raise NotImplementedError

    def initial(self, init: Any, columns: Names) -> PyTree:
        """The caller's `init`, as `start` takes it."""
        raise NotImplementedError

    def start(self, data: Data, init: PyTree, may_climb: Scalar) -> PyTree:
        raise NotImplementedError

    def other_start(self, first: PyTree, data: Data, noise: Callable[[int], Array]) -> PyTree:
        """A seeded point about a standard deviation from the first. `noise(size)` is normal."""
        local = self.local(first, data)
        origin = local.origin()
        direction = (noise(len(origin)) * local.free.sum() ** -0.25).astype(origin.dtype)
        return step_while(local, data, direction, np.inf)[0]

    def most_starts(self, data: Data) -> int:
        """How many starts are cheap enough to try by default."""
        return 1

    def may_have_better_maxima(self, data: Data, first: Solution) -> Scalar:
        return False

    def local(self, params: PyTree, data: Data) -> Local:
        raise NotImplementedError

    def estimates(self, params: PyTree) -> Estimates:
        raise NotImplementedError

    def at_boundary(self, named: PyTree, boundary: Array) -> PyTree:
        """Which entries of the named parameters those of `Local.boundary` stand for."""
        raise NotImplementedError

    def boundary_names(self, named: PyTree, columns: Names) -> list[str]:
        """One for each entry of `Local.boundary`."""
        raise NotImplementedError

    def has_one_stationary_point(self, data: Data) -> bool:
        return False

    def is_rough(self, data: Data) -> bool:
        return False

    def doubtful_curvature(self, data: Data) -> Scalar:
        return 0.0

    def is_degenerate(self, params: PyTree) -> Scalar:
        return False

    def saturated(self, data: Data) -> Saturated | None:
        """Where the rows are complete and share a mean, the fit without any structure."""
        return saturated(data, self.marginals, data.values[1:].T, 1) if data.is_reduced else None

    def most_identified(self) -> Scalar:
        """A bound on the number of parameters that any data identify."""
        return _ANY_NUMBER

    def log_likelihood(self, params: PyTree, data: Data, objective: Scalar) -> Scalar:
        """What a fit reports, given the value that it has maximized."""
        return objective

    def closed_root(self, root: Array, n: Scalar) -> Array:
        """The Cholesky factor of the closed form, from that of the sample covariance."""
        return root

    def separation(self, params: PyTree, data: Data) -> tuple[Scalar, Scalar] | None:
        """From the closed form, if there is one: its largest local coordinate, and its KL."""
        return None

    def undefined(self, free: Array) -> PyTree:
        """Which entries of the named parameters move no cell; None if that cannot be."""
        return None

    def axis_labels(self, columns: Names) -> Callable[[str, int, int], Any]:
        """From a named parameter, one of its axes and that one's size to its labels, or None."""
        return lambda name, axis, size: None

    def has_own_rows(self) -> bool:
        """Whether its estimates belong to the rows of the data, in their order."""
        needs = self.needs()
        return needs.design is not None or needs.own_rows(self.marginals.anchor.shape[-1])

    def follows_dtype(self) -> bool:
        """Whether the summary of a JAX array is fitted in the array's own precision."""
        return False

    def constant_columns(self, data: Data) -> Array:
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def saturated(data: Data, marginals: Marginals, root: Array, spent: int) -> Saturated:
    """From the root of the least-squares residuals, and the rows that those cost."""
    d, (anchor, _, spread, _, epsilon, rows) = len(root), marginals
    exists = rounding.rank_obstacle(anchor, root, rows - spent, epsilon, spread) == 0
    value = data.n * log_density(d, linalg.log_det_of_root(root), d)
    return Saturated(namespace(value).where(exists, value, np.nan), spent * d + d * (d + 1) // 2)


def rounding_at(
    covariance: Structure, magnitude: Vector, finest: Vector, squared: bool, eps: Scalar
) -> Rounding:
    """What rounding does to the gradient, where the mean is made of numbers of this `magnitude`.

    Whitening magnifies an error in a column by its `sensitivity`. Relative to the column's spread
    that is 1 / sqrt(1 - R^2), and where the covariance is formed it counts `squared`.
    """
    xp = namespace(covariance, magnitude)
    sensitivity = xp.sqrt(covariance.inverse_diagonal())
    growth = (sensitivity * xp.sqrt(covariance.diagonal())).max()
    singularity = (sensitivity * rounding.above_zero(finest)).max()
    if squared:
        singularity = xp.maximum(singularity, growth * (eps / 2 / rounding.WORST_TOLERANCE) ** 0.5)
    noise = eps / 2 * (growth ** (1 + squared) + (sensitivity * magnitude).max())
    return Rounding(noise, singularity)
