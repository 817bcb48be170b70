"""Zeros in the precision K. The parameters are its diagonal, and then an entry for each edge."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import Marginals
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Names
from mvn_jax._solve import metric
from mvn_jax._solve.landscape import Landscape
from mvn_jax._solve.local import Flat
from mvn_jax.covariance import Dense, Precision, Structure
from mvn_jax.models._family import Family, Frame, Pilot
from mvn_jax.models._patterns import Pattern

_BLUR = 0.02  # of the correlations toward the identity, so that they have an inverse
_SHRINK = 0.85  # of the edges of a start, at each try
_ABOVE_RIDGE = 30  # times the ridge, an eigenvalue of the information is more than rounding
_EXACT_PER_COLUMN = 5  # parameters, up to which factoring their information costs a few steps


@dataclasses.dataclass(frozen=True)
class Graphical(Family):
    adjacency: Pattern

    name = "graphical"

    def matched(self, d: int, columns: Names) -> Family:
        return Graphical(self.adjacency.matched(d, columns, "adjacency", square=True))

    def start(self, pilot: Pilot) -> Flat:
        """From the inverse of blurred correlations, with its edges shrunk until they are valid."""
        xp, (i, j), spread = namespace(pilot.spread), self._pairs(), pilot.spread
        identity = np.eye(len(spread), dtype=spread.dtype)
        inverse = Dense((1 - _BLUR) * pilot.correlate(identity) + _BLUR * identity).solve(identity)

        def is_invalid(entries: Flat) -> Array:
            root = linalg.cholesky(self.covariance(len(spread))(entries).inverse)
            return xp.isnan(root).any() & xp.isfinite(entries).all()

        shrink = np.where(i == j, 1, _SHRINK).astype(spread.dtype)
        entries = control.repeat(is_invalid, lambda entries: entries * shrink, inverse[i, j])
        return entries * shrink**0.25 / (spread[i] * spread[j])

    def covariance(self, d: int) -> Callable[[Flat], Precision]:
        return Partial(_covariance, *self._pairs(), np.zeros(d, bool))

    def frame(self, params: Flat, marginals: Marginals) -> Frame:
        """The information of the entries ij and kl is S_ik S_jl + S_il S_jk, halved if i = j."""
        xp, (i, j), d = namespace(params), self._pairs(), len(marginals.share)
        covariance_of = self.covariance(d)
        cov = covariance_of(params).dense()
        spread = xp.sqrt(linalg.diagonal(cov))
        corr, own = cov / xp.outer(spread, spread), np.where(i == j, 2, 1).astype(params.dtype)
        norms = xp.sqrt(1 + corr[i, j] ** 2)
        basis = own / (spread[i] * spread[j] * norms)
        if len(params) <= max(metric.MOST_EXACT, _EXACT_PER_COLUMN * d):
            first, second = corr[:, i] / norms, corr[:, j]  # whole rows are quicker to gather
            information = (first[i] * second[j] + first[j] * second[i]) / norms[:, None]
            ridge = 8 * len(params) * rounding.epsilon(params.dtype)
            root = linalg.cholesky(information + ridge * xp.eye(len(params), dtype=params.dtype))
            whitener = linalg.invert_lower(root)
            weakest = 1 / linalg.squared_norms(whitener).max()  # about the least eigenvalue
            # The information squares the condition number. Where that shows, use its root.
            # K is always identified, so no direction may be taken for one without an effect.
            basis = control.when(
                ~(weakest > _ABOVE_RIDGE * ridge),
                lambda _: metric.of_covariance(covariance_of, params, d, exact=True, null=0).basis,
                basis[:, None] * whitener.T,
            )
        return Frame(Partial(metric.shift, basis), np.ones(len(params), np.int8), metric.RADIUS)

    def estimates(self, params: Flat, d: int) -> tuple[dict[str, Array], Structure]:
        covariance = self.covariance(d)(params)
        return {"precision": covariance.inverse}, covariance

    def landscape(self, data: Data, pilot: Callable[[], Pilot]) -> Landscape:
        return Landscape(has_one_peak=data.mask is None)

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        adjacency = self.adjacency.array
        (i, j), each = np.nonzero(np.tril(adjacency, -1)), np.arange(len(adjacency))
        return np.concatenate([each, i]), np.concatenate([each, j])


def _covariance(i: Array, j: Array, like_column: Array, params: Flat) -> Precision:
    d, xp = len(like_column), namespace(params, i)
    lower = linalg.put(xp.zeros((d, d), params.dtype), (i, j), params)
    return Precision(lower + xp.tril(lower, -1).T)
