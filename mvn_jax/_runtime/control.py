"""Control flow that works under every transformation.

Inside `shard_map` the type of a value says along which axes it varies, and JAX wants the carry of
a loop, or the branches of a choice, to agree on that. These wrappers see to it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mvn_jax._runtime.modes import is_staging, is_traced, namespace
from mvn_jax._runtime.types import Array, PyTree, Scalar

State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., PyTree])


def repeat(
    condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
) -> State:
    """A while loop: Python's when eager, which compiles only what it meets, and else `lax`'s."""
    if is_staging():
        return while_loop(condition, lambda state: cast_like(body(state), state), state)
    while condition(state):
        state = body(state)
    return state


def when(condition: Scalar, body: Callable[[State], State], state: State) -> State:
    """`body(state)` if the condition holds. A `vmap` skips it if no member needs it."""

    def is_due(pair: tuple[Scalar, State]) -> Scalar:
        return pair[0]

    def once(pair: tuple[Scalar, State]) -> tuple[Scalar, State]:
        return False, body(pair[1])

    _, state = repeat(is_due, once, (condition, state))
    return state


def shortcut(applies: Callable[[], Scalar]) -> bool:
    """Whether to take a way that only saves time. A trace never does: it would hold both."""
    return not is_staging() and bool(applies())


def with_rules(plain: Function, ruled: Function) -> Function:
    """One of two equal functions. `ruled` has its own rules for `vmap` or `grad`.

    An eager call has no use for those, and with `plain` its NumPy arrays stay what they are.
    """
    return ruled if is_staging() else plain


def each(function: Callable[[Array], PyTree], items: Array) -> PyTree:
    """The stacked results for each of `items`, by Python's loop when eager."""
    return lax.map(function, items) if is_staging() else _stacked([*map(function, items)])


def places(flags: Array) -> np.ndarray:
    """The indices at which `flags` may be True, which are all of them if it is traced."""
    return np.arange(len(flags)) if is_traced(flags) else np.flatnonzero(flags)


def look_up(function: Callable[[int], np.ndarray], index: Scalar, count: int) -> Array:
    """`function(index)`, which needs a known index. A traced one picks from all `count` results."""
    if is_traced(index):
        return pick(np.stack([function(place) for place in range(count)]), index)
    return function(index)


Wanted = Callable[[Scalar, PyTree, PyTree], Scalar]


def collect(
    function: Callable[[Scalar], PyTree], wanted: Wanted, most: int
) -> tuple[PyTree, Scalar]:
    """The stacked results for 0, 1, ..., and their count, which is one to begin with.

    After each, `wanted(index, result, first result)` may raise that count, up to `most`. Under a
    transformation the stack has `most` entries, and the first fills the unused ones.
    """
    if most == 1:
        return _stacked([function(0)]), 1
    if is_staging():
        return _collect_in_trace(function, wanted, most)
    results: list[PyTree] = []
    count = 1
    while len(results) < count:
        index = len(results)
        results.append(function(index))
        asked = int(wanted(index, results[index], results[0]))
        count = min(max(count, asked), most)
    return _stacked(results), count


class _Collection(NamedTuple):
    stack: PyTree
    done: Scalar
    due: Scalar


def _collect_in_trace(
    function: Callable[[Scalar], PyTree], wanted: Wanted, most: int
) -> tuple[PyTree, Scalar]:
    function = jax.jit(function)  # so that one trace gives both its shapes and the loop's body

    def add(so_far: _Collection) -> _Collection:
        index = so_far.done
        result = function(index)
        is_its_place = (jnp.arange(most) == index) | (index == 0)
        stack = jax.vmap(lambda here, old: choose(here, result, old))(is_its_place, so_far.stack)
        asked = wanted(index, result, pick(stack, 0))
        return _Collection(stack, index + 1, jnp.clip(asked, so_far.due, most))

    shapes = jax.eval_shape(function, jnp.int32(0))
    blank = jax.tree.map(lambda part: jnp.zeros((most, *part.shape), part.dtype), shapes)
    empty = _Collection(blank, done=jnp.int32(0), due=jnp.int32(1))
    whole = repeat(lambda so_far: so_far.done < so_far.due, add, empty)
    return whole.stack, whole.done


def _stacked(results: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *results)


def pick(stack: State, index: Scalar) -> State:
    return jax.tree.map(lambda leaf: namespace(leaf, index).asarray(leaf)[index], stack)


def choose(condition: Scalar, chosen: State, otherwise: State) -> State:
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return chosen if condition else otherwise


def while_loop(
    condition: Callable[[State], Scalar], body: Callable[[State], State], state: State
) -> State:
    return lax.while_loop(
        condition, lambda old: varying_like(body(old), old), _settled(body, state)
    )


def fori_loop(count: Scalar, body: Callable[[Scalar, State], State], state: State) -> State:
    state = _settled(lambda state: body(0, state), state)
    return lax.fori_loop(0, count, lambda turn, old: varying_like(body(turn, old), old), state)


def counted_loop(count: int, body: Callable[[int, State], State], state: State) -> State:
    """`body(turn, state)` so many times: by Python's loop for NumPy arrays, and else by `lax`'s."""
    if namespace(state) is jnp:
        return fori_loop(count, body, state)
    for turn in range(count):
        state = body(turn, state)
    return state


def switch(index: Scalar, branches: Sequence[Callable[..., PyTree]], *operands: PyTree) -> PyTree:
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


def _manual_axes() -> tuple[Hashable, ...]:
    return jax.sharding.get_abstract_mesh().manual_axes


def _varying(leaf: Array) -> frozenset[Hashable]:
    return jax.typeof(leaf).manual_axis_type.varying


def _vary(leaf: Array, axes: frozenset[Hashable]) -> Array:
    missing = tuple(axes - _varying(leaf))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf
