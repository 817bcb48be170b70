"""A few common factors and independent noise. `_scores.py` has the arithmetic."""

from collections.abc import Callable
from typing import Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays.labels import strip_labels
from mvn_jax._kernels import linalg, rounding
from mvn_jax._kernels.linalg import rows_times
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Names, pytree, static
from mvn_jax.covariance._base import (
    Indices,
    Marginalizing,
    Mask,
    RowMap,
    Rows,
    Structure,
    Terms,
)
from mvn_jax.covariance._scores import ForCompleteRows, ForGaps, Pivoted
from mvn_jax.covariance._sums import root_of_sum


@pytree
class LowRank(Marginalizing):
    """The covariance factor factor^T + diag(variances). A row costs O(d k).

    `factor` has shape (..., d, k) and `variances` (..., d). Up to k of those may be zero.

    >>> LowRank([[1.0], [2.0]], [1.0, 1.0]).dense().tolist()
    [[2.0, 2.0], [2.0, 5.0]]
    """

    factor: Float[Array, "*batch d k"]
    variances: Float[Array, "*batch d"]
    columns: Names = static(default=None)

    ranks = (2, 1)

    def __post_init__(self) -> None:
        strip_labels(self, factor=0, variances=-1)

    def checked(self) -> Self:
        shape, variances_shape = np.shape(self.factor), np.shape(self.variances)
        if len(shape) < 2 or variances_shape[-1:] not in [(), (shape[-2],)]:
            raise ValueError(
                "LowRank takes a factor of shape (..., d, k) and variances of shape (..., d), "
                f"not {shape} and {variances_shape}"
            )
        xp, factor, variances = namespace(self), self.factor, self.variances
        if not shape[-1]:  # no factor is as good as one of zeros
            factor = xp.zeros((*shape[:-1], 1), factor.dtype)
        if not variances_shape:
            variances = xp.broadcast_to(variances, (shape[-2],))
        return type(self)(factor, variances, self.columns)

    def dense(self) -> Array:
        return linalg.times_transpose(self.factor) + linalg.diagonal_matrix(self.variances)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        if mask is None:
            return self.prepared().terms(residuals)
        return self.prepared_for_gaps().terms(residuals, mask)

    def prepared(self) -> Structure:
        explainer = self.pivoted().explainer(None)
        return ForCompleteRows(explainer, constant(explainer).gain())

    def prepared_for_gaps(self) -> Marginalizing:
        pivoted = self.pivoted()
        return ForGaps(pivoted, constant(pivoted).explainer(None).gain())

    def scale_tril(self) -> Array:
        return root_of_sum(*self._broadcast())

    def diagonal(self) -> Array:
        return linalg.squared_norms(self.factor) + self.variances

    def in_unit(self, unit: Array) -> Structure:
        return LowRank(self.factor / unit, self.variances / unit**2)

    def inverse_diagonal(self) -> Array:
        return self.pivoted().explainer(None).inverse_diagonal()

    def times(self, rows: Rows) -> Rows:
        return rows_times(rows_times(rows, self.factor), self.factor.mT) + rows * self.variances

    def solve(self, rows: Rows) -> Rows:
        explainer = self.pivoted().explainer(None)
        found = explainer.explain(rows)
        return found.pull + explainer.in_columns(found.pivot_pull)

    def root(self) -> RowMap:
        return Partial(_times_root, *self.principal_axes(self.inverse_diagonal()))

    def principal_axes(self, inverse_diagonal: Array) -> tuple[Array, Array, Array]:
        """The noise's spread D, and D^-1 F = Q diag(s) V^T as Q and s. A zero in D is raised."""
        xp = namespace(self)
        floor = rounding.epsilon(self.factor.dtype) ** 0.5 / inverse_diagonal
        spread = xp.sqrt(xp.maximum(self.variances, floor))
        axes, strengths, _ = linalg.thin_svd(self.factor / spread[..., None])
        return spread, axes, strengths

    def draw(self, normal: Callable[[int], Array]) -> Rows:
        d, k = self.factor.shape[-2:]
        noise = normal(d + k)
        return rows_times(noise[..., d:], self.factor.mT) + noise[..., :d] * self.variances**0.5

    def take(self, kept: Indices) -> "LowRank":
        return LowRank(self.factor[..., kept, :], self.variances[..., kept])

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, Structure]:
        others = self.take(rest)
        gain, root = self.take(seen).pivoted().posterior()
        regress = Partial(_through_scores, gain, others.factor)
        return regress, LowRank(others.factor @ root, others.variances)

    def conditional(self, residuals: Array, mask: Mask) -> tuple[Array, Array]:
        explainer = self.pivoted().explainer(mask)
        expected = rows_times(explainer.explain(residuals).scores, explainer.factor.mT)
        return expected, self.variances + explainer.common_variances()

    def _broadcast(self) -> tuple[Array, Array]:
        """The factor and the variances, each with all batch axes."""
        xp, batch, (d, k) = namespace(self), self.batch_shape, self.factor.shape[-2:]
        factor = xp.broadcast_to(self.factor, (*batch, d, k))
        return factor, xp.broadcast_to(self.variances, (*batch, d))

    def pivoted(self) -> Pivoted:
        return Pivoted.of(*self._broadcast())


def _through_scores(gain: Array, factor: Array, residuals: Rows) -> Rows:
    return rows_times(rows_times(residuals, gain), factor.mT)


def _times_root(spread: Array, axes: Array, strengths: Array, rows: Array) -> Array:
    stretch = (1 + strengths**2) ** 0.5 - 1
    return spread * (rows + rows_times(rows_times(rows, axes) * stretch, axes.mT))
