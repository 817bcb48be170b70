"""A built-in model is a mean and a family of covariances."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays import labels
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals, column_moments, correlate
from mvn_jax._data.needs import MOST_DENSE_COLUMNS, Needs
from mvn_jax._kernels import rounding
from mvn_jax._kernels.cholesky import separation
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, Names, PyTree, Scalar, Vector, pytree, static
from mvn_jax._solve import optimizers
from mvn_jax._solve.local import Local, Rounding, fixed, scoring_step
from mvn_jax._solve.search import Solution
from mvn_jax._status import Status
from mvn_jax.covariance import Structure
from mvn_jax.models._base import (
    Bound,
    Estimates,
    Init,
    Saturated,
    rounding_at,
    saturated,
)
from mvn_jax.models._means import Mean

_FEW_ROWS = 6  # of complete information, in the least informed direction
_STARTS, _CHEAP_VALUES = 8, 2**12


class Step(NamedTuple):
    """The parameters of a built-in model, or a step in them."""

    mean: Array
    covariance: PyTree


class Pilot(NamedTuple):
    """Rough second moments of the residuals, to start from."""

    spread: Vector
    correlate: Callable[[Float[Array, "d k"]], Array]  # multiplies by their correlation matrix


class Frame(NamedTuple):
    """A family's part of `Local`."""

    move: Callable[[PyTree, PyTree], PyTree]
    information: PyTree
    radius: float = np.inf  # infinite if `move` re-centres itself on the parameters
    boundary: Array = np.zeros(0, bool)
    stretch: Scalar = 0.0  # by how much it magnifies rounding errors, beyond what whitening does


@dataclasses.dataclass(frozen=True)
class Family:
    """Covariances of one structure. It holds no arrays, so that it can be compared and hashed."""

    wide: ClassVar[int | None] = MOST_DENSE_COLUMNS  # see `Needs`
    is_dense: ClassVar[bool] = True
    is_exact: ClassVar[bool] = False  # its frame has the very information that it states
    is_saturated: ClassVar[bool] = False  # it holds every covariance, as a Cholesky factor

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def has_free_variances(self) -> bool:
        """If so, one constant column means that there is no maximum."""
        return True

    def matched(self, d: int, columns: Names) -> "Family":
        """Checked against the columns of the data, and in their order."""
        return self

    def start(self, pilot: Pilot) -> PyTree:
        raise NotImplementedError

    def start_at(self, covariance: Structure) -> PyTree:
        """Near a covariance of any structure."""
        spread = covariance.diagonal() ** 0.5

        def times_correlations(vectors: Array) -> Array:
            return (covariance.times(vectors.T / spread) / spread).T

        return self.start(Pilot(spread, times_correlations))

    def covariance(self, d: int) -> Callable[[PyTree], Structure]:
        """From parameters to their covariance; a pytree."""
        raise NotImplementedError

    def frame(self, params: PyTree, marginals: Marginals) -> Frame:
        raise NotImplementedError

    def estimates(self, params: PyTree, d: int) -> tuple[dict[str, Array], Structure]:
        """The named parameters, and the covariance as users get it."""
        raise NotImplementedError

    @staticmethod
    def root(covariance: Structure, share: Vector) -> Callable[[Array], Array]:
        """The map by which the mean moves, where each column is observed in this share of rows."""
        return covariance.root()

    def natural_step(self, mean: Mean) -> Callable[[PyTree, Scalar], PyTree]:
        return Partial(scoring_step)

    def optimizer(self, model: "BuiltIn", data: Data) -> Any:
        return optimizers.quasi_newton

    def obstacle(self, model: "BuiltIn", data: Data) -> Scalar:
        return Status.CONVERGED.value

    def is_concave(self, data: Data) -> bool:
        """Whether, about a least-squares mean, its likelihood has just one stationary point."""
        return False

    def is_degenerate(self, params: PyTree) -> Scalar:
        return False

    def doubtful_curvature(self, model: "BuiltIn", data: Data) -> Scalar:
        """With the information of only a few rows, the likelihood is far from quadratic."""
        return _FEW_ROWS / model.marginals.rows if model.most_starts(data) == _STARTS else 0.0

    def other_start(self, pilot: Callable[[], Pilot], noise: Any) -> PyTree | None:
        """None for a random step away from the first start."""
        return None

    def most_starts(self, data: Data) -> int:
        return _STARTS if data.values.size <= _CHEAP_VALUES else 1

    def may_have_better_maxima(self, model: "BuiltIn", data: Data, first: Solution) -> Scalar:
        return first.converged & (first.curvature > -0.999 * self.doubtful_curvature(model, data))

    def boundary_names(self, columns: list[str]) -> list[str]:
        return []


