"""How the loop speaks to an optax transformation, whatever that asks for and keeps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from mvn_jax._runtime.types import PyTree, Scalar

# Transformations that do not take one gradient to one step, by the class of their state.
_OTHER_PROTOCOLS = {
    optax.LookaheadState: "optax.lookahead needs two sets of parameters, fast and slow",
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "a differentially private optimizer needs a gradient for each row"
    ),
}


class OtherProtocolError(ValueError):
    """The optimizer does not take one gradient to one step."""


def initial_state(transformation: optax.GradientTransformation, params: PyTree) -> PyTree:
    state = transformation.init(params)
    for kind, needs in _OTHER_PROTOCOLS.items():
        if holds(state, kind):
            raise OtherProtocolError(
                f"{needs}, but here an optimizer gets one set of parameters and one gradient. "
                "Run it in a loop of your own, on mvn.log_likelihood"
            )
    return state


def next_step(
    transformation: optax.GradientTransformation,
    gradient: PyTree,
    state: PyTree,
    params: PyTree,
    value: Scalar,
    loss: Callable[[PyTree], Scalar],
) -> tuple[PyTree, PyTree]:
    """`update`, with each of the extra arguments of optax that it accepts.

    Its signature does not tell which those are: a wrapper takes any, and passes them on to a
    transformation that may refuse them. So an argument is left out once it has been refused.
    """
    offered = {
        "value": value,
        "grad": gradient,
        "value_fn": loss,
        "obj_fn": loss,
        "grad_fn": lambda params, _: jax.grad(loss)(params),
    }
    while True:
        try:
            step, new_state = transformation.update(gradient, state, params, **offered)
            break
        except TypeError as error:
            refused = [name for name in offered if _refuses(error, name)]
            if not refused:
                raise
            offered = {name: offered[name] for name in offered if name not in refused}
    jax.tree.map(_check_keeps_its_kind, state, new_state)
    return step, new_state


def holds(state: PyTree, kind: type) -> bool:
    """Whether an optimizer's state has a part of this class."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def as_numbers(state: PyTree) -> PyTree:
    """With the bits of its random keys in their place, as NumPy cannot hold a key."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def with_keys(numbers: PyTree, like: PyTree) -> PyTree:
    """The reverse of `as_numbers`, for a state with keys where `like` has them."""

    def restore(leaf: jax.Array, model: jax.Array) -> jax.Array:
        if not _is_key(model):
            return leaf
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(model))

    return jax.tree.map(restore, numbers, like)


def _check_keeps_its_kind(old: Scalar, new: Scalar) -> None:
    """A loop carries its state in the types of the first, which would cut off the fraction."""
    if _is_key(old) or jnp.issubdtype(jnp.result_type(old), jnp.inexact):
        return
    if jnp.issubdtype(jnp.result_type(new), jnp.inexact):
        raise OtherProtocolError(
            "a part of the optimizer's state is an integer after init, and a float after update. "
            "Start it as a float, such as 0.0"
        )


def _refuses(error: TypeError, name: str) -> bool:
    """Python and the line searches of optax both say so in these words."""
    return "unexpected keyword" in str(error).lower() and repr(name) in str(error)


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
