"""Independent columns."""

import dataclasses
from typing import Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mvn_jax._arrays.labels import strip_labels
from mvn_jax._kernels import linalg
from mvn_jax._kernels.forms import Block, Pace, Pooled, Sums
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, Names, pytree, static
from mvn_jax.covariance._base import Indices, Marginalizing, Mask, RowMap, Rows, Structure, Terms


@pytree
class Diagonal(Marginalizing):
    """The covariance diag(variances), for `variances` of shape (..., d). A row costs O(d).

    >>> Diagonal([1.0, 4.0]).dense().tolist()
    [[1.0, 0.0], [0.0, 4.0]]
    """

    variances: Float[Array, "*batch d"]
    columns: Names = static(default=None)

    ranks = (1,)
    rounding_power = 1

    def __post_init__(self) -> None:
        strip_labels(self, variances=-1)

    def checked(self) -> Self:
        if not getattr(self.variances, "ndim", 0):
            raise ValueError("Diagonal takes variances of shape (..., d); for one, give the number")
        return self

    def dense(self) -> Array:
        return linalg.diagonal_matrix(self.variances)

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        return self.prepared().terms(residuals, mask)

    def prepared(self) -> "_Reciprocal":
        xp, variances = namespace(self), self.variances
        dtype = xp.result_type(variances, float)
        large = dtype.type(2.0 ** (np.finfo(dtype).maxexp // 4))  # it scales without rounding
        is_huge = variances > large
        shrink = xp.where(is_huge, 1 / large, 1)
        precisions, logs = reciprocal_and_log(variances * shrink**2)
        return _Reciprocal(shrink, precisions, xp.where(is_huge, logs + 2 * np.log(large), logs))

    def prepared_for_gaps(self) -> Marginalizing:
        return self.prepared()

    def pooled(self, rows: Pooled) -> Sums:
        prepared = self.prepared()
        return prepared.of_columns(rows.n, rows.squares() * prepared.shrink**2)

    def scale_tril(self) -> Array:
        return linalg.diagonal_matrix(self.variances**0.5)

    def diagonal(self) -> Array:
        return self.variances

    def in_unit(self, unit: Array) -> Structure:
        return Diagonal(self.variances / unit**2)

    def inverse_diagonal(self) -> Array:
        return reciprocal_and_log(self.variances)[0]

    def times(self, rows: Rows) -> Rows:
        return rows * self.variances

    def solve(self, rows: Rows) -> Rows:
        return rows * self.inverse_diagonal()

    def root(self) -> RowMap:
        return Partial(_scale, self.variances**0.5)

    def take(self, kept: Indices) -> Structure:
        return Diagonal(self.variances[..., kept])

    def given(self, seen: Indices, rest: Indices) -> tuple[RowMap, Structure]:
        return Partial(_nothing, np.zeros(len(rest), np.int8)), self.take(rest)

    def conditional(self, residuals: Array, mask: Mask) -> tuple[Array, Array]:
        return residuals, ~mask * self.variances


@pytree
class _Reciprocal(Marginalizing):
    """A `Diagonal` with its reciprocals and logarithms at hand."""

    # Columns of a huge variance are shrunk, or a square could overflow where no distance does.
    shrink: Float[Array, "*batch d"]
    precisions: Float[Array, "*batch d"]  # of the shrunk columns
    logs: Float[Array, "*batch d"]

    @property
    def pace(self) -> Pace:
        return Pace.streamed(len(self.logs), copies=2)

    def summed(self, block: Block) -> Sums:
        table, shift = block.table * self.shrink, block.shift * self.shrink
        return self.of_columns(*dataclasses.replace(block, table=table, shift=shift).squares())

    def of_columns(self, counts: Array, squares: Array) -> Sums:
        """From the weight of each column, and the sum of its squared, shrunk residuals."""
        cells = (counts * namespace(counts).ones_like(self.logs)).sum()
        return cells, (counts * self.logs).sum(), squares @ self.precisions

    def terms(self, residuals: Rows, mask: Mask | None = None) -> Terms:
        logs = self.logs if mask is None else mask * self.logs
        return logs.sum(axis=-1), ((residuals * self.shrink) ** 2 * self.precisions).sum(axis=-1)


def reciprocal_and_log(variances: Array) -> tuple[Array, Array]:
    """Taken relative to their own value, as second derivatives would overflow at 1e-160."""
    xp, unit = namespace(variances), constant(variances)
    ratio = variances * (reciprocal := 1 / unit)
    return reciprocal / ratio, xp.log(ratio) + xp.log(unit)


def _nothing(like_result: Array, rows: Rows) -> Rows:
    return namespace(like_result, rows).zeros((*rows.shape[:-1], len(like_result)), rows.dtype)


def _scale(spread: Array, rows: Array) -> Array:
    return rows * spread
