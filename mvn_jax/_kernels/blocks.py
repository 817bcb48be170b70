"""Run a function over blocks of rows, on whichever devices hold them.

`function(blocks, shared)` gets a tuple with one block of each per-row array (None stays None),
and a pytree that all rows share.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from mvn_jax._kernels.linalg import PyTree

PerRow = tuple[Any, ...]
BlockFunction = Callable[[PerRow, PyTree], PyTree]

# Past this many blocks the rounding of a running sum starts to show in float32.
_PLAIN_SUM_BLOCKS = 64


def sum_blocks(function: BlockFunction, per_row: PerRow, shared: PyTree, limit: int) -> PyTree:
    """Add up `function` over blocks of at most `limit` rows.

    The last block overlaps the one before it, so that one shape serves any n. `blocks` gets a
    last entry for that: None, or how many of its first rows have been counted already.
    """

    def sum_shard(per_row: PerRow, shared: PyTree) -> PyTree:
        n = len(per_row[0])
        count, size = _split(n, limit)
        if count == 1:
            return function((*per_row, None), shared)

        def block_sum(index: Any) -> PyTree:
            start = jnp.minimum(index * size, n - size)
            skip = None if count * size == n else (index * size - start).astype(jnp.int32)
            return function((*_take(per_row, start, size), skip), shared)

        def add(index: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            total, lost = carry
            if count <= _PLAIN_SUM_BLOCKS:
                return jax.tree.map(jnp.add, total, block_sum(index)), lost
            term = jax.tree.map(jnp.add, block_sum(index), lost)  # Kahan's compensated sum
            new_total = jax.tree.map(jnp.add, total, term)
            return new_total, jax.tree.map(_rounding_lost, total, term, new_total)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block_sum, 0))
        return lax.fori_loop(0, count, jax.checkpoint(add, prevent_cse=False), (zeros, zeros))[0]

    return sum_shards(sum_shard, per_row, shared)


def map_blocks(function: BlockFunction, per_row: PerRow, shared: PyTree, limit: int) -> Array:
    """One value per row, from `function` on blocks of at most `limit` rows."""

    def map_shard(per_row: PerRow, shared: PyTree) -> Array:
        n = len(per_row[0])
        count, size = _split(n, limit)
        if count == 1:
            return function(per_row, shared)

        def write(index: Array, values: Array) -> Array:
            start = jnp.minimum(index * size, n - size)
            block = function(_take(per_row, start, size), shared)
            return lax.dynamic_update_slice_in_dim(values, block, start, axis=0)

        return lax.fori_loop(0, count, write, jnp.zeros_like(per_row[0][:, 0]))

    return map_shards(map_shard, per_row, shared)


def sum_shards(function: BlockFunction, per_row: PerRow, shared: PyTree) -> PyTree:
    """Add up `function` over each device's rows. Only its results cross devices."""

    def with_shard_axis(per_row: PerRow, shared: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[None], function(per_row, shared))

    return jax.tree.map(lambda leaf: leaf.sum(axis=0), map_shards(with_shard_axis, per_row, shared))


def map_shards(function: BlockFunction, per_row: PerRow, shared: PyTree) -> PyTree:
    """Apply `function` to each device's rows, and join its results along their first axis."""
    sharding = jax.typeof(per_row[0]).sharding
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
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    shards = math.gcd(len(per_row[0]), devices)
    if shards == 1:
        return function(per_row, shared)
    split = jax.tree.map(lambda a: a.reshape(shards, len(a) // shards, *a.shape[1:]), per_row)
    # With a copy of `shared` each, no batching rule merges the shards into one operand.
    results = jax.vmap(function)(split, jax.tree.map(lambda a: lax.broadcast(a, (shards,)), shared))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), results)


def _split(n: int, limit: int) -> tuple[int, int]:
    """The number and the size of equal blocks that cover n rows."""
    count = max(1, -(-n // limit))
    size = -(-n // count)
    if count > 1:
        size = min(limit, -(-size // 256) * 256)  # whole vector registers and whole GPU lanes
        count = -(-n // size)
    return count, size


def _take(per_row: PerRow, start: Array, size: int) -> PerRow:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), per_row)


def _rounding_lost(total: Array, term: Array, new_total: Array) -> Array:
    return jnp.where(jnp.isfinite(new_total), term - (new_total - total), 0)
