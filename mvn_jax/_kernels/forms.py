"""What a pass over rows asks of a covariance, and the block of rows that it hands over."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from mvn_jax._kernels.gradients import nonzero
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree, Scalar, pytree, static

Sums = tuple[Scalar, Scalar, Scalar]  # of cells, log det and distance, which only ever get added

_SUMMED_WIDTH = 2**13  # XLA adds up longer rows ten times slower than it multiplies them by ones
STREAMED_VALUES = 2**20  # in a block that is only added up, which is enough for several threads
_CACHED_VALUES = 2**17
_FEWEST_ROWS = 32  # fewer would not fill the vector registers, nor pay for adding up a gradient


@pytree
class Block:
    """Rows whose residuals are `table - shift`.

    The shift is zero, and carries the derivative of a mean that all rows share. A linear map can
    take it as one more row, where the whole table would need one more matrix product.
    """

    table: Any  # (n, d), with zeros in the gaps
    shift: Any  # (d,)
    weights: Any  # (n,), or None
    mask: Any  # (n, d), or None
    is_weighted: bool = static(default=True)  # if not, the weights only leave out rows of zeros
    forward_only: bool = static(default=False)  # whether a gradient is never reversed again

    def residuals(self) -> Float[Array, "n d"]:
        residuals = self.table - self.shift
        return residuals if self.mask is None else jnp.where(self.mask, residuals, 0)

    def mapped(self, linear: Callable[[Array], Array]) -> Array:
        return linear(self.table) - linear(self.shift[None])

    def sum(self, values: Any) -> Array:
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
        weights = self.weights if self.is_weighted else None
        first, second = (self._column_sums(part, weights) for part in (self.table, self.table**2))
        return counts, second - self.shift * (2 * first - counts * self.shift)

    def _column_sums(self, table: Array, weights: Any) -> Array:
        if table.shape[1] <= _SUMMED_WIDTH:
            weighted = table if weights is None else weights[:, None] * table
            return weighted.sum(axis=0, dtype=self.table.dtype)
        ones = lax.optimization_barrier(jnp.ones_like(self.table[:, 0]))
        return (ones if weights is None else weights) @ table

    def count(self) -> Array:
        return (
            count_of(self.table, self.shift.dtype) if self.weights is None else self.weights.sum()
        )


class Form:
    """A covariance with all the work done that its blocks of rows can share. It is a pytree."""

    def terms(self, residuals: Any, mask: Any) -> tuple[Array, Array]:
        """log det S and r^T S^-1 r, in the columns where `mask` is True. r is zero elsewhere."""
        raise NotImplementedError

    def summed(self, block: Block) -> Sums:
        """The same, added up: in a way that makes the gradient cheap, if there is one."""
        log_det, distance = self.terms(block.residuals(), block.mask)
        cells = block.table.shape[1] if block.mask is None else count_by_row(block.mask)
        return block.sum(cells), block.sum(log_det), block.sum(distance)

    @property
    def values_per_row(self) -> int:
        """About how many numbers it holds for each row while it works."""
        raise NotImplementedError

    @property
    def cached_rows(self) -> int:
        """How many rows a CPU should take at once."""
        return max(1, _CACHED_VALUES // self.values_per_row // _FEWEST_ROWS) * _FEWEST_ROWS

    @property
    def efforts(self) -> int:
        return 1

    def effort(self, mask: Bool[Array, "n d"]) -> Array:
        """A rank below `efforts` for each row. A block takes as long as its highest."""
        raise NotImplementedError

    def run(self, function: Callable[["Form"], PyTree]) -> PyTree:
        return function(self)


@pytree
class Either(Form):
    """The quick form where it is accurate, and else the careful one."""

    is_accurate: Scalar
    quick: Form
    careful: Form

    def run(self, function: Callable[[Form], PyTree]) -> PyTree:
        branches = [functools.partial(function, form) for form in (self.quick, self.careful)]
        return control.either(self.is_accurate, *branches)


def count_of(rows: Array, dtype: Any) -> Array:
    """Their number, which may be symbolic, or too large for an int32."""
    n = rows.shape[0]
    return jnp.asarray(n if jax.export.is_symbolic_dim(n) else float(n), dtype)


def count_by_row(flags: Bool[Array, "n d"]) -> Array:
    if not isinstance(flags, np.ndarray):
        return flags.sum(axis=1, dtype=np.int32)
    # Several times faster than `count_nonzero` along short rows.
    dtype = np.int16 if flags.shape[1] < 2**15 else np.int32
    return np.einsum("ij->i", flags.view(np.uint8), dtype=dtype).astype(np.int64)


@jax.custom_jvp
@plain_rules
def weighted_scatter(columns: Float[Array, "d n"], weights: Float[Array, " n"]) -> Array:
    """sum w r r^T. On a small block XLA is twice as fast with the transpose as a real copy."""
    return columns @ lax.optimization_barrier((columns * weights).T)


@functools.partial(weighted_scatter.defjvp, symbolic_zeros=True)
@plain_rules
def _weighted_scatter_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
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
