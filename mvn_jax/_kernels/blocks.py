"""Run a function over blocks of rows, on whichever devices hold them.

`per_row` is a pytree of arrays with one entry for each row, and `shared` one that all rows share.
A function of both gives a pair: something to add up, and something to join row by row.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from mvn_jax._kernels.gradients import joined, unopened
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree

ShardFunction = Callable[[PyTree, PyTree], PyTree]
BlockFunction = Callable[[PyTree, PyTree, Array | None], tuple[PyTree, PyTree]]

# Past so many blocks, the rounding of a running sum starts to show.
_PLAIN_SUM_BLOCKS = {"float32": 64, "float64": 4096}
# A program for up to so many values is not traced for an accelerator unless the machine has one.
_ACCELERATOR_VALUES = 2**24
# There, a pass may use this share of the rows' bytes, or so many bytes, whichever is more.
_ACCELERATOR_SHARE = 1 / 4
_ACCELERATOR_BYTES = 10**9


def over_blocks(
    function: BlockFunction, per_row: PyTree, shared: PyTree, limit: int, used: Array | None = None
) -> tuple[PyTree, PyTree]:
    """Apply `function(block, shared, skip)` to one device's rows, about `limit` at a time.

    The last block overlaps the one before it, so that one shape serves any n: `skip` is None, or
    how many of the block's first rows that other block takes care of. Given `used`, blocks that lie
    wholly after that many rows are left out.
    """
    n = row_count(per_row)
    count, size = _split(n, limit)
    if count == 1:
        return function(per_row, shared, None)
    return unopened(functools.partial(_loop, function, count, size))(per_row, shared, used)


def _loop(
    function: BlockFunction,
    count: int,
    size: int,
    per_row: PyTree,
    shared: PyTree,
    used: Array | None,
) -> tuple[PyTree, PyTree]:
    n = row_count(per_row)
    needed = count if used is None else jnp.clip(-(-used // size), 1, count)
    function = jax.jit(function, inline=True)  # traced for its shapes, the loop finds it cached

    def on_block(index: Array | int) -> tuple[Array, PyTree, PyTree]:
        start, skip, block = _block(per_row, size, index)
        sums, values = function(block, shared, skip)
        if skip is not None:
            values = jax.tree.map(
                lambda part: jnp.where(jnp.arange(size) < skip, 0, part.T).T, values
            )
        return start, sums, values

    def add(turn: Array, carry: PyTree) -> PyTree:
        total, lost, joined = carry
        start, term, values = on_block(turn)
        joined = jax.tree.map(functools.partial(_add_rows, start), joined, values)
        if lost is None:
            return jax.tree.map(jnp.add, total, term), None, joined
        term = jax.tree.map(jnp.add, term, lost)  # Kahan's compensated sum
        new_total = jax.tree.map(jnp.add, total, term)
        return new_total, jax.tree.map(_rounding_lost, total, term, new_total), joined

    _, sums, values = jax.eval_shape(on_block, 0)
    zeros = jax.tree.map(jnp.zeros_like, sums)
    joined = jax.tree.map(lambda part: jnp.zeros((n, *part.shape[1:]), part.dtype), values)
    compensated = any(count > _PLAIN_SUM_BLOCKS[part.dtype.name] for part in jax.tree.leaves(sums))
    start = (zeros, zeros if compensated else None, joined)
    total, _, joined = control.fori_loop(needed, jax.checkpoint(add, prevent_cse=False), start)
    return total, joined


def absorb_blocks(
    table_of: Callable[[PyTree, Array | None], Array],
    shorten: Callable[[Array], Array],
    per_row: PyTree,
    limit: int,
) -> Array:
    """`shorten` of the rows of `table_of(block, skip)` for all blocks, in constant memory.

    `shorten` turns rows into a few that stand for them. Each block is shortened by itself, those
    are absorbed in groups, and then the groups, so that no long chain piles up rounding errors.
    """
    count, size = _split(row_count(per_row), limit)
    if count == 1:
        return shorten(table_of(per_row, None))
    per_group = math.isqrt(count - 1) + 1

    def short(index: Array | int) -> Array:
        _, skip, block = _block(per_row, size, index)
        return shorten(table_of(block, skip))

    def absorbed(length: Array | int, part: Callable[[Array], Array]) -> Array:
        nothing: Array = jnp.zeros_like(jax.eval_shape(short, 0))
        return control.fori_loop(
            length, lambda turn, so_far: shorten(jnp.concatenate([so_far, part(turn)])), nothing
        )

    def group(index: Array) -> Array:
        first = index * per_group
        return absorbed(jnp.minimum(per_group, count - first), lambda turn: short(first + turn))

    return absorbed(-(-count // per_group), group)


def _block(per_row: PyTree, size: int, index: Array | int) -> tuple[Array, Array | None, PyTree]:
    """Where it starts, how many of its rows belong to the block before, and its rows."""
    n = row_count(per_row)
    place = _index_type(n)
    wanted = jnp.asarray(index, place) * place(size)
    start = jnp.minimum(wanted, place(n - size))
    skip = None if n % size == 0 else (wanted - start).astype(jnp.int32)
    return start, skip, jax.tree.map(functools.partial(_rows_at, start, size), per_row)


def accelerator_rows(rows: Array, row_bytes: float) -> int:
    """How many rows an accelerator takes at once, if it needs so many bytes for each."""
    if jax.export.is_symbolic_dim(rows.size):
        return rows.shape[0]
    allowed = max(_ACCELERATOR_SHARE * rows.size * rows.dtype.itemsize, _ACCELERATOR_BYTES)
    return max(1, int(0.97 * allowed / row_bytes))  # blocks are rounded up to whole lanes


def by_platform(run: Callable[[bool], PyTree], rows: Array) -> PyTree:
    """`run(on_cpu)`, for the platform that the program is compiled for."""
    if jax.export.is_symbolic_dim(rows.size):
        return run(False)
    if rows.size <= _ACCELERATOR_VALUES and jax.default_backend() == "cpu":
        return run(True)
    return lax.platform_dependent(cpu=lambda: run(True), default=lambda: run(False))


def members_in_turn(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Under `vmap` a CPU takes one member at a time, with its own caches, branches and loops."""
    batchable = jax.custom_batching.custom_vmap(lambda *arguments: function(*arguments))

    @batchable.def_vmap
    @plain_rules
    def rule(size: int, batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        def run(on_cpu: bool) -> PyTree:
            if on_cpu and not control.is_sharded(arguments):
                return over_members(batchable, batched, arguments, in_turn=True)
            return over_members(function, batched, arguments)

        results = by_platform(run, max(jax.tree.leaves(arguments), key=jnp.size))
        return results, jax.tree.map(lambda _: True, results)

    return batchable


def matrices_in_turn(function: Callable[[Array], PyTree]) -> Callable[[Array], PyTree]:
    """For a LAPACK call on one matrix. On a CPU, batches of those can deadlock each other."""
    batchable = jax.custom_batching.custom_vmap(function)

    def in_turn(matrices: Array, _: None = None) -> PyTree:
        return lax.map(batchable, matrices)

    @batchable.def_vmap
    def rule(size: int, batched: PyTree, matrices: Array) -> tuple[PyTree, PyTree]:
        def run(on_cpu: bool) -> PyTree:
            if not on_cpu:
                return jax.vmap(function)(matrices)
            is_split = jax.typeof(matrices).sharding.spec[0] is not None  # along an Explicit axis
            return map_shards(in_turn, matrices, None) if is_split else in_turn(matrices)

        results = by_platform(run, matrices)
        return results, jax.tree.map(lambda _: True, results)

    return batchable


def over_members(
    function: Callable[..., PyTree], batched: PyTree, arguments: PyTree, in_turn: bool = False
) -> PyTree:
    """For a batching rule: `function` of each member, by `vmap` unless `in_turn`."""
    mapped = jax.tree.map(lambda leaf, flag: leaf if flag else None, arguments, tuple(batched))

    def of_member(member: PyTree) -> PyTree:
        return function(*joined(member, arguments))

    return lax.map(of_member, mapped) if in_turn else jax.vmap(of_member)(mapped)


def over_shards(function: ShardFunction, per_row: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
    """Apply `function(shard, shared)` to each device's rows. Only the sums cross devices."""

    def with_shard_axis(shard: PyTree, shared: PyTree) -> PyTree:
        sums, values = function(*control.varying_like((shard, shared), ()))
        return jax.tree.map(lambda leaf: leaf[None], sums), values

    sums, values = map_shards(with_shard_axis, per_row, shared)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), sums), values


