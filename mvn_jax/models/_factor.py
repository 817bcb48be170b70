"""Exploratory factor analysis: S = F F^T + diag(s^2), with any loadings F.

The unique variances are squares, so that one can come to rest at zero, which is a Heywood case.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names, Scalar, Vector
from mvn_jax._solve.landscape import Landscape, Noise
from mvn_jax._solve.metric import RADIUS
from mvn_jax._status import Status
from mvn_jax.covariance import Dense, LowRank, Structure
from mvn_jax.covariance._base import CoarseCholesky
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot

Factors = tuple[Array, Vector]  # F and s

# Up to here a dense factor costs next to nothing, compiles sooner, and leaves room for spare
# factors of zero, so that one compiled program serves several numbers of them.
FEW_COLUMNS, _FACTORS_AT_A_TIME = 48, 8
WEAK_INFORMATION = 0.05  # a floor, which keeps the steps of what has almost none within reason
_MOST_STARTS, _CHEAP_COLUMNS, _CHEAP_VALUES = 24, 100, 2**14
_SEPARATED = 4  # times the strength of the next one, the last factor has no rival
_FAINT = 0.1  # a factor of less strength than this is hardly there, so any direction is its rival
_LEAST_SHARE = 0.005  # of a variance, that is unique at the start
_SPARE_AXES, _SWEEPS = 4, 2  # of the subspace iteration that finds the start of a wide model


class Factored(Family):
    """What exploratory and confirmatory models share."""

    wide = 4000
    is_dense = False

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        is_cheap = data.values.shape[1] <= _CHEAP_COLUMNS and data.values.size <= _CHEAP_VALUES
        return Landscape(most_starts=_MOST_STARTS if is_cheap else 1, leaves_doubt=_ended_badly)


@dataclasses.dataclass(frozen=True)
class Exploratory(Factored):
    k: int

    can_vanish = ("unique_variances",)

    @property
    def name(self) -> str:
        return f"{self.k}-factor"

    def matched(self, d: int, columns: Names) -> Family:
        if self.k >= d:
            raise ValueError(
                f"{self.k} factors need more than {self.k} columns, but the data have {d}"
            )
        return self

    def start(self, pilot: Pilot) -> Factors:
        return self._principal_factors(pilot, self._usual_shares(pilot))

    def covariance(self, d: int) -> CovarianceOf:
        return Partial(covariance_of)

    def frame(self, params: Factors, marginals: Marginals) -> Frame:
        """The loadings step along the principal axes of S, in units of the noise.

        The first k of those axes span the loadings themselves. A triangle of zeros there leaves
        out the rotations, which change nothing.
        """
        xp, (loadings, unique), k = namespace(params), params, self.k
        d, columns = loadings.shape
        covariance = LowRank(loadings[:, :k], unique**2)
        precisions = covariance.inverse_diagonal()
        spread, axes, strengths = covariance.principal_axes(precisions)
        left, _, right = linalg.thin_svd(axes.T @ (covariance.factor / spread[:, None]))
        turn = left @ right  # from the factors to their principal axes
        reliabilities = strengths**2 / (1 + strengths**2)

        # A reflection that takes the first k coordinates, turned by `facing`, to those axes.
        left, overlaps, right = linalg.thin_svd(axes[:k])
        facing = left @ right
        mirror = axes @ facing.T + np.eye(d, k, dtype=axes.dtype)
        weights = (left / (1 + overlaps)) @ left.T
        inner = facing * xp.sqrt(1 + strengths**2)
        outer = turn * (reliabilities + WEAK_INFORMATION)[:, None] ** -0.5

        def padded(matrix: Array, rows: int) -> Array:
            return xp.pad(matrix, [(0, rows - len(matrix)), (0, columns - k)])

        inner = padded(inner, columns) + np.diag(np.arange(columns) >= k)
        halves = np.where(np.eye(columns, dtype=bool), 0.5**0.5, 1).astype(axes.dtype)
        mirror, weights = padded(mirror, d), padded(weights, columns)
        steps = _LoadingSteps(halves, inner, mirror, weights, spread, padded(outer, columns))

        units, boundary = unique_frame(covariance.variances, precisions)
        free = np.tri(d, columns, dtype=np.int8) * (np.arange(columns) < k)
        return Frame(Partial(_move, steps, units), (free, np.ones(d, np.int8)), RADIUS, boundary)

    def estimates(self, params: Factors, d: int) -> tuple[dict[str, Array], Structure]:
        xp, loadings, unique = namespace(params), params[0][:, : self.k], params[1] ** 2
        standardized = loadings / xp.sqrt(linalg.squared_norms(loadings) + unique)[:, None]
        _, rising_axes = linalg.eigh(standardized.T @ standardized)
        axes = rising_axes[:, ::-1]
        signs = xp.where((standardized @ axes).sum(axis=0) < 0, -1, 1)
        loadings = loadings @ (axes * signs)
        return {"loadings": loadings, "unique_variances": unique}, LowRank(loadings, unique)

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        leaves_doubt = functools.partial(self._leaves_doubt, pilot)
        other_start = functools.partial(self._other_start, pilot)
        usual = super().landscape(data, pilot)
        return usual._replace(leaves_doubt=leaves_doubt, other_start=other_start)

    def _leaves_doubt(self, pilot: Callable[[], Pilot], status: Scalar, boundary: Array) -> Scalar:
        moments = pilot()
        eigenvalues, _ = _principal_axes(moments, self._usual_shares(moments), self.k + 1)
        last, following = eigenvalues[-2] - 1, eigenvalues[-1] - 1
        has_rival = (last < _SEPARATED * following) | (last < _FAINT)
        return _ended_badly(status, boundary) | has_rival

    def _other_start(self, pilot: Callable[[], Pilot], first: Factors, noise: Noise) -> Factors:
        """From random unique variances. Rival maxima differ mostly in which of those are zero."""
        moments = pilot()
        normals = noise(len(moments.spread))
        uniform = (1 + namespace(moments.spread, normals).tanh(0.85 * normals)) / 2
        shares = _LEAST_SHARE + 2 * uniform**2 * self._usual_shares(moments)
        return self._principal_factors(moments, shares)

    def _usual_shares(self, pilot: Pilot) -> Vector:
        """A guess at the unique share of each variance."""
        xp, d = namespace(pilot.spread), len(pilot.spread)
        if d > _CHEAP_COLUMNS:
            strengths, axes = _principal_axes(pilot, xp.ones_like(pilot.spread), self.k)
            return xp.maximum(1 - axes**2 @ strengths, _LEAST_SHARE)
        identity = np.eye(d, dtype=pilot.spread.dtype)
        corr = 0.999 * pilot.correlate(identity) + 0.001 * identity
        shares = (1 - self.k / (2 * d)) / Dense(corr).inverse_diagonal()
        # With fewer rows than columns, each column is all but predicted by the others.
        eigenvalues, _ = linalg.eigh(corr / xp.sqrt(xp.outer(shares, shares)))
        return shares * xp.maximum(1, eigenvalues[: d - self.k].mean())

    def _principal_factors(self, pilot: Pilot, shares: Vector) -> Factors:
        """The best loadings for these unique shares."""
        xp, d = namespace(pilot.spread), len(shares)
        strengths, axes = _principal_axes(pilot, shares, self.k)
        unique = pilot.spread * xp.sqrt(shares)
        loadings = unique[:, None] * axes * xp.sqrt(xp.maximum(strengths - 1, _FAINT))
        spare = min(-self.k % _FACTORS_AT_A_TIME, d - 1 - self.k) if d <= FEW_COLUMNS else 0
        return xp.pad(loadings, [(0, 0), (0, spare)]), unique


def _ended_badly(status: Scalar, boundary: Array) -> Scalar:
    """At a boundary, or in a failure that another start may not share."""
    has_failed = (status != Status.CONVERGED.value) & (status != Status.NO_MAXIMUM.value)
    return boundary.any() | has_failed


def covariance_of(params: Factors) -> Structure:
    factor, unique = params
    if len(factor) > FEW_COLUMNS:
        return LowRank(factor, unique**2)
    # By QR, as the matrix would round a small unique variance away.
    rows = namespace(params).concatenate([factor.T, linalg.diagonal_matrix(unique)])
    return CoarseCholesky(linalg.triangular_root(rows))


def unique_frame(variances: Vector, precisions: Vector) -> tuple[Vector, Array]:
    """The units in which each s steps, and whether it has run to zero, from s^2 and diag(S^-1)."""
    unique = variances * precisions  # of the variance that the other columns leave
    zero = max(1e-10, 100 * rounding.epsilon(unique.dtype))
    return (2 * precisions * (unique + WEAK_INFORMATION)) ** -0.5, unique < zero


def _principal_axes(pilot: Pilot, shares: Vector, count: int) -> tuple[Array, Array]:
    """The leading eigenvalues and vectors of the correlations, in units of the unique spreads."""
    xp, d, units = namespace(shares), len(shares), shares[:, None] ** -0.5

    def times(vectors: Array) -> Array:
        return units * pilot.correlate(units * vectors)

    if d <= max(_CHEAP_COLUMNS, 4 * count):
        values, axes = linalg.eigh(times(np.eye(d, dtype=shares.dtype)))
    else:
        basis: Array = linalg.probes(d, count + _SPARE_AXES).astype(shares.dtype)
        for _ in range(_SWEEPS):
            basis = linalg.thin_svd(times(basis))[0]
        values, turn = linalg.eigh(basis.T @ times(basis))
        axes = basis @ turn
    return xp.flip(values)[:count], xp.flip(axes, axis=1)[:, :count]


class _LoadingSteps(NamedTuple):
    """From a step to a change of the loadings, in the order in which the parts apply."""

    halves: Array  # for the first rows of a step, whose diagonal has twice the information
    inner: Array  # stretches those rows, which lie along the loadings
    mirror: Array  # with the `weights`, the reflection to the principal axes
    weights: Array
    spread: Vector  # of the noise in each column
    outer: Array  # turns and stretches the factors

    def change(self, step: Array) -> Array:
        count = len(self.inner)
        along, across = self.inner @ (self.halves * step[:count]), step[count:]
        change = namespace(along, across).concatenate([along, across])
        change = change - self.mirror @ (self.weights @ (self.mirror.T @ change))
        return self.spread[:, None] * change @ self.outer


def _move(steps: _LoadingSteps, units: Vector, params: Factors, step: Factors) -> Factors:
    (loadings, unique), (of_loadings, of_unique) = params, step
    return loadings + steps.change(of_loadings), unique + units * of_unique
