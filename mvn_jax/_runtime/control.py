"""Control flow that works under every transformation.

Inside `shard_map` the type of a value says along which axes it varies, and JAX wants the carry of
a loop, or the branches of a choice, to agree on that. These wrappers see to it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.types import Array, PyTree, Scalar

Result = TypeVar("Result")
State = TypeVar("State")


def host_or_jax(
    function: Callable[..., Result], *arguments: PyTree, key: jax.Array | None = None
) -> Result:
    """NumPy arguments give float64 NumPy results, even if `function` computes in JAX on the way.

    A random `key` that it draws with does not count as an argument, unless it is traced.
    """
    function = plain_rules(function)
    if namespace(arguments) is not np or is_traced(key):
        return function(*arguments)
    with placement.host_float64():
        return placement.to_host(function(*arguments))


def beside_rows(
    function: Callable[..., Result], rows: Array, *others: PyTree, key: jax.Array | None = None
) -> Result:
    """`function(rows, *others)`, whose results have an entry for each row and lie where those do.

    Rows in the host's memory are worked on by NumPy in float64, which compiles nothing.
    """
    if is_traced((rows, others, key)) or (is_staging() and isinstance(rows, jax.Array)):
        return function(rows, *others)
    if not isinstance(rows, jax.Array):
        return host_or_jax(function, np.asarray(rows, np.float64), *placement.to_host(others))
    if placement.is_in_host_memory(rows):
        results = beside_rows(function, np.asarray(rows), *others)
    else:
        results = function(rows, *others)
    home = placement.Home.of(rows)
    return placement.send_home(results, home._replace(sharding=home.sharding and rows.sharding))


def repeat(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """A while loop: Python's when eager, which compiles only what it meets, and else `lax`'s."""
    if is_staging():
        return while_loop(condition, lambda state: cast_like(body(state), state), state)
    while condition(state):
        state = body(state)
    return state


def when(condition: Scalar, body: Callable[[State], State], state: State) -> State:
    """`body(state)` if the condition holds. A `vmap` skips it if no member needs it."""
    return repeat(lambda pair: pair[0], lambda pair: (False, body(pair[1])), (condition, state))[1]


def each(function: Callable[[Any], PyTree], items: Any) -> PyTree:
    """The stacked results for each of `items`, by Python's loop when eager."""
    if is_staging():
        return lax.map(function, items)
    return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *map(function, items))


def collect(function: Callable[[Any], PyTree], wanted: Callable[..., Any], most: int) -> Any:
    """The stacked results for 0, 1, ..., and their count.

    After each, `wanted(index, result, first result)` may raise that count, up to `most`. Under a
    transformation the stack has `most` entries, and the first fills the unused ones.
    """
    if most == 1 or not is_staging():
        results: list[PyTree] = []
        count = 1
        while (index := len(results)) < count:
            results.append(function(index))
            count = most == 1 or min(max(count, int(wanted(index, results[-1], results[0]))), most)
        return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *results), int(count)

    def add(state: Any) -> Any:
        index, count, stack = state
        result = function(index)
        fills = (jnp.arange(most) == index) | (index == 0)
        stack = jax.vmap(lambda fill, old: choose(fill, result, old))(fills, stack)
        return index + 1, jnp.clip(wanted(index, result, pick(stack, 0)), count, most), stack

    function = jax.jit(function)  # so that it is traced only once
    index, shapes = jnp.int32(0), jax.eval_shape(function, jnp.int32(0))
    blank = jax.tree.map(lambda part: jnp.zeros((most, *part.shape), part.dtype), shapes)
    return repeat(lambda state: state[0] < state[1], add, (index, index + 1, blank))[:0:-1]


def pick(stack: State, index: Any) -> State:
    return jax.tree.map(lambda leaf: namespace(leaf, index).asarray(leaf)[index], stack)


def choose(condition: Scalar, chosen: State, otherwise: State) -> State:
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return chosen if condition else otherwise


def while_loop(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    return lax.while_loop(
        condition, lambda old: varying_like(body(old), old), _settled(body, state)
    )


def fori_loop(count: Any, body: Callable[[Any, State], State], state: State) -> State:
    state = _settled(lambda state: body(0, state), state)
    return lax.fori_loop(0, count, lambda turn, old: varying_like(body(turn, old), old), state)


def counted_loop(count: int, body: Callable[[int, State], State], state: State) -> State:
    """`body(turn, state)` so many times: by Python's loop for NumPy arrays, and else by `lax`'s."""
    if namespace(state) is jnp:
        return fori_loop(count, body, state)
    for turn in range(count):
        state = body(turn, state)
    return state


def switch(index: Scalar, branches: Sequence[Callable[..., Any]], *operands: PyTree) -> Any:
    if len(branches) == 1:
        return branches[0](*operands)
    if _manual_axes():
        results = [index, *(jax.eval_shape(branch, *operands) for branch in branches)]
        branches = [lambda *args, run=run: varying_like(run(*args), results) for run in branches]
    return lax.switch(index, branches, *operands)


def either(is_safe: Scalar, quick: Callable[[], State], careful: Callable[[], State]) -> State:
    """`quick()` if that is safe for every member of a batch, and else `careful()`."""
    if not isinstance(is_safe, jax.Array):
        return quick() if is_safe else careful()
    return switch(batch_max(~is_safe).astype(jnp.int32), [quick, careful])


@jax.custom_batching.custom_vmap
def batch_max(value: jax.Array) -> jax.Array:
    """The value itself or, under `vmap`, the largest of the batch.

    A `switch` on this takes one branch for the whole batch, where it would otherwise take all.
    """
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return batch_max(value.max(axis=0) if batched[0] else value), False


def is_sharded(arrays: PyTree) -> bool:
    """Whether a loop over their first axis might have to gather them from several devices."""
    return any(jax.typeof(array).sharding.mesh.size > 1 for array in jax.tree.leaves(arrays))


def varying_like(tree: State, others: PyTree) -> State:
    """`tree`, marked as varying along every `shard_map` axis that it or `others` vary along."""
    if not _manual_axes():
        return tree
    axes = frozenset().union(*map(_varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda leaf: _vary(leaf, axes), tree)


def cast_like(tree: State, model: State) -> State:
    return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), tree, model)


def _settled(body: Callable[[State], State], state: State) -> State:
    if not _manual_axes():
        return state
    return varying_like(state, jax.eval_shape(body, state))


def _manual_axes() -> tuple[Any, ...]:
    return jax.sharding.get_abstract_mesh().manual_axes


def _varying(leaf: Any) -> frozenset[Any]:
    return jax.typeof(leaf).manual_axis_type.varying


def _vary(leaf: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - _varying(leaf))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf
