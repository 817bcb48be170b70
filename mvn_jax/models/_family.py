"""A family of covariances: all that a new built-in model has to supply."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._data.needs import MOST_DENSE_COLUMNS
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar, Vector
from mvn_jax._solve import metric
from mvn_jax._solve.landscape import Landscape
from mvn_jax._solve.local import Flat
from mvn_jax.covariance import Structure

# Every function that a family returns becomes part of a compiled program. So it is a `Partial` of a
# function at the top level of a module, with only arrays and other `Partial`s bound to it.
CovarianceOf = Callable[[PyTree], Structure]
RowMap = Callable[[Array], Array]


class Pilot(NamedTuple):
    """Rough second moments of the residuals, to start from."""

    spread: Vector
    correlate: Callable[[Float[Array, "d k"]], Array]  # multiplies by their correlation matrix


def _root(covariance: Structure) -> RowMap:
    return covariance.root()


class Frame(NamedTuple):
    """Local coordinates for the parameters of a covariance, which are its part of a `Local`."""

    move: Callable[[PyTree, PyTree], PyTree]  # (params, step) to the params that it leads to
    # The diagonal of one row's information, shaped like a step. Zero marks what is no parameter.
    information: PyTree
    radius: float = np.inf  # infinite if `move` re-centres itself on the parameters
    boundary: Bool[Array, " variances"] = np.zeros(0, bool)  # see `Family.can_vanish`
    stretch: Scalar = 0.0  # by how much it magnifies rounding errors, beyond what whitening does
    is_exact: bool = False  # it has the very information that it states
    # From the covariance to the map by which the mean steps.
    mean_root: Callable[[Structure], RowMap] = Partial(_root)
    # From (`Mean.explained`, gradient, rate) to a step that is better than that of Fisher scoring.
    natural_step: Callable[[RowMap, PyTree, Scalar], PyTree] | None = None


@dataclasses.dataclass(frozen=True)
class Family:
    """Covariances of one structure. It holds no arrays, so that it can be compared and hashed.

    A subclass gives `start`, `covariance`, `frame` and `estimates`. All else has a default.
    """

    def start(self, pilot: Pilot) -> PyTree:
        """Valid parameters of about the right size. They must not be the closed form."""
        raise NotImplementedError

    def covariance(self, d: int) -> CovarianceOf:
        """The function from parameters to their covariance."""
        raise NotImplementedError

    def frame(self, params: PyTree, marginals: Marginals) -> Frame:
        """Coordinates without units. `frame_by_autodiff` finds them for any vector."""
        raise NotImplementedError

    def estimates(self, params: PyTree, d: int) -> tuple[dict[str, Array], Structure]:
        """The named parameters, and the covariance as users get it."""
        raise NotImplementedError

    # What kind of family it is.

    wide: ClassVar[int | None] = MOST_DENSE_COLUMNS  # these two are as in `Needs`
    is_dense: ClassVar[bool] = True
    is_saturated: ClassVar[bool] = False  # it holds every covariance, as a Cholesky factor
    # The estimates that `Frame.boundary` tells of, in order. A vector has an entry there for each
    # column, and a matrix has one, for being singular.
    can_vanish: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def has_free_variances(self) -> bool:
        """If so, one constant column means that there is no maximum."""
        return True

    # What it may know better than the defaults do.

    def matched(self, d: int, columns: Names) -> "Family":
        """Checked against the columns of the data, and in their order."""
        return self

    def start_at(self, covariance: Structure) -> PyTree:
        """Parameters near a covariance of any structure."""
        spread = covariance.diagonal() ** 0.5

        def times_correlations(vectors: Array) -> Array:
            return (covariance.times(vectors.T / spread) / spread).T

        return self.start(Pilot(spread, times_correlations))

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        """Of its own parameters, about a mean that least squares can find."""
        return Landscape()

    def labels(self, columns: Names) -> dict[str, tuple[Names, ...]]:
        """For the axes of its estimates. By default an axis of length d runs along the columns."""
        return {}


def frame_by_autodiff(covariance_of: CovarianceOf, params: Flat, d: int) -> Frame:
    """For parameters that are one vector. A step that leaves the valid ones must give NaN."""
    exact = metric.is_cheap(len(params), 16 * d)
    found = metric.of_covariance(covariance_of, params, d, exact)
    move, information = Partial(metric.shift, found.basis), found.moves.astype(np.int8)
    return Frame(move, information, metric.RADIUS, stretch=found.stretch)


def grow(step: Array) -> Array:
    """A factor of about 1 + step. Unlike exp(step), it cannot overshoot far, nor overflow."""
    xp = namespace(step)
    size = xp.sqrt(1 + step * step)
    return xp.where(step < 0, 1 / (size - xp.minimum(step, 0)), size + step)