def sum_shards(function: ShardFunction, per_row: PyTree, shared: PyTree) -> PyTree:
    return over_shards(lambda *arguments: (function(*arguments), None), per_row, shared)[0]


def map_shards(function: ShardFunction, per_row: PyTree, shared: PyTree) -> PyTree:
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


def on_every_device(array: Array) -> Array:
    """A small result of `map_shards`, whole. Along Auto axes the compiler sees to that."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.reshard(array, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else array


def exceeds(size: int, limit: int) -> bool:
    """A symbolic size counts as small, which leads to the plainest program."""
    return not jax.export.is_symbolic_dim(size) and size > limit


def row_count(per_row: PyTree) -> int:
    return jax.tree.leaves(per_row)[0].shape[0]


def _split(n: int, limit: int) -> tuple[int, int]:
    """The number and the size of equal blocks that cover n rows."""
    if not isinstance(n, int):  # symbolic
        return 1, n
    count = max(1, -(-n // limit))
    size = -(-n // count)
    if count > 1:  # whole vector registers, and on a GPU whole lanes that XLA does not pad
        about_a_256th = 2 ** (size // 256).bit_length()  # of a block, as a power of two
        multiple = max(math.gcd(limit, 256), about_a_256th)
        size = -(-size // multiple) * multiple
        count = -(-n // size)
    return count, size


def _rows_at(start: Array, size: int, array: Array) -> Array:
    if array.dtype == jnp.bfloat16:  # or a CPU would convert the whole of it before the loop
        array, start = lax.optimization_barrier((array, start))
    return lax.dynamic_slice_in_dim(array, start, size)


def _add_rows(start: Array, whole: Array, part: Array) -> Array:
    """Overwriting them would cost reverse mode a copy of the whole for each block."""
    axes = lax.ScatterDimensionNumbers(tuple(range(part.ndim)), (), (0,))
    return lax.scatter_add(
        whole, start[None], part, axes, unique_indices=True, mode="promise_in_bounds"
    )


def _index_type(n: int) -> type[np.unsignedinteger]:
    """Unsigned, which takes twice the rows and spares a check for negative places."""
    if n < 2**32 - 2**28:  # the last block may start past the end
        return np.uint32
    if jax.dtypes.canonicalize_dtype(np.uint64) != np.uint64:
        raise ValueError(f"{n:,} rows on one device need 64-bit indices: set jax_enable_x64")
    return np.uint64


def _rounding_lost(total: Array, term: Array, new_total: Array) -> Array:
    return jnp.where(jnp.isfinite(new_total), term - (new_total - total), 0)
