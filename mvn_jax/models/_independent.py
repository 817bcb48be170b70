"""Independent columns, each with its own variance or all with the same."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._runtime.types import Array, Vector
from mvn_jax.covariance import Diagonal, Structure
from mvn_jax.models._built_in import Family, Frame, Pilot, grow


@dataclasses.dataclass(frozen=True)
class Independent(Family):
    name = "diagonal"
    wide = 400
    is_dense = False
    is_exact = True

    def start(self, pilot: Pilot) -> Array:
        return 2 * pilot.spread**2  # not the closed form

    def covariance(self, d: int) -> Callable[[Array], Structure]:
        return Partial(_covariance, np.ones(d, np.int8))

    def frame(self, params: Array, marginals: Marginals) -> Frame:
        # The logarithm of a variance has the information 1/2 for each cell that shares it.
        cells = marginals.share if params.ndim else marginals.share.sum()
        return Frame(Partial(_move, (2 / cells) ** 0.5), np.ones(params.shape, np.int8))

    @staticmethod
    def root(covariance: Structure, share: Vector) -> Callable[[Array], Array]:
        return Diagonal(covariance.diagonal() / share).root()

    def estimates(self, params: Array, d: int) -> tuple[dict[str, Array], Structure]:
        return {"variances" if params.ndim else "variance": params}, self.covariance(d)(params)

    def is_concave(self, data: Data) -> bool:
        return True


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
