"""Helpers for derivative rules, in which None stands for what does not change."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mvn_jax._runtime.modes import plain_rules
from mvn_jax._runtime.types import Array, PyTree


def with_gradient(evaluate: Callable[..., tuple[Array, PyTree]]) -> Callable[..., Array]:
    """A function of pytrees, from `evaluate(moving, *arguments)`, which gives value and gradient.

    `moving` is like the arguments, with None where no gradient is wanted, and the gradient may be
    None there too. Higher derivatives are those of `evaluate`, so it must not stop any.
    """
    evaluate = plain_rules(evaluate)

    @jax.custom_jvp
    def function(arguments: PyTree) -> Array:
        return evaluate(jax.tree.map(lambda _: None, arguments), *arguments)[0]

    @functools.partial(function.defjvp, symbolic_zeros=True)
    @plain_rules
    def rule(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        tangents = nonzero(*tangents)
        value, gradient = evaluate(jax.tree.map(lambda _: True, tangents), *primals[0])

        def product(slope: Array | None, tangent: Array | None) -> Array | None:
            return None if slope is None or tangent is None else (slope * tangent).sum()

        products = jax.tree.map(product, gradient, tangents, is_leaf=_is_none)
        return value, sum(jax.tree.leaves(products), jnp.zeros_like(value)).astype(value.dtype)

    return lambda *arguments: function(arguments)


def value_and_gradient(
    function: Callable[..., Array], moving: PyTree, *arguments: PyTree
) -> tuple[Array, PyTree]:
    """By autodiff, in the leaves that are not None in `moving`."""
    moved = _where_moving(arguments, moving)
    return jax.value_and_grad(lambda moved: function(*joined(moved, arguments)))(moved)


def unopened(
    function: Callable[..., PyTree], differentiable: Callable[..., PyTree] | None = None
) -> Callable[..., PyTree]:
    """The same function, which autodiff does not look into unless it has to.

    It would take what is constant out of a loop, down to a block of zeros to be read each time.
    Its derivatives are those of `differentiable`, if that is given.
    """
    closed = jax.custom_jvp(lambda arguments: function(*arguments))

    @functools.partial(closed.defjvp, symbolic_zeros=True)
    @plain_rules
    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        (arguments,), tangents = primals, nonzero(*tangents)
        moved = _where_moving(arguments, tangents)
        return jax.jvp(
            lambda moved: (differentiable or function)(*joined(moved, arguments)),
            [moved],
            [tangents],
        )

    return lambda *arguments: closed(arguments)


def nonzero(tangents: PyTree) -> PyTree:
    """With None for those that are known to be zero."""
    return jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)


def joined(some: PyTree, others: PyTree) -> PyTree:
    """`some`, with what is None in it taken from `others`."""
    return jax.tree.map(lambda a, b: b if a is None else a, some, others, is_leaf=_is_none)


def _where_moving(arguments: PyTree, moving: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, moves: None if moves is None else leaf, arguments, moving)


def _is_none(node: object) -> bool:
    return node is None
