"""Independent columns, each with its own variance or all with the same."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._runtime.types import Array, Vector
from mvn_jax._solve.landscape import Landscape
from mvn_jax.covariance import Diagonal, Structure
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot, RowMap, grow


@dataclasses.dataclass(frozen=True)
class Independent(Family):
    name = "diagonal"
    wide = 400
    is_dense = False

    def start(self, pilot: Pilot) -> Array:
        return 2 * pilot.spread**2  # not the closed form

    def covariance(self, d: int) -> CovarianceOf:
        return Partial(_covariance, np.ones(d, np.int8))

    def frame(self, params: Array, marginals: Marginals) -> Frame:
        # The logarithm of a variance has the information 1/2 for each cell that shares it.
        cells = marginals.share if params.ndim else marginals.share.sum()
        move, information = Partial(_move, (2 / cells) ** 0.5), np.ones(params.shape, np.int8)
        return Frame(move, information, is_exact=True, mean_root=Partial(_root, marginals.share))

    def estimates(self, params: Array, d: int) -> tuple[dict[str, Array], Structure]:
        name = "variances" if params.ndim else "variance"
        return {name: params}, self.covariance(d)(params)

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        return Landscape(has_one_peak=True, is_bounded=True)


@dataclasses.dataclass(frozen=True)
class Isotropic(Independent):
    name = "isotropic"
    has_free_variances = False

    def start(self, pilot: Pilot) -> Array:
        return super().start(pilot).mean()


def _covariance(ones: Array, variances: Array) -> Structure:
    return Diagonal(ones * variances)


def _move(units: Array, variances: Array, step: Array) -> Array:
    return variances * grow(units * step)


def _root(share: Vector, covariance: Structure) -> RowMap:
    """The mean of a column has only the information of the share of the rows that observe it."""
    return Diagonal(covariance.diagonal() / share).root()
