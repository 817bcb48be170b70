"""A built-in model is a mean and a family of covariances."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jax.tree_util import Partial

from mvn_jax._arrays import labels
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals, column_moments, correlate, seen_together
from mvn_jax._data.needs import Needs
from mvn_jax._kernels import rounding
from mvn_jax._kernels.cholesky import separation
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, Matrix, Names, PyTree, Scalar, Vector, pytree, static
from mvn_jax._solve import optimizers
from mvn_jax._solve.landscape import Landscape, Noise
from mvn_jax._solve.local import GaussianOf, Local, Rounding, fixed, scoring_step
from mvn_jax._status import Status
from mvn_jax.covariance import Structure
from mvn_jax.models._base import (
    Bound,
    Estimates,
    Init,
    Saturated,
    rank_obstacle,
    rounding_at,
    saturated,
)
from mvn_jax.models._family import CovarianceOf, Family, Pilot, RowMap
from mvn_jax.models._means import Mean, MeanMove, MeanOf
from mvn_jax.models._naming import NamingByColumn

# With the information of only a few complete rows in some direction, the likelihood is far from
# quadratic, and may have several maxima. Small data then get more starts.
_FEW_ROWS, _STARTS, _CHEAP_VALUES = 6, 8, 2**12


class Step(NamedTuple):
    """The parameters of a built-in model, or a step in them."""

    mean: Array
    covariance: PyTree


@pytree
class BuiltIn(Bound):
    mean: Mean
    family: Family = static()
    marginals: Marginals = None  # type: ignore[assignment]

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def width(self) -> int:
        return self.marginals.anchor.shape[-1]

    # Meeting the data.

    def needs(self) -> Needs:
        return self.mean.needs()._replace(wide=self.family.wide, is_dense=self.family.is_dense)

    def follows_dtype(self) -> bool:
        return self.family.is_saturated and self.mean.follows_dtype

    def adapted(self, dataset: Dataset) -> Self:
        family = self.family.matched(dataset.shape[1], dataset.columns)
        return type(self)(self.mean.adapted(dataset), family, dataset.marginals)

    def initial(self, init: PyTree, columns: Names) -> Init | None:
        if init is None:
            return None
        gaussian: PyTree = getattr(init, "gaussian", init)  # a Fit will do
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

        # The fit of a built-in model may have the very parameters to start from.
        earlier = getattr(init, "_model", None)
        if not isinstance(earlier, BuiltIn):
            return start
        if order is None and earlier.family == self.family:
            start = start._replace(own=init._point.covariance)
        if self.mean.has_covariates_of(earlier.mean):
            coefficients = init.params["coefficients"]
            if order is not None and self.mean.is_same_for_all_columns:
                coefficients = coefficients[:, np.array(order)]
            start = start._replace(coefficients=coefficients)
        return start

    def prepared(self, data: Data) -> Data:
        return self.mean.prepared(data, self.marginals.anchor)

    def obstacle(self, data: Data) -> Scalar:
        is_constant, is_unseen = self.constant_columns(data), self.marginals.share <= 0
        has_none = is_constant.any() if self.family.has_free_variances else is_constant.all()
        if self.family.has_free_variances or self.mean.rows_spent():
            has_none |= is_unseen.any()  # such a column has parameters that nothing informs
        has_none |= self.mean.is_collinear()

        status = self._too_little_for_any_covariance(data) if self.family.is_saturated else 0
        has_none &= status != Status.NON_FINITE.value
        return namespace(data.n, self.marginals).where(has_none, Status.NO_MAXIMUM.value, status)

    def _too_little_for_any_covariance(self, data: Data) -> Scalar:
        spent = self.mean.rows_spent()
        if data.is_reduced:
            return rank_obstacle(self.marginals, self.mean.residual_root(data), spent)
        # With so few rows, some pattern of gaps has fewer than its columns need.
        has_none = self.marginals.rows - spent < self.width
        if data.mask is not None:
            has_none |= ~seen_together(data).all()
        return has_none * Status.NO_MAXIMUM.value

    def constant_columns(self, data: Data) -> Array:
        return self.pilot(data).spread <= self.marginals.finest

    # The climb.

    def pilot(self, data: Data) -> Pilot:
        """The correlations take gaps as zeros, which makes them too weak, but a valid start."""
        spread, share = self.marginals.spread, self.marginals.share
        if not self.mean.has_closed_form:
            data = _residuals(Partial(self.mean.of), self.mean.start(data, self.marginals), data)
            offset, spread, _ = column_moments(data)
            spread = namespace(spread).hypot(spread, offset)
        return Pilot(spread, functools.partial(correlate, data, spread * share**0.5))

    def start(self, data: Data, init: Init | None, may_climb: Scalar) -> Step:
        if init is None:
            return Step(self.mean.start(data, self.marginals), self.family.start(self.pilot(data)))
        own = self.family.start_at(init.covariance) if init.own is None else init.own
        return Step(self.mean.start_at(init, data, self.marginals), own)

    @property
    def gaussian(self) -> GaussianOf:
        return Partial(_gaussian, Partial(self.mean.of), self.family.covariance(self.width))

    def local(self, params: Step, data: Data) -> Local:
        frame = self.family.frame(params.covariance, self.marginals)
        covariance_of = self.family.covariance(self.width)
        covariance = covariance_of(params.covariance)

        root: Callable[[PyTree], RowMap] = Partial(_root, frame.mean_root, covariance_of)
        has_dense_gaps = data.mask is not None and self.family.is_dense
        is_formed = has_dense_gaps or covariance.rounding_power == 2
        rounding_of: Callable[[Step], Rounding] = Partial(
            _ROUNDING[is_formed], covariance_of, self.mean.magnitude(), self.marginals.finest
        )
        if frame.radius < np.inf:  # the frame is fixed, and so is what goes with it
            noise, singularity = rounding_of(params)
            noise = noise + rounding.epsilon(noise.dtype) * frame.stretch
            root, rounding_of = fixed(root(params.covariance)), fixed(Rounding(noise, singularity))

        natural_step = Partial(scoring_step)
        if frame.natural_step is not None:
            natural_step = Partial(frame.natural_step, Partial(self.mean.explained))
        return Local(
            params,
            move=Partial(_move, self.mean.move(covariance, data), frame.move, root),
            gaussian=self.gaussian,
            rounding=rounding_of,
            information=Step(self.mean.information(params.mean), frame.information),
            boundary=namespace(params).asarray(frame.boundary),
            natural_step=natural_step,
            radius=params.mean.dtype.type(min(frame.radius, self.mean.radius)),
            exact=frame.is_exact,
        )

    def landscape(self, data: Data) -> Landscape:
        """That of the family, with what the mean takes away from it."""
        own = self.family.landscape(data, lambda: self.pilot(data))
        is_least_squares = self.mean.is_same_for_all_columns and (
            data.mask is None or data.design is None
        )

        def other_start(first: Step, noise: Noise) -> Step:
            assert own.other_start is not None
            return Step(first.mean, own.other_start(first.covariance, noise))

        d = self.width
        whole = own._replace(
            has_one_peak=own.has_one_peak and is_least_squares,
            is_bounded=own.is_bounded and is_least_squares,
            is_degenerate=lambda params: own.is_degenerate(params.covariance),
            most_identified=min(self.mean.size(d) + d * (d + 1) // 2, own.most_identified),
            other_start=other_start if own.other_start else None,
        )
        if whole.has_one_peak:
            return whole
        if whole.optimizer is optimizers.scoring:  # its steps are then no longer exact
            whole = whole._replace(optimizer=optimizers.accelerated_scoring)
        if whole.most_starts > 1 or data.values.size > _CHEAP_VALUES:
            return whole
        return whole._replace(most_starts=_STARTS, weak_curvature=_FEW_ROWS / self.marginals.rows)

    # The result.

    def estimates(self, params: Step) -> Estimates:
        of_mean = self.mean.estimates(params.mean, constant(self.marginals.anchor))
        named, covariance = self.family.estimates(params.covariance, self.width)
        return Estimates(of_mean.named | named, of_mean.mean, covariance, of_mean.slopes)

    def naming(self, named: PyTree, columns: Names) -> NamingByColumn:
        own = {"coefficients": (self.mean.labels(), columns)} | self.family.labels(columns)
        return NamingByColumn(named, columns, self.width, own, self.family.can_vanish)

    def saturated(self, data: Data) -> Saturated | None:
        if not data.is_reduced or self.family.is_saturated:
            return None
        root, spent = self.mean.residual_root(data), self.mean.rows_spent()
        found = saturated(data, self.marginals, root, spent)
        return found._replace(n_parameters=self.landscape(data).most_identified)

    def separation(self, params: Step, data: Data) -> tuple[Scalar, Scalar] | None:
        if not (self.family.is_saturated and data.is_reduced and self.mean.has_closed_form):
            return None
        root = self.closed_root(data.values[1:].T, data.n)
        return separation(params.mean, params.covariance, data.values[0], root)

    def closed_root(self, root: Matrix, n: Scalar) -> Matrix:
        """The Cholesky factor of the closed form, from that of the sample covariance."""
        return root


def _gaussian(
    mean_of: MeanOf, covariance_of: CovarianceOf, params: Step, data: Data
) -> tuple[Array, Structure]:
    return mean_of(params.mean, data), covariance_of(params.covariance)


def _move(
    move_mean: MeanMove,
    move_covariance: Callable[[PyTree, PyTree], PyTree],
    root: Callable[[PyTree], RowMap],
    params: Step,
    step: Step,
) -> Step:
    mean = move_mean(params.mean, step.mean, root(params.covariance))
    return Step(mean, move_covariance(params.covariance, step.covariance))


def _root(
    root_of: Callable[[Structure], RowMap], covariance_of: CovarianceOf, params: PyTree
) -> RowMap:
    return root_of(covariance_of(params))


def _rounding(
    is_formed: bool,
    covariance_of: CovarianceOf,
    magnitude: Callable[[Array], Vector],
    finest: Vector,
    params: Step,
) -> Rounding:
    covariance, eps = covariance_of(params.covariance), rounding.epsilon(params.mean.dtype)
    return rounding_at(covariance, magnitude(params.mean), finest, is_formed, eps)


# Made once, as a compiled program knows a function by its identity.
_ROUNDING = {is_formed: functools.partial(_rounding, is_formed) for is_formed in (False, True)}


@in_place
def _residuals(mean_of: MeanOf, coefficients: Array, data: Data) -> Data:
    values = data.values - mean_of(coefficients, data)
    return dataclasses.replace(data, values=values if data.mask is None else values * data.mask)
