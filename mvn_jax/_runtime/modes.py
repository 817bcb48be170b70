"""Which of JAX's settings and transformations are in force, and those that the formulas assume."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state
from numpy.typing import ArrayLike, DTypeLike

from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._runtime.values import read_only

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def plain_rules(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run with NumPy's broadcasting, JAX's usual promotion, and no TF32 or bfloat16 products.

    Every entry point needs this, and so does every custom derivative rule, which is traced later.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return function(*args, **kwargs)

    return wrapped


def leaves(tree: PyTree) -> list[Any]:
    def is_opaque(node: Any) -> bool:  # JAX warns about iterators and frames as leaves
        return isinstance(node, Iterable) and not isinstance(node, list | tuple | Mapping)

    return jax.tree.leaves(tree, is_opaque)


def namespace(*trees: PyTree) -> ModuleType:
    """`jax.numpy` if there is any JAX array in the arguments, or else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(tree))


def is_staging() -> bool:
    """Whether operations on constants are traced too, as they are inside `jit`."""
    if get_opaque_trace_state() == _EAGER:  # many times quicker to ask than to try an operation
        return False
    return isinstance(lax.stop_gradient(0.0), jax.core.Tracer)


def is_single(result: PyTree, number: Scalar) -> bool:
    """Whether a result can be shown as one: it is not traced, and its `number` is no batch."""
    return not is_traced(result) and np.ndim(number) == 0


def remembered(owner: object, name: str, form: Callable[[], Result]) -> Result:
    """`form()`, read-only and kept with its owner. A traced one would outlive its trace there."""
    key = f"_formed_{name}"
    value = vars(owner)[key] if key in vars(owner) else read_only(form())
    if not is_traced(value):
        vars(owner)[key] = value
    return value


def where_known(check: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """For a check that raises. It runs at once, even inside `jit`, unless its values are traced.

    Those cannot be looked at, so there a bad value has to end in NaN.
    """

    @functools.wraps(check)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not is_traced((args, kwargs)):
            with jax.core.eval_context():
                check(*args, **kwargs)

    return wrapped


def host_copy(values: ArrayLike, dtype: DTypeLike) -> Array:
    """A NumPy copy, which the caller cannot change. Traced values can only be cast."""
    if is_traced(values):
        return jnp.asarray(values, jax.dtypes.canonicalize_dtype(dtype))
    return np.array(values, dtype)


def stored(array: Any) -> Any:
    """The same numbers. On a CPU, XLA would else move the steps before it into a later sum.

    That takes up to thirty times as long, and no barrier prevents it.
    """
    bits = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, bits.nexp, bits.nmant)


def constant(tree: PyTree) -> PyTree:
    """`stop_gradient` that leaves NumPy arrays as they are."""
    return jax.tree.map(
        lambda leaf: lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, tree
    )


def cast(tree: PyTree, dtype: Any) -> PyTree:
    """With its floating-point arrays in this dtype."""

    def convert(leaf: Any) -> Any:
        kind = getattr(leaf, "dtype", dtype)
        return (
            leaf if kind == dtype or not jnp.issubdtype(kind, jnp.floating) else leaf.astype(dtype)
        )

    return jax.tree.map(convert, tree)