@pytree
class BuiltIn(Bound):
    mean: Mean
    family: Family = static()
    marginals: Any = None  # until it is `adapted`

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def width(self) -> int:
        return self.marginals.anchor.shape[-1]

    @property
    def gaussian(self) -> Callable[[PyTree, Data], tuple[Array, Structure]]:
        return Partial(_gaussian, Partial(self.mean.of), self.family.covariance(self.width))

    def needs(self) -> Needs:
        return self.mean.needs()._replace(wide=self.family.wide, is_dense=self.family.is_dense)

    def adapted(self, dataset: Any) -> Self:
        family = self.family.matched(dataset.shape[1], dataset.columns)
        return type(self)(self.mean.adapted(dataset), family, dataset.marginals)

    def prepared(self, data: Data) -> Data:
        return self.mean.prepared(data, self.marginals.anchor)

    def obstacle(self, data: Data) -> Scalar:
        xp, flat = namespace(data.n, self.marginals), self.constant_columns(data)
        none = flat.any() if self.family.has_free_variances else flat.all()
        if self.family.has_free_variances or self.mean.size(2) > self.mean.size(1):
            none |= (self.marginals.share <= 0).any()  # it has parameters that nothing informs
        none |= self.mean.is_collinear()
        own = self.family.obstacle(self, data)
        return xp.where(none & (own != Status.NON_FINITE.value), Status.NO_MAXIMUM.value, own)

    def constant_columns(self, data: Data) -> Array:
        return self.pilot(data).spread <= self.marginals.finest

    def pilot(self, data: Data) -> Pilot:
        """The correlations take gaps as zeros, which makes them too weak, but a valid start."""
        spread, share = self.marginals.spread, self.marginals.share
        if not self.mean.has_closed_form:
            data = _residuals(Partial(self.mean.of), self.mean.start(data, self.marginals), data)
            offset, spread, _ = column_moments(data)
            spread = namespace(spread).hypot(spread, offset)
        return Pilot(spread, functools.partial(correlate, data, spread * share**0.5))

    def initial(self, init: Any, columns: Names) -> Init | None:
        if init is None:
            return None
        gaussian = getattr(init, "gaussian", init)
        if not hasattr(gaussian, "covariance"):
            raise TypeError(f"init must be a Gaussian or a Fit, not {type(init).__name__}")
        try:
            order = labels.column_order(gaussian.columns, gaussian.width, columns, self.width)
        except ValueError as error:
            raise ValueError(
                f"init does not match the {self.width} columns of the data: {error}"
            ) from None
        if order is not None:
            gaussian = gaussian.marginal(columns)
        start = Init(gaussian.mean - self.marginals.anchor, gaussian.structure)
        earlier = getattr(init, "_model", None)
        if not isinstance(earlier, BuiltIn):
            return start
        if order is None and earlier.family == self.family:
            start = start._replace(own=init._point.covariance)
        if "coefficients" in init.params and self.mean.has_covariates_of(earlier.mean):
            coefficients = init.params["coefficients"]
            is_by_column = order is not None and coefficients.ndim == 2
            start = start._replace(
                coefficients=coefficients[:, np.array(order)] if is_by_column else coefficients
            )
        return start

    def start(self, data: Data, init: Init | None, may_climb: Scalar) -> Step:
        if init is None:
            return Step(self.mean.start(data, self.marginals), self.family.start(self.pilot(data)))
        own = self.family.start_at(init.covariance) if init.own is None else init.own
        return Step(self.mean.start_at(init, data, self.marginals), own)

    def other_start(self, first: Step, data: Data, noise: Any) -> Step:
        own = self.family.other_start(lambda: self.pilot(data), noise)
        return super().other_start(first, data, noise) if own is None else Step(first.mean, own)

    def most_starts(self, data: Data) -> int:
        return 1 if self.has_one_stationary_point(data) else self.family.most_starts(data)

    def may_have_better_maxima(self, data: Data, first: Solution) -> Scalar:
        return self.family.may_have_better_maxima(self, data, first)

    def local(self, params: Step, data: Data) -> Local:
        xp, family, marginals = namespace(params), self.family, self.marginals
        covariance_of, frame = (
            family.covariance(self.width),
            family.frame(params.covariance, marginals),
        )
        covariance = covariance_of(params.covariance)
        root: Any = Partial(_root, covariance_of, Partial(family.root), marginals.share)
        squared = (data.mask is not None and family.is_dense) or covariance.rounding_power == 2
        in_matrix: Any = Partial(
            _ROUNDING[squared], covariance_of, self.mean.magnitude(), marginals.finest
        )
        if frame.radius < np.inf:  # the frame is fixed, and so is what goes with it
            noise, singularity = in_matrix(params)
            stretched = noise + rounding.epsilon(noise.dtype) * frame.stretch
            root, in_matrix = (
                fixed(root(params.covariance)),
                fixed(Rounding(stretched, singularity)),
            )
        return Local(
            params,
            Partial(_move, self.mean.move(covariance, data), frame.move, root),
            self.gaussian,
            in_matrix,
            Step(self.mean.information(params.mean), frame.information),
            xp.asarray(frame.boundary),
            family.natural_step(self.mean),
            params.mean.dtype.type(min(frame.radius, self.mean.radius)),
            exact=family.is_exact,
        )

    def optimizer(self, data: Data) -> Any:
        return self.family.optimizer(self, data)

    def has_one_stationary_point(self, data: Data) -> bool:
        least_squares = self.mean.is_same_for_all_columns and (
            data.mask is None or data.design is None
        )
        return least_squares and self.family.is_concave(data)

    def doubtful_curvature(self, data: Data) -> Scalar:
        return self.family.doubtful_curvature(self, data)

    def saturated(self, data: Data) -> Saturated | None:
        if not data.is_reduced or self.family.is_saturated:
            return None
        found = saturated(data, self.marginals, *self.mean.residual_root(data))
        return found._replace(n_parameters=self.most_identified())

    def most_identified(self) -> Scalar:
        every = self.mean.size(self.width) + self.width * (self.width + 1) // 2
        return min(every, super().most_identified())

    def separation(self, params: Step, data: Data) -> tuple[Scalar, Scalar] | None:
        if not (self.family.is_saturated and data.is_reduced and self.mean.has_closed_form):
            return None
        root = self.closed_root(data.values[1:].T, data.n)
        return separation(params.mean, params.covariance, data.values[0], root)

    def axis_labels(self, columns: Names) -> Callable[[str, int, int], Any]:
        pattern = getattr(self.family, "pattern", None)
        factors = pattern and pattern.columns
        own = {
            "coefficients": (self.mean.labels(), columns),
            "loadings": (columns, factors),
            "factor_cov": (factors, factors),
        }
        own |= dict.fromkeys(("rho", "left", "right"), (None, None))

        def label(name: str, axis: int, size: int) -> Any:
            return own.get(name, (columns, columns))[axis]

        return label

    def follows_dtype(self) -> bool:
        return self.family.is_saturated and self.mean.follows_dtype

    def is_degenerate(self, params: Step) -> Scalar:
        return self.family.is_degenerate(params.covariance)

    def estimates(self, params: Step) -> Estimates:
        of_mean, mean, slopes = self.mean.estimates(params.mean, constant(self.marginals.anchor))
        of_covariance, covariance = self.family.estimates(params.covariance, self.width)
        return Estimates(of_mean | of_covariance, mean, covariance, slopes)

    def at_boundary(self, named: PyTree, boundary: Array) -> PyTree:
        flags = {"unique_variances": boundary[: self.width], "factor_cov": boundary[-1:]}
        return {key: flags.get(key, False) for key in named}

    def boundary_names(self, named: PyTree, columns: Names) -> list[str]:
        return self.family.boundary_names([str(name) for name in columns or range(self.width)])


