"""Built-in models that maximize the likelihood plus one term: shrinkage, or REML.

Each puts its term on the data, as `Data.term`, which is all that the solver sees of it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.dataset import Dataset
from mvn_jax._data.likelihood import Data
from mvn_jax._data.restriction import Restriction
from mvn_jax._data.shrinkage import (
    Shrinkage,
    average_variance,
    oas_strength,
    shrunk_root,
    shrunk_spread,
)
from mvn_jax._kernels import linalg
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.programs import in_place, numpy_or_program
from mvn_jax._runtime.types import Array, Matrix, Scalar, pytree
from mvn_jax._solve import optimizers
from mvn_jax._solve.landscape import Landscape
from mvn_jax._solve.local import GaussianOf, Local
from mvn_jax._status import Status
from mvn_jax.models._base import Bound
from mvn_jax.models._built_in import BuiltIn, Step
from mvn_jax.models._family import Pilot
from mvn_jax.models._linear import Regression
from mvn_jax.models._means import Known

# With gaps, REML factors a matrix for each pattern, and one for all the coefficients.
_MOST_COEFFICIENTS_WITH_GAPS, _MOST_COLUMNS_WITH_GAPS = 500, 2000


class Objective(NamedTuple):
    """What the caller wants maximized. By default, the plain likelihood."""

    shrinkage: Scalar | str | None = None
    reml: bool = False

    def check_serves(self, model: Bound) -> None:
        """Before the data are read."""
        if self.shrinkage is not None and not takes_shrinkage(model):
            raise ValueError(
                "shrinkage is for the built-in models with a free or a known mean, not for a "
                "Linear mean or a Model of your own"
            )
        if self.reml and (not isinstance(model, BuiltIn) or isinstance(model.mean, Known)):
            raise ValueError(
                "reml is for the built-in models with a free or a Linear mean. A known mean has no "
                "coefficients to allow for, and a Model of your own does not tell its design"
            )

    def applied(self, model: Bound, dataset: Dataset, dtype: np.dtype) -> Bound:
        """`model` is adapted to these data."""
        if not isinstance(model, BuiltIn):
            return model
        if self.reml:
            return Restricted.of(model, dataset)
        if self.shrinkage is not None:
            return Shrunk.of(model, dataset.fuller_data or dataset.data, self.shrinkage, dtype)
        return model


LIKELIHOOD = Objective()


def takes_shrinkage(model: Bound) -> bool:
    return isinstance(model, BuiltIn) and not isinstance(model.mean, Regression)


@pytree
class Shrunk(BuiltIn):
    shrinkage: Scalar = None

    @classmethod
    def of(cls, model: BuiltIn, data: Data, strength: Scalar | str, dtype: np.dtype) -> "Shrunk":
        if isinstance(strength, str):
            if data.mask is not None:
                raise ValueError(
                    "shrinkage='oas' is for complete rows. With gaps, give a number in [0, 1), "
                    "which the likelihood of held-out rows can choose"
                )
            strength = oas_strength(_centred(data), data.weights / data.n, data.n)
        xp = namespace(strength)
        # At a strength of one, which OAS may choose, nothing would be left to fix the mean.
        strength = xp.minimum(xp.asarray(strength, dtype), 1 - np.finfo(dtype).eps)
        return cls(model.mean, model.family, model.marginals, strength)

    def prepared(self, data: Data) -> Data:
        term = Shrinkage(self.shrinkage, average_variance(data), data.n)
        return dataclasses.replace(super().prepared(data), term=term)

    def obstacle(self, data: Data) -> Scalar:
        """Any strength makes up for too few rows, as long as some column varies."""
        xp = namespace(self, data.n)
        is_hopeless = self.constant_columns(data).any() | (self.marginals.share <= 0).any()
        own = is_hopeless * Status.NO_MAXIMUM.value
        return xp.where(self.shrinkage > 0, own, super().obstacle(data))

    def pilot(self, data: Data) -> Pilot:
        plain = super().pilot(data)
        assert isinstance(data.term, Shrinkage)
        spread = shrunk_spread(plain.spread, data.term)
        kept = ((1 - self.shrinkage) ** 0.5 * plain.spread / spread)[:, None]
        return Pilot(spread, lambda v: kept * plain.correlate(kept * v) + (1 - kept**2) * v)

    def local(self, params: Step, data: Data) -> Local:
        """The mean has only the share 1 - s of its information, so its steps are longer."""
        local, length = super().local(params, data), (1 - self.shrinkage) ** -0.5
        return dataclasses.replace(local, move=Partial(_move_mean_further, local.move, length))

    def landscape(self, data: Data) -> Landscape:
        return super().landscape(data)._replace(is_bounded=True)

    def closed_root(self, root: Matrix, n: Scalar) -> Matrix:
        return shrunk_root(root, self.shrinkage)

    def log_likelihood(self, params: Step, data: Data, objective: Scalar) -> Scalar:
        return _plain_log_likelihood(self.gaussian, params, data)

    def saturated(self, data: Data) -> None:
        return None


@pytree
class Restricted(BuiltIn):
    reml = True

    @classmethod
    def of(cls, model: BuiltIn, dataset: Dataset) -> "Restricted":
        if dataset.is_shared:
            raise ValueError("reml needs all the rows in one process, not spread over a cluster")
        restricted = cls(model.mean, model.family, model.marginals)
        p, d = restricted.coefficients, model.width
        is_large = p > _MOST_COEFFICIENTS_WITH_GAPS or d > _MOST_COLUMNS_WITH_GAPS
        if dataset.data.mask is not None and is_large:
            raise ValueError(
                f"with gaps, reml is limited to {_MOST_COEFFICIENTS_WITH_GAPS} coefficients of the "
                f"mean and {_MOST_COLUMNS_WITH_GAPS:,} columns, not {p:,} and {d:,}"
            )
        return restricted

    @property
    def coefficients(self) -> int:
        """Those of a matrix that came without means count too, as they were estimated once."""
        return dataclasses.replace(self.mean, has_level=True).size(self.width)  # type: ignore[type-var]

    def prepared(self, data: Data) -> Data:
        data = super().prepared(data)
        of_basis: Scalar = 0.0
        if isinstance(self.mean, Regression):
            copies = self.width if self.mean.is_same_for_all_columns else 1
            of_basis = copies * linalg.log_det_of_root(self.mean.root)
        return dataclasses.replace(data, term=Restriction.of(data, self.coefficients, of_basis))

    def has_no_freedom(self, data: Data) -> Scalar:
        """Whether the coefficients use up all the weight. The variance then grows without end."""
        cells = constant(data.n) * self.marginals.share
        is_each_alone = self.family.has_free_variances and self.mean.is_same_for_all_columns
        least = cells.min() * self.width if is_each_alone else cells.sum()
        return least <= self.coefficients * (1 + np.finfo(cells.dtype).eps ** 0.5)

    def obstacle(self, data: Data) -> Scalar:
        xp = namespace(self, data.n)
        return xp.where(self.has_no_freedom(data), Status.NO_MAXIMUM.value, super().obstacle(data))

    def landscape(self, data: Data) -> Landscape:
        """A step of scoring is no longer exact: it leaves the share p / n of the way."""
        plain = super().landscape(data)
        is_scoring = plain.optimizer is optimizers.scoring
        return plain._replace(optimizer=optimizers.accelerated_scoring) if is_scoring else plain

    def closed_root(self, root: Matrix, n: Scalar) -> Matrix:
        return root * (n / (n - 1)) ** 0.5

    def saturated(self, data: Data) -> None:
        return None


@in_place
def _centred(data: Data) -> Array:
    mean = (data.weights / data.n) @ (data.ones * data.values)
    return data.values - data.ones * mean


def _move_mean_further(
    move: Callable[[Step, Step], Step], length: Scalar, params: Step, step: Step
) -> Step:
    return move(params, Step(length * step.mean, step.covariance))


@numpy_or_program
def _plain_log_likelihood(gaussian: GaussianOf, params: Step, data: Data) -> Scalar:
    return data.log_likelihood(*gaussian(params, data))
