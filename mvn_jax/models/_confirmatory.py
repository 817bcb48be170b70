"""Confirmatory factor analysis: S = A T T^T A^T + diag(s^2), with a pattern of zeros in A.

Like the unique variances, the factors' covariance T T^T is a square. So it stays a covariance, and
can come to rest at a singular one.
"""

import dataclasses

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names, Vector
from mvn_jax._solve.metric import RADIUS
from mvn_jax.covariance import LowRank, Structure
from mvn_jax.models._factor import (
    WEAK_INFORMATION,
    Factored,
    covariance_of,
    unique_frame,
)
from mvn_jax.models._family import CovarianceOf, Family, Frame, Pilot
from mvn_jax.models._patterns import Pattern

Params = tuple[Array, Array, Vector]  # A, T and s

_POWER_STEPS = 8  # toward each factor's first principal axis, which is all that a start needs


@dataclasses.dataclass(frozen=True)
class Confirmatory(Factored):
    pattern: Pattern
    markers: Pattern | None = None  # the loading that is one in each factor; by default its first

    can_vanish = ("unique_variances", "factor_cov")

    @property
    def name(self) -> str:
        return f"confirmatory {self.pattern.shape[1]}-factor"

    def matched(self, d: int, columns: Names) -> Family:
        pattern = self.pattern.matched(d, columns, "the factor pattern")
        return Confirmatory(pattern, self.markers and self.markers.matched(d, columns, "markers"))

    def start(self, pilot: Pilot) -> Params:
        xp, pattern, dtype = namespace(pilot.spread), self.pattern.array, pilot.spread.dtype
        axes = (pattern * np.random.default_rng(0).uniform(0.5, 1, pattern.shape)).astype(dtype)
        for _ in range(_POWER_STEPS):
            axes = pattern * pilot.correlate(axes)
            axes = axes / xp.abs(axes).max(axis=0)
        identity = xp.eye(pattern.shape[1], dtype=dtype)
        return 0.6 * pilot.spread[:, None] * axes, identity, 0.7 * pilot.spread

    def covariance(self, d: int) -> CovarianceOf:
        return Partial(_covariance)

    def frame(self, params: Params, marginals: Marginals) -> Frame:
        """T steps along the axes in which the factors are uncorrelated, and so are their errors.

        A triangle of zeros there leaves out the rotations of T. A factor's scale is T's alone, so
        its loadings step only at right angles to themselves.
        """
        xp, (loadings, root, unique), pattern = namespace(params), params, self.pattern.array
        covariance, k = LowRank(loadings @ root, unique**2), pattern.shape[1]
        told = covariance.solve(loadings.T) @ loadings  # what a row tells about the factors
        own = linalg.diagonal(told)
        eps = rounding.epsilon(own.dtype)
        whitener = linalg.cholesky(told + eps**0.5 * xp.diag(own)).T
        left, spreads, right = linalg.thin_svd(whitener @ root)
        axes = linalg.invert_lower(whitener.T).T @ left
        sizes = ((spreads**2 + WEAK_INFORMATION) * (1 + np.eye(k, dtype=own.dtype))) ** -0.5

        precisions, factor_cov = covariance.inverse_diagonal(), root @ root.T
        predictable = linalg.diagonal(factor_cov @ told @ factor_cov) + WEAK_INFORMATION / own
        units = pattern * (precisions[:, None] * predictable) ** -0.5
        along = loadings * precisions[:, None] ** 0.5
        along = along / linalg.row_norms(along.T)
        # For each factor, a reflection that takes its largest loading's axis to all its loadings.
        largest = xp.arange(len(pattern))[:, None] == xp.abs(along).argmax(axis=0)
        mirror = along + largest * xp.sign(along)
        mirror = mirror / linalg.row_norms(mirror.T)

        unique_units, boundary = unique_frame(covariance.variances, precisions)
        singular = spreads[-1:] ** 2 < max(1e-10, 100 * eps)
        free = (
            (pattern & ~largest).astype(np.int8),
            np.tri(k, dtype=np.int8),
            np.ones(len(unique), np.int8),
        )
        move = Partial(_move, units, mirror, axes, sizes, right, unique_units)
        return Frame(move, free, RADIUS, xp.concatenate([boundary, singular]))

    def estimates(self, params: Params, d: int) -> tuple[dict[str, Array], Structure]:
        xp, (loadings, root, unique), pattern = namespace(params), params, self.pattern.array
        markers = (self.markers or self.pattern).array.argmax(axis=0)
        first = np.arange(d)[:, None] == markers
        scale = (first * loadings).sum(axis=0)
        named = {
            "loadings": xp.where(first, 1, xp.where(pattern, loadings / scale, 0)),
            "factor_cov": linalg.times_transpose(scale[:, None] * root),
            "unique_variances": unique**2,
        }
        return named, LowRank(loadings @ root, unique**2)

    def labels(self, columns: Names) -> dict[str, tuple[Names, ...]]:
        factors = self.pattern.columns
        return {"loadings": (columns, factors), "factor_cov": (factors, factors)}


def _covariance(params: Params) -> Structure:
    loadings, root, unique = params
    return covariance_of((loadings @ root, unique))


def _move(
    units: Array,
    mirror: Array,
    axes: Array,
    sizes: Array,
    turn: Array,
    unique_units: Vector,
    params: Params,
    step: Params,
) -> Params:
    (loadings, root, unique), (of_loadings, of_root, of_unique) = params, step
    across = of_loadings - 2 * mirror * (mirror * of_loadings).sum(axis=0)
    return (
        loadings + units * across,
        root + axes @ (sizes * of_root) @ turn,
        unique + unique_units * of_unique,
    )