def grow(step: Array) -> Array:
    """A factor of about 1 + step. Unlike exp(step), it cannot overshoot far, nor overflow."""
    xp = namespace(step)
    size = xp.sqrt(1 + step * step)
    return xp.where(step < 0, 1 / (size - xp.minimum(step, 0)), size + step)


def _gaussian(
    mean_of: Any, covariance_of: Any, params: Step, data: Data
) -> tuple[Array, Structure]:
    return mean_of(params.mean, data), covariance_of(params.covariance)


def _move(of_mean: Any, of_covariance: Any, root: Any, params: Step, step: Step) -> Step:
    mean = of_mean(params.mean, step.mean, root(params.covariance))
    return Step(mean, of_covariance(params.covariance, step.covariance))


def _root(covariance_of: Any, root_of: Any, share: Vector, params: PyTree) -> Any:
    return root_of(covariance_of(params), share)


def _rounding(
    squared: bool, covariance_of: Any, magnitude: Any, finest: Vector, params: Step
) -> Rounding:
    covariance, eps = covariance_of(params.covariance), rounding.epsilon(params.mean.dtype)
    return rounding_at(covariance, magnitude(params.mean), finest, squared, eps)


# Made once, as a compiled program knows a function by its identity.
_ROUNDING = {squared: functools.partial(_rounding, squared) for squared in (False, True)}


@in_place
def _residuals(mean_of: Any, coefficients: Array, data: Data) -> Data:
    values = data.values - mean_of(coefficients, data)
    return dataclasses.replace(data, values=values if data.mask is None else values * data.mask)
