"""Any function of residuals, row by row or summed, in blocks that stay in a core's cache.

The gradient of a sum is added up in the same pass as its value, so nothing is kept per row.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from mvn_jax._kernels.blocks import (
    BlockFunction,
    accelerator_rows,
    by_platform,
    over_blocks,
    over_shards,
    row_count,
)
from mvn_jax._kernels.forms import Block, Pace
from mvn_jax._kernels.forms import count_by_row as count_by_row
from mvn_jax._kernels.gradients import joined, value_and_gradient, with_gradient
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.threads import by_blocks
from mvn_jax._runtime.types import Array, PyTree, Scalar

RowFunction = Callable[..., PyTree]  # of what all rows share, some residuals, and their mask
Skip = Int[Array, ""] | None  # how many of a block's first rows another block takes care of

_MOST_VALUES = 2**23  # that a CPU's block holds, unless one row takes more
# So many blocks are sorted at a time. With more, fewer of them mix cheap and dear rows.
_SORTED_BLOCKS = 64
_SORTED_LARGE_BLOCKS = 16  # on an accelerator


class Residuals(NamedTuple):
    """rows - mean - fine, which a pass forms one block at a time."""

    rows: Float[Array, "n d"]
    mean: Float[Array, "*n d"]
    fine: Float[Array, "*n d"] | None = None  # the digits of host values that float32 drops
    weights: Float[Array, " n"] | None = None
    mask: Bool[Array, "n d"] | None = None  # True where observed
    used: Scalar | None = None  # the rows after this many are padding, of weight zero

    def formed(self) -> Array:
        residuals = self.rows - self.mean
        if self.fine is not None:  # without the barrier, XLA would add up the constants first
            residuals = lax.optimization_barrier(residuals) - self.fine
        if self.mask is not None:
            residuals = namespace(self).where(self.mask, residuals, 0)
        return residuals if self.weights is None else without_void_rows(residuals, self.weights)

    def split(self) -> tuple["Residuals", "Residuals"]:
        """The fields with an entry for each row, and the others. Each has None for the rest."""
        shared = [name for name in ("mean", "fine") if np.ndim(getattr(self, name)) < 2] + ["used"]
        per_row = [name for name in self._fields if name not in shared]
        return self._lacking(shared), self._lacking(per_row)

    def _lacking(self, names: list[str]) -> "Residuals":
        return Residuals(*(None if name in names else getattr(self, name) for name in self._fields))  # type: ignore[arg-type]

    def each_part(self, function: Callable[[Array], Array]) -> "Residuals":
        """Apply `function` to the arrays that have columns."""
        rows, mean, fine, mask = jax.tree.map(
            function, (self.rows, self.mean, self.fine, self.mask)
        )
        weights = self.weights
        if weights is not None and weights.shape == self.rows.shape:  # as folded rows have them
            weights = function(weights)
        return Residuals(rows, mean, fine, weights, mask, self.used)

    def columns(self, chosen: slice | np.ndarray) -> "Residuals":
        """By `lax`, as plain indexing warns about more rows than an int32 counts."""
        if isinstance(chosen, np.ndarray):
            return self.each_part(lambda part: jnp.take(part, chosen, axis=-1, mode="clip"))
        return self.each_part(
            lambda part: lax.slice_in_dim(part, chosen.start, chosen.stop, axis=-1)
        )

    def without(self, skip: Skip) -> "Residuals":
        """With residuals of zero in the first `skip` rows."""
        if skip is None:
            return self
        kept = jnp.arange(len(self.rows), dtype=np.int32)[:, None] >= skip
        mask = jnp.broadcast_to(kept, self.rows.shape) if self.mask is None else kept & self.mask
        return self._replace(mask=mask)

    def kept_weights(self, skip: Skip) -> Array | None:
        """The weights, and zero for the first `skip` rows."""
        if skip is None:
            return self.weights
        weights = jnp.ones((), self.mean.dtype) if self.weights is None else self.weights
        return jnp.where(jnp.arange(len(self.rows), dtype=np.int32) >= skip, weights, 0)


def each_row(function: RowFunction, shared: PyTree, residuals: Residuals, pace: Pace) -> PyTree:
    """`function(shared, residuals, mask)` of each block, joined."""
    if namespace(shared, residuals) is np:
        return _each_host_row(function, shared, residuals, pace)

    def on_block(block: Residuals, both: tuple[Residuals, PyTree], _: Skip) -> PyTree:
        common, shared = both
        block = joined(block, common)
        return None, function(shared, block.formed(), block.mask)

    return _pass(on_block, *residuals.split(), shared, pace)[1]


def total(
    function: Callable[[PyTree, Block], Array], shared: PyTree, residuals: Residuals, pace: Pace
) -> Array:
    """The sum of `function(shared, block)` over the blocks."""

    def block_total(skip: Skip, own: Residuals, common: Residuals, shared: PyTree) -> Array:
        rows = joined(own, common)
        shift = jnp.zeros(rows.mean.shape[-1], rows.mean.dtype)
        if common.mean is not None:
            centre = constant(common.mean)
            rows = rows._replace(mean=centre)
            shift = jnp.where(jnp.isfinite(centre), common.mean - centre, 0)
        block = Block(
            rows.without(skip).formed(),
            shift,
            rows.kept_weights(skip),
            rows.mask,
            is_weighted=rows.weights is not None,
            forward_only=common.used is not None,
        )
        return function(shared, block)

    @with_gradient
    def evaluate(moving: PyTree, per_row: Residuals, common: Residuals, shared: PyTree) -> PyTree:
        def on_block(block: Residuals, both: tuple[Residuals, PyTree], skip: Skip) -> PyTree:
            of_block = functools.partial(block_total, skip)
            value, (in_own, *in_both) = value_and_gradient(of_block, moving, block, *both)
            return (value, in_both), in_own

        (value, in_both), in_own = _pass(on_block, per_row, common, shared, pace)
        return value, (in_own, *in_both)

    return evaluate(*residuals.split(), shared)


def _pass(
    function: BlockFunction, per_row: Residuals, common: Residuals, shared: PyTree, pace: Pace
) -> tuple[PyTree, PyTree]:
    """Add up and join `function(block, (common, shared), skip)`."""

    def on_shard(shard: Residuals, both: tuple[Residuals, PyTree]) -> PyTree:
        n = shard.rows.shape[0]
        used = both[0].used if n == row_count(per_row) else None

        def run(on_cpu: bool) -> PyTree:
            if jax.export.is_symbolic_dim(n):
                return function(shard, both, None)
            limit, chunk = _sizes(joined(shard, common), pace, on_cpu)
            if pace.efforts == 1 or n <= 2 * limit:
                return over_blocks(function, shard, both, limit, used)
            on_chunk = functools.partial(_in_order_of_effort, function, pace, limit)
            return over_blocks(on_chunk, shard, both, chunk, used)

        return by_platform(run, shard.rows)

    return over_shards(on_shard, per_row, (common, shared))


def _sizes(shard: Residuals, pace: Pace, on_cpu: bool) -> tuple[int, int]:
    """How many rows make a block, and how many are sorted at a time."""
    if on_cpu:
        return _cached_rows(pace), _SORTED_BLOCKS * _cached_rows(pace)
    row_bytes = 2 * pace.values_per_row * shard.mean.dtype.itemsize  # half are for a gradient
    limit = accelerator_rows(shard.rows, row_bytes)
    return limit, limit * _SORTED_LARGE_BLOCKS


def _in_order_of_effort(
    function: BlockFunction, pace: Pace, limit: int, chunk: Residuals, shared: PyTree, skip: Skip
) -> tuple[PyTree, PyTree]:
    """A counting sort. The rows to skip stay in front."""
    assert pace.effort is not None and chunk.mask is not None
    index = jnp.arange(len(chunk.rows), dtype=np.int32)
    skipped = 0 if skip is None else skip
    effort = jnp.where(index < skipped, 0, pace.effort(chunk.mask))
    members = effort == np.arange(pace.efforts)[:, None]
    ranks = members.ravel().cumsum(dtype=np.int32).reshape(members.shape)
    places = (members * ranks).sum(axis=0, dtype=np.int32) - 1
    order = jnp.zeros_like(index).at[places].set(index, unique_indices=True)

    def on_block(positions: Array, inputs: PyTree, skip: Skip) -> PyTree:
        chunk, order, skipped, shared = inputs
        block = jax.tree.map(lambda array: array[order[positions]], chunk)
        still_to_skip = jnp.maximum(0 if skip is None else skip, skipped - positions[0])
        return function(block, shared, still_to_skip)

    sums, values = over_blocks(on_block, index, (chunk, order, skipped, shared), limit)
    return sums, jax.tree.map(lambda array: array[places], values)


def _cached_rows(pace: Pace) -> int:
    return max(1, min(_MOST_VALUES // pace.values_per_row, pace.cached_rows))


def _each_host_row(
    function: RowFunction, shared: PyTree, residuals: Residuals, pace: Pace
) -> PyTree:
    (per_row, common), mask = residuals.split(), residuals.mask

    def on_block(rows: slice) -> PyTree:
        block = joined(jax.tree.map(operator.itemgetter(rows), per_row), common)
        return function(shared, block.formed(), None)

    if mask is None:
        return by_blocks(on_block, residuals.rows)
    table, order, size = residuals.formed(), np.arange(len(mask)), 4 * _cached_rows(pace)
    if pace.effort is not None and pace.efforts > 1:
        order = np.argsort(pace.effort(mask).astype(np.int8), stable=True)
    parts = [
        function(shared, table.take(rows, axis=0), mask.take(rows, axis=0))
        for rows in np.split(order, range(size, len(order), size))
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks).take(places, axis=0), *parts)
