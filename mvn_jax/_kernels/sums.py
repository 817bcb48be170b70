"""Any function of residuals, row by row or summed, in blocks that stay in a core's cache.

The gradient of a sum is added up in the same pass as its value, so nothing is kept per row.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from mvn_jax._kernels.blocks import (
    BlockFunction,
    accelerator_rows,
    by_platform,
    over_blocks,
    over_shards,
    row_count,
)
from mvn_jax._kernels.forms import Block, Form
from mvn_jax._kernels.forms import count_by_row as count_by_row
from mvn_jax._kernels.gradients import joined, value_and_gradient, with_gradient
from mvn_jax._kernels.weights import without_void_rows
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.threads import by_blocks
from mvn_jax._runtime.types import Array, PyTree, Scalar

RowFunction = Callable[[Any, Array, Array | None], PyTree]  # of a form, residuals and their mask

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

    def split(self) -> tuple[Any, Any]:
        """The fields with an entry for each row, and the others."""
        own = (True, self.mean.ndim == 2, np.ndim(self.fine) == 2, True, True, False)  # type: ignore[arg-type]
        pairs = [(x, None) if is_own else (None, x) for x, is_own in zip(self, own, strict=True)]
        per_row, shared = zip(*pairs, strict=True)
        return Residuals(*per_row), Residuals(*shared)

    def each_part(self, function: Callable[[Array], Array]) -> "Residuals":
        """Apply `function` to the arrays that have columns."""
        rows, mean, fine, mask = jax.tree.map(
            function, (self.rows, self.mean, self.fine, self.mask)
        )
        return Residuals(rows, mean, fine, self.weights, mask, self.used)

    def columns(self, chosen: slice | np.ndarray) -> "Residuals":
        """By `lax`, as plain indexing warns about more rows than an int32 counts."""
        if isinstance(chosen, np.ndarray):
            return self.each_part(lambda part: jnp.take(part, chosen, axis=-1, mode="clip"))
        return self.each_part(
            lambda part: lax.slice_in_dim(part, chosen.start, chosen.stop, axis=-1)
        )

    def without(self, skip: Any) -> "Residuals":
        """With residuals of zero in the first `skip` rows."""
        if skip is None:
            return self
        kept = jnp.arange(len(self.rows), dtype=np.int32)[:, None] >= skip
        mask = jnp.broadcast_to(kept, self.rows.shape) if self.mask is None else kept & self.mask
        return self._replace(mask=mask)

    def kept_weights(self, skip: Any) -> Array | None:
        """The weights, and zero for the first `skip` rows."""
        if skip is None:
            return self.weights
        weights = jnp.ones((), self.mean.dtype) if self.weights is None else self.weights
        return jnp.where(jnp.arange(len(self.rows), dtype=np.int32) >= skip, weights, 0)


def each_row(function: RowFunction, form: Form, residuals: Residuals) -> PyTree:
    if namespace(form, residuals) is np:
        return form.run(functools.partial(_each_host_row, function, residuals))

    def on_block(block: Residuals, shared: Any, _: Any) -> PyTree:
        block = joined(block, shared[0])
        return None, function(shared[1], block.formed(), block.mask)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # keeps nothing but the arguments
    def run(form: Form, per_row: Residuals, common: Residuals) -> PyTree:
        return form.run(lambda form: _pass(on_block, per_row, common, form, is_sorted=False)[1])

    return run(form, *residuals.split())


def total(
    formula: Callable[..., Array], form: Form, residuals: Residuals, is_sorted: bool
) -> Array:
    """`formula` of the form's sums over all rows, each counted as often as its weight says."""

    def block_total(skip: Any, own: Residuals, common: Residuals, form: Form) -> Array:
        rows = joined(own, common)
        shift = jnp.zeros(rows.mean.shape[-1], rows.mean.dtype)
        if common.mean is not None:
            centre = constant(common.mean)
            rows = rows._replace(mean=centre)
            shift = jnp.where(jnp.isfinite(centre), common.mean - centre, 0)
        table, weights = rows.without(skip).formed(), rows.kept_weights(skip)
        kinds = rows.weights is not None, common.used is not None
        return formula(*form.summed(Block(table, shift, weights, rows.mask, *kinds)))

    @with_gradient
    def evaluate(moving: PyTree, per_row: Residuals, common: Residuals, form: Form) -> PyTree:
        def on_block(block: Residuals, shared: PyTree, skip: Any) -> PyTree:
            function = functools.partial(block_total, skip)
            value, (own, *others) = value_and_gradient(function, moving, block, *shared)
            return (value, others), own

        (value, others), own = _pass(on_block, per_row, common, form, is_sorted)
        return value, (own, *others)

    return form.run(functools.partial(evaluate, *residuals.split()))


