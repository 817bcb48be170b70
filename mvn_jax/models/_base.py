"""What `fit` asks of a model. A built-in one and a user's own answer in the same way."""

from collections.abc import Callable
from dataclasses import Field
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data, log_density
from mvn_jax._data.marginals import Marginals
from mvn_jax._data.needs import Needs
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, Names, PyTree, Scalar, Vector
from mvn_jax._solve.landscape import Landscape
from mvn_jax._solve.local import GaussianOf, Local, Rounding
from mvn_jax._status import Status
from mvn_jax.covariance import Structure
from mvn_jax.models._naming import Naming


class Estimates(NamedTuple):
    """Parameters in the user's terms."""

    named: PyTree
    mean: Callable[[], Array]  # a pytree, as a mean for each row is formed only on demand
    covariance: Structure
    slopes: Float[Array, "p d"] | None = None  # on named covariates, about their averages


class Saturated(NamedTuple):
    """The fit without any structure."""

    log_likelihood: Scalar  # NaN if it has no maximum
    n_parameters: Scalar


class Init(NamedTuple):
    """Where the caller wants a built-in model to start."""

    mean: Array
    covariance: Structure
    own: PyTree = None  # the covariance's parameters, if they are those of the same family
    coefficients: Array | None = None  # as users see them, if they are for the same covariates


class Bound:
    """A model as a pytree, whose leaves are the arrays that it depends on, such as covariates.

    Its methods stand in the order in which a fit calls them.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[PyTree]]]  # every subclass is a `pytree`
    marginals: Marginals  # of the data, once it is `adapted`
    # What is maximized, if not the plain likelihood; see `_objectives.py`.
    shrinkage: Scalar | None = None
    reml = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    # Meeting the data.

    def needs(self) -> Needs:
        raise NotImplementedError

    def follows_dtype(self) -> bool:
        """Whether the summary of a JAX array is fitted in the array's own precision."""
        return False

    def adapted(self, dataset: Dataset) -> Self:
        """Checked against these data, and with what it takes from them."""
        raise NotImplementedError

    def initial(self, init: PyTree, columns: Names) -> Init | None:
        """The caller's `init`, as `start` takes it."""
        return None

    def prepared(self, data: Data) -> Data:
        """The data as `gaussian` expects them."""
        return data

    def obstacle(self, data: Data) -> Scalar:
        """The status that no fit can get past, where that is plain at once; else CONVERGED."""
        raise NotImplementedError

    # The climb. The last three make it `Climbable`.

    def start(self, data: Data, init: Init | None, may_climb: Scalar) -> PyTree:
        raise NotImplementedError

    @property
    def gaussian(self) -> GaussianOf:
        raise NotImplementedError

    def local(self, params: PyTree, data: Data) -> Local:
        raise NotImplementedError

    def landscape(self, data: Data) -> Landscape:
        return Landscape()

    # The result.

    def estimates(self, params: PyTree) -> Estimates:
        raise NotImplementedError

    def naming(self, named: PyTree, columns: Names) -> Naming:
        return Naming(named)

    def log_likelihood(self, params: PyTree, data: Data, objective: Scalar) -> Scalar:
        """What a fit reports, given the value that it has maximized."""
        return objective

    def saturated(self, data: Data) -> Saturated | None:
        """None unless the rows are complete and share a design."""
        return saturated(data, self.marginals, data.values[1:].T, 1) if data.is_reduced else None

    def separation(self, params: PyTree, data: Data) -> tuple[Scalar, Scalar] | None:
        """From the closed form, if there is one: its largest local coordinate, and its KL."""
        return None


def saturated(data: Data, marginals: Marginals, root: Matrix, spent: int) -> Saturated:
    """From the root of the least-squares residuals, and the rows that those cost."""
    d, exists = len(root), rank_obstacle(marginals, root, spent) == Status.CONVERGED.value
    value = data.n * log_density(d, linalg.log_det_of_root(root), d)
    return Saturated(namespace(value).where(exists, value, np.nan), spent * d + d * (d + 1) // 2)


def rank_obstacle(marginals: Marginals, root: Matrix, spent: int) -> Scalar:
    """The status that no free covariance of those residuals can get past; else CONVERGED."""
    freedom = marginals.rows - spent
    return rounding.rank_obstacle(
        marginals.anchor, root, freedom, marginals.epsilon, marginals.spread
    )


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
    in_covariance, in_mean = growth**2 if squared else growth, (sensitivity * magnitude).max()
    return Rounding(eps / 2 * (in_covariance + in_mean), singularity)
