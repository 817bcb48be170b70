"""The forms in which a pass hands rows to a covariance, and how many it takes at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from mvn_jax._kernels.gradients import nonzero
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, Scalar, pytree, static

Sums = tuple[Scalar, Scalar, Scalar]  # of cells, log det and distance, which only ever get added

BLOCKED_WIDTH = 4  # XLA adds up a narrower product in one run, whose roundings pile up
_SUMMED_WIDTH = 2**13  # XLA adds up longer rows ten times slower than it multiplies them by ones
_STREAMED_VALUES = 2**20  # in a block that is only added up, which is enough for several threads
_CACHED_VALUES = 2**17
_FEWEST_ROWS = 32  # fewer would not fill the vector registers, nor pay for adding up a gradient


@pytree
class Block:
    """Rows whose residuals are `table - shift`.

    The shift is zero, and carries the derivative of a mean that all rows share. A linear map can
    take it as one more row, where the whole table would need one more matrix product.
    """

    table: Float[Array, "n d"]  # with zeros in the gaps
    shift: Float[Array, " d"]
    weights: Float[Array, " n"] | None
    mask: Bool[Array, "n d"] | None
    is_weighted: bool = static(default=True)  # if not, the weights only leave out rows of zeros
    forward_only: bool = static(default=False)  # whether a gradient is never reversed again

    def residuals(self) -> Float[Array, "n d"]:
        residuals = self.table - self.shift
        return residuals if self.mask is None else jnp.where(self.mask, residuals, 0)

    def sum(self, values: Scalar | Array) -> Array:
        """Over the rows, with their weights. One number stands for the same in each."""
        if np.ndim(values) == 0:
            return values * self.count()
        if self.weights is None:
            return values.sum(axis=0, dtype=self.table.dtype)
        weights = self.weights.reshape(-1, *(1,) * (values.ndim - 1))
        is_void = (weights == 0) & ~jnp.isfinite(values)  # such as the distance of a far code
        return (weights * jnp.where(is_void, 0, values)).sum(axis=0)

    def squares(self) -> tuple[Array, Float[Array, " d"]]:
        """The weight of each column, and its sum of squared residuals."""
        counts = self.count() if self.mask is None else self._column_sums(self.mask, self.weights)
        first, second = self.column_sums(self.table), self.column_sums(self.table**2)
        return counts, second - self.shift * (2 * first - counts * self.shift)

    def column_sums(self, table: Float[Array, "n k"]) -> Float[Array, " k"]:
        """With their weights, of rows that are zero wherever those of the block are."""
        return self._column_sums(table, self.weights if self.is_weighted else None)

    def _column_sums(self, table: Array, weights: Array | None) -> Array:
        if table.shape[1] <= _SUMMED_WIDTH:
            weighted = table if weights is None else weights[:, None] * table
            return weighted.sum(axis=0, dtype=self.table.dtype)
        ones = lax.optimization_barrier(jnp.ones_like(self.table[:, 0]))
        return (ones if weights is None else weights) @ table

    def count(self) -> Array:
        if self.weights is None:
            return count_of(self.table, self.shift.dtype)
        return self.weights.sum()


class Pooled(NamedTuple):
    """All complete rows of a fit about one mean, with sums of theirs that no step changes."""

    n: Scalar
    values: Float[Array, "m d"]
    weights: Float[Array, " m"]
    ones: Float[Array, "#m 1"]  # how much of the mean is in each row
    sums: Float[Array, "2 d"]  # of each column's weighted values, and of their squares
    mean: Float[Array, "1 d"]

    def residuals(self) -> Float[Array, "m d"]:
        return self.values - self.ones * self.mean

    def squares(self) -> Float[Array, " d"]:
        """Each column's sum of squared residuals, without a look at the rows."""
        (first, second), mean = self.sums, self.mean[0]
        return second - mean * (2 * first - self.n * mean)

    def scatter(self) -> Float[Array, "d d"]:
        """The sum of r r^T, up to an antisymmetric part. A loop computes the product once."""
        product = self.values.T @ (self.weights[:, None] * self.values)
        shift = self.sums[0] - self.n * self.mean / 2
        return product - 2 * shift.T * self.mean


class Pace(NamedTuple):
    """How a pass cuts the rows into blocks."""

    values_per_row: int  # about how many numbers the work holds for each row
    cached_rows: int  # how many rows a CPU should take at once
    efforts: int = 1
    # From the mask, a rank below `efforts` for each row. A block takes as long as its highest.
    effort: Callable[[Bool[Array, "n d"]], Array] | None = None

    @classmethod
    def of(cls, values_per_row: int, fewest_rows: int = _FEWEST_ROWS) -> "Pace":
        """Blocks that stay in a core's cache."""
        rows = _CACHED_VALUES // values_per_row // _FEWEST_ROWS * _FEWEST_ROWS
        return cls(values_per_row, max(rows, fewest_rows))

    @classmethod
    def streamed(cls, d: int, copies: int, fewest_rows: int = 16) -> "Pace":
        """Larger ones, for work that does little more than read so many copies of each row."""
        return cls(copies * d, max(_STREAMED_VALUES // d, fewest_rows))


def count_of(rows: Array, dtype: DTypeLike) -> Array:
    """Their number, which may be symbolic, or too large for an int32."""
    n = rows.shape[0]
    return jnp.asarray(n if jax.export.is_symbolic_dim(n) else float(n), dtype)


def count_by_row(flags: Bool[Array, "n d"]) -> Array:
    if not isinstance(flags, np.ndarray):
        return flags.sum(axis=1, dtype=np.int32)
    # Several times faster than `count_nonzero` along short rows.
    dtype = np.int16 if flags.shape[1] < 2**15 else np.int32
    return np.einsum("ij->i", flags.view(np.uint8), dtype=dtype).astype(np.int64)


def product_in_runs(left: Float[Array, "n a"], right: Float[Array, "n b"]) -> Float[Array, "a b"]:
    """left^T right, in the form that XLA adds up in short runs, however narrow they are."""
    a, b = left.shape[1], right.shape[1]
    left, right = (
        jnp.pad(x, ((0, 0), (0, max(BLOCKED_WIDTH - x.shape[1], 0)))) for x in (left, right)
    )
    return (left.T @ right)[:a, :b]


@jax.custom_jvp
@plain_rules
def weighted_scatter(columns: Float[Array, "d n"], weights: Float[Array, " n"]) -> Array:
    """sum w r r^T. On a small block XLA is twice as fast with the transpose as a real copy."""
    return columns @ lax.optimization_barrier((columns * weights).T)


@functools.partial(weighted_scatter.defjvp, symbolic_zeros=True)
@plain_rules
def _weighted_scatter_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Symmetry saves one of three products."""
    (columns, weights), (columns_dot, weights_dot) = primals, nonzero(tangents)
    right = lax.optimization_barrier((columns * weights).T)
    change = jnp.zeros(2 * columns.shape[:1], right.dtype)
    if columns_dot is not None:
        half = columns_dot @ right
        change += half + half.T
    if weights_dot is not None:
        change += columns * weights_dot @ columns.T
    return columns @ right, change
