"""Columns in a row, such as visits, whose correlation depends only on how far apart they are.

The parameters are one vector: the logarithm of the spread, or of each, and then the correlations.
A step that leaves the valid ones gives NaN, and is halved.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.marginals import Marginals
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Vector
from mvn_jax._solve.local import Flat
from mvn_jax.covariance import Autoregressive, Dense, Equicorrelated, Structure
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot, frame_by_autodiff


@dataclasses.dataclass(frozen=True)
class Stationary(Family):
    heterogeneous: bool

    title: ClassVar[str]
    wide = 1000
    is_dense = False

    @property
    def name(self) -> str:
        return f"heterogeneous {self.title}" if self.heterogeneous else self.title

    @property
    def has_free_variances(self) -> bool:
        return self.heterogeneous

    @staticmethod
    def structure(spread: Vector, rho: Array) -> Structure:
        raise NotImplementedError

    def rho_shape(self, d: int) -> tuple[int, ...]:
        return ()

    def start(self, pilot: Pilot) -> Flat:
        xp, variances = namespace(pilot.spread), 1.5 * pilot.spread**2
        logs = xp.log(variances if self.heterogeneous else variances.mean(keepdims=True)) / 2
        correlations = math.prod(self.rho_shape(len(variances)))
        return xp.pad(logs, (0, correlations))  # which start at zero

    def covariance(self, d: int) -> CovarianceOf:
        shapes = (np.ones(d, np.int8), np.ones(self.rho_shape(d), np.int8))
        return Partial(_covariance, Partial(self.structure), *shapes)

    def frame(self, params: Flat, marginals: Marginals) -> Frame:
        d = len(marginals.share)
        return frame_by_autodiff(self.covariance(d), params, d)

    def estimates(self, params: Flat, d: int) -> tuple[dict[str, Array], Structure]:
        count = d if self.heterogeneous else 1
        variances, rho = namespace(params).exp(2 * params[:count]), params[count:]
        named = {"variances": variances} if self.heterogeneous else {"variance": variances[0]}
        named["rho"] = rho if self.rho_shape(d) else rho[0]
        return named, self.covariance(d)(params)


@dataclasses.dataclass(frozen=True)
class CompoundSymmetry(Stationary):
    title = "compound symmetry"

    @staticmethod
    def structure(spread: Vector, rho: Array) -> Structure:
        return Equicorrelated(spread, rho)


@dataclasses.dataclass(frozen=True)
class AR1(Stationary):
    title = "AR(1)"

    @staticmethod
    def structure(spread: Vector, rho: Array) -> Structure:
        return Autoregressive(spread, rho)


@dataclasses.dataclass(frozen=True)
class Toeplitz(Stationary):
    title = "Toeplitz"
    is_dense = True

    @staticmethod
    def structure(spread: Vector, rho: Array) -> Structure:
        xp = namespace(spread, rho)
        index, by_lag = xp.arange(len(spread)), xp.pad(rho, (1, 0), constant_values=1)
        return Dense(xp.outer(spread, spread) * by_lag[xp.abs(index[:, None] - index)])

    def rho_shape(self, d: int) -> tuple[int, ...]:
        return (d - 1,)


def _covariance(
    structure: Callable[[Vector, Array], Structure],
    like_spread: Array,
    like_rho: Array,
    params: Flat,
) -> Structure:
    """The two arrays of ones carry the shapes, as a compiled program takes only arrays."""
    count = len(params) - like_rho.size
    spread = like_spread * namespace(params).exp(params[:count])
    return structure(spread, params[count:].reshape(like_rho.shape))