def _pass(
    function: BlockFunction, per_row: Residuals, common: Residuals, form: Form, is_sorted: bool
) -> tuple[PyTree, PyTree]:
    """Add up and join `function(block, (common, form), skip)`."""

    def on_shard(shard: Residuals, shared: PyTree) -> PyTree:
        n = shard.rows.shape[0]
        used = shared[0].used if n == row_count(per_row) else None

        def run(on_cpu: bool) -> PyTree:
            if jax.export.is_symbolic_dim(n):
                return function(shard, shared, None)
            limit, chunk = _cached_rows(form), _SORTED_BLOCKS * _cached_rows(form)
            if not on_cpu:
                limit = accelerator_rows(shard.rows, _row_bytes(form, joined(shard, common)))
                chunk = limit * _SORTED_LARGE_BLOCKS
            if is_sorted or form.efforts == 1 or n <= 2 * limit:
                return over_blocks(function, shard, shared, limit, used)
            on_chunk = functools.partial(_in_order_of_effort, function, limit)
            return over_blocks(on_chunk, shard, shared, chunk, used)

        return by_platform(run, shard.rows)

    return over_shards(on_shard, per_row, (common, form))


def _in_order_of_effort(
    function: BlockFunction, limit: int, chunk: Residuals, shared: PyTree, skip: Any
) -> tuple[PyTree, PyTree]:
    """A counting sort. The rows to skip stay in front."""
    form, index = shared[1], jnp.arange(len(chunk.rows), dtype=np.int32)
    skipped = 0 if skip is None else skip
    effort = jnp.where(index < skipped, 0, form.effort(chunk.mask))
    members = effort == np.arange(form.efforts)[:, None]
    ranks = members.ravel().cumsum(dtype=np.int32).reshape(members.shape)
    places = (members * ranks).sum(axis=0, dtype=np.int32) - 1
    order = jnp.zeros_like(index).at[places].set(index, unique_indices=True)

    def on_block(positions: Array, both: PyTree, skip: Any) -> PyTree:
        (chunk, order, skipped), shared = both
        block = jax.tree.map(lambda array: array[order[positions]], chunk)
        return function(
            block, shared, jnp.maximum(0 if skip is None else skip, skipped - positions[0])
        )

    sums, values = over_blocks(on_block, index, ((chunk, order, skipped), shared), limit)
    return sums, jax.tree.map(lambda array: array[places], values)


def _row_bytes(form: Form, residuals: Residuals) -> int:
    """A gradient holds about as many numbers again."""
    return 2 * form.values_per_row * residuals.mean.dtype.itemsize


def _cached_rows(form: Form) -> int:
    return max(1, min(_MOST_VALUES // form.values_per_row, form.cached_rows))


def _each_host_row(function: RowFunction, residuals: Residuals, form: Form) -> PyTree:
    (per_row, common), mask = residuals.split(), residuals.mask

    def on_block(rows: slice) -> PyTree:
        block = joined(jax.tree.map(operator.itemgetter(rows), per_row), common)
        return function(form, block.formed(), None)

    if mask is None:
        return by_blocks(on_block, residuals.rows)
    table, order, size = residuals.formed(), np.arange(len(mask)), 4 * _cached_rows(form)
    if form.efforts > 1:
        order = np.argsort(form.effort(mask).astype(np.int8), stable=True)
    parts = [
        function(form, table.take(rows, axis=0), mask.take(rows, axis=0))
        for rows in np.split(order, range(size, len(order), size))
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks).take(places, axis=0), *parts)
