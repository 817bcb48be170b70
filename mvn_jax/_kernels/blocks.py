"""Run a function over blocks of rows, on whichever devices hold them.

`per_row` is a pytree of arrays with one entry for each row, and `shared` one that all rows share.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from mvn_jax._kernels import control
from mvn_jax._types import PyTree

BlockFunction = Callable[[PyTree, PyTree], PyTree]

# Past this many blocks the rounding of a running sum starts to show in float32.
_PLAIN_SUM_BLOCKS = 64


def over_blocks(
    function: Callable[[PyTree, PyTree, Any], tuple[PyTree, PyTree]],
    per_row: PyTree,
    shared: PyTree,
    limit: int,
    used: Any = None,
) -> tuple[PyTree, PyTree]:
    """Add up the first result of `function(block, shared, skip)`, and join its second by row.

    A block has at most `limit` rows. The last overlaps the one before it, so that one shape serves
    any n: `skip` is None, or how many of the block's first rows that other block takes care of.
    Given `used`, blocks that lie wholly after that many rows are left out.
    """

    def on_shard(shard: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
        n = row_count(shard)
        count, size = _split(n, limit)
        if count == 1:
            return function(shard, shared, None)
        needed = count
        if used is not None and n == row_count(per_row):
            needed = jnp.clip(-(-used // size), 1, count)

        def on_block(index: Any) -> tuple[Any, PyTree, PyTree]:
            start = jnp.minimum(index * size, n - size)
            skip = None if count * size == n else (index * size - start).astype(jnp.int32)
            block = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), shard)
            return start, *function(block, shared, skip)

        def add(turn: Array, carry: PyTree) -> PyTree:
            total, lost, joined = carry
            # From the end, so that what a block wrote for its skipped rows is overwritten.
            start, term, values = on_block(needed - 1 - turn)
            joined = jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
                joined,
                values,
            )
            if lost is None:
                return jax.tree.map(jnp.add, total, term), None, joined
            term = jax.tree.map(jnp.add, term, lost)  # Kahan's compensated sum
            new_total = jax.tree.map(jnp.add, total, term)
            return new_total, jax.tree.map(_rounding_lost, total, term, new_total), joined

        _, sums, values = jax.eval_shape(on_block, 0)
        zeros = jax.tree.map(jnp.zeros_like, sums)
        joined = jax.tree.map(lambda part: jnp.zeros((n, *part.shape[1:]), part.dtype), values)
        start = (zeros, zeros if count > _PLAIN_SUM_BLOCKS else None, joined)
        return control.fori_loop(needed, jax.checkpoint(add, prevent_cse=False), start)[::2]

    def with_shard_axis(shard: PyTree, shared: PyTree) -> PyTree:
        # Once `function` is traced for its shapes, the loop finds it in this cache.
        sums, values = on_shard(*control.varying_like((shard, shared), ()))
        return jax.tree.map(lambda leaf: leaf[None], sums), values

    function = jax.jit(function, inline=True)
    sums, values = map_shards(with_shard_axis, per_row, shared)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), sums), values


def sum_blocks(function: BlockFunction, per_row: PyTree, shared: PyTree, limit: int) -> PyTree:
    """The sum of `function((*block, skip), shared)`."""
    return over_blocks(
        lambda block, shared, skip: (function((*block, skip), shared), None), per_row, shared, limit
    )[0]


def map_blocks(function: BlockFunction, per_row: PyTree, shared: PyTree, limit: int) -> PyTree:
    """The results of `function(block, shared)` for each row."""
    return over_blocks(
        lambda block, shared, _: (None, function(block, shared)), per_row, shared, limit
    )[1]


def sum_shards(function: BlockFunction, per_row: PyTree, shared: PyTree) -> PyTree:
    """Add up `function` over each device's rows. Only its results cross devices."""

    def with_shard_axis(per_row: PyTree, shared: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[None], function(per_row, shared))

    return jax.tree.map(lambda leaf: leaf.sum(axis=0), map_shards(with_shard_axis, per_row, shared))


def map_shards(function: BlockFunction, per_row: PyTree, shared: PyTree) -> PyTree:
    """Apply `function` to each device's rows, and join its results along their first axis."""
    sharding = jax.typeof(jax.tree.leaves(per_row)[0]).sharding
    mesh = sharding.mesh
    if sharding.spec and sharding.spec[0] is not None:  # an Explicit axis: the type names it
        specs = (PartitionSpec(sharding.spec[0]), PartitionSpec())
        axes = frozenset(jax.tree.leaves(sharding.spec[0]))
        arguments = jax.reshard((per_row, shared), tuple(NamedSharding(mesh, s) for s in specs))
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=specs,
            out_specs=specs[0],
            axis_names=axes,
            check_vma=False,
        )(*arguments)

    # A traced array does not say which Auto axes split its rows. A leading axis with one entry
    # per device is compatible with all of them, and the compiler partitions along it.
    n, devices = row_count(per_row), math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    shards = 1 if jax.export.is_symbolic_dim(n) else math.gcd(n, devices)
    if shards == 1:
        return function(per_row, shared)
    split = jax.tree.map(lambda a: a.reshape(shards, n // shards, *a.shape[1:]), per_row)
    # With a copy of `shared` each, no batching rule merges the shards into one operand.
    results = jax.vmap(function)(split, jax.tree.map(lambda a: lax.broadcast(a, (shards,)), shared))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), results)


def row_count(per_row: PyTree) -> int:
    return jax.tree.leaves(per_row)[0].shape[0]


def _split(n: int, limit: int) -> tuple[int, int]:
    """The number and the size of equal blocks that cover n rows."""
    if jax.export.is_symbolic_dim(n):
        return 1, n
    count = max(1, -(-n // limit))
    size = -(-n // count)
    if count > 1:
        size = min(limit, -(-size // 256) * 256)  # whole vector registers and whole GPU lanes
        count = -(-n // size)
    return count, size


def _rounding_lost(total: Array, term: Array, new_total: Array) -> Array:
    return jnp.where(jnp.isfinite(new_total), term - (new_total - total), 0)
