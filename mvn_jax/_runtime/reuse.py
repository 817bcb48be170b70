"""When may a compiled program serve again? Only if the user's functions compute the same.

A Python function can read state that has changed, and a fresh one may equal the last, so its
identity says nothing. What it traces to does.
"""

import functools
import hashlib
import pickle
import re
from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mvn_jax._runtime.modes import is_staging, is_traced, plain_rules
from mvn_jax._runtime.types import Array, PyTree

Function = Callable[[PyTree], PyTree]
_OfConstants = Callable[[list[Array], PyTree], PyTree]

_RULE = "jvp_jaxpr_fun"  # the parameter in which a jaxpr keeps a custom derivative, unevaluated

_REMEDY = "The estimates are intact. For this call, fit the model again, with init= this fit"
_GONE = (
    "the model of this fit did not survive pickling: pickle finds a function by its name, which a "
    f"lambda or a local function does not have. {_REMEDY}"
)
_CHANGED = (
    "the model of this fit has changed since it was fitted: its function, or a number that the "
    f"function reads, was different when the fit was unpickled. {_REMEDY}"
)


def key_of(function: Callable[..., PyTree], *arguments: PyTree) -> Hashable:
    """Equal for functions that compute the same from such arguments.

    Within a trace no program is compiled, and none reused, so there it equals nothing else.
    """
    return object() if is_staging() else _fingerprint(jax.make_jaxpr(function)(*arguments))


class Snapshot:
    """`function(params)` as it is now. Call it with the arrays that it read, and `params`.

    It equals another that computes the same, and so shares its compiled programs.
    """

    params: PyTree  # these two have shapes and dtypes for leaves
    results: PyTree

    @plain_rules
    def __init__(self, function: Function, params: PyTree) -> None:
        self.params = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
        # JAX would remember an earlier trace of the function itself, but not of a fresh lambda.
        traced, self.results = jax.make_jaxpr(lambda p: function(p), return_shape=True)(self.params)
        self._jaxpr, self._constants = traced.jaxpr, traced.consts
        self._function = None if is_traced(traced.consts) else function  # or it would leak them
        key = [_equations(self._jaxpr), *map(jax.tree.structure, (params, self.results))]
        if _calls(self._jaxpr, "custom_jvp_call", "custom_vjp_call"):
            key.append(self._second_derivative())  # where their rules show
        self._key = tuple(key)
        self._hash = hash(self._key)

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.params)[0].dtype

    def take_constants(self) -> list[Array]:
        """The arrays that the function read, which the snapshot then no longer holds."""
        constants, self._constants = self._constants, []
        return [value if isinstance(value, jax.Array) else np.array(value) for value in constants]

    def __call__(self, constants: list[Array], params: PyTree) -> PyTree:
        def as_traced(values: list[Array], variables: list[PyTree]) -> list[Array]:
            pairs = zip(values, (variable.aval.dtype for variable in variables), strict=True)
            return [
                value if value.dtype == dtype else value.astype(dtype) for value, dtype in pairs
            ]

        constants = as_traced(constants, self._jaxpr.constvars)
        arguments = as_traced(jax.tree.leaves(params), self._jaxpr.invars)
        results = jax.core.eval_jaxpr(self._jaxpr, constants, *arguments)
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Snapshot and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # nothing can change it

    def __reduce__(self) -> tuple[Callable[..., "Snapshot"], tuple[object, ...]]:
        """A trace cannot be pickled. So the function is, with a digest of what it traced to."""
        try:
            function = pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _Lost, (self.params, self.results, _GONE)
        return _retaken, (function, self.params, self.results, _portable(self._key))

    def _second_derivative(self) -> Hashable:
        first = _derivative(self)
        if _calls(jax.make_jaxpr(first)(self._constants, self.params), "custom_lin"):
            raise ValueError(
                "the model's parameters pass through a jax.custom_vjp function, such as "
                "jax.experimental.ode.odeint. It has no forward derivatives, which a fit needs for "
                "its coordinates and its Hessian. Give it a jax.custom_jvp rule instead, or let "
                "JAX differentiate its steps"
            )
        return _fingerprint(jax.make_jaxpr(_derivative(first))(self._constants, self.params))


class _Lost(Snapshot):
    """What is left of a snapshot whose function is gone or has changed: only its shapes."""

    def __init__(self, params: PyTree, results: PyTree, reason: str) -> None:
        self.params, self.results, self._reason = params, results, reason
        self._key, self._hash = (self,), id(self)

    def __call__(self, constants: list[Array], params: PyTree) -> PyTree:
        raise ValueError(self._reason)

    def __reduce__(self) -> tuple[Callable[..., Snapshot], tuple[object, ...]]:
        return _Lost, (self.params, self.results, self._reason)


def _retaken(pickled: bytes, params: PyTree, results: PyTree, digest: bytes) -> Snapshot:
    try:
        with jax.enable_x64(jax.tree.leaves(params)[0].dtype == np.float64):
            snapshot = Snapshot(pickle.loads(pickled), params)
    except Exception as error:  # whatever the user's code raises, the numbers must still load
        reason = f"the model of this fit is gone, as unpickling it raised {error!r}. {_REMEDY}"
        return _Lost(params, results, reason)
    snapshot.take_constants()  # the fit has its own, from when it was made
    is_same = _portable(snapshot._key) == digest
    return snapshot if is_same else _Lost(params, results, _CHANGED)


def _derivative(function: _OfConstants) -> _OfConstants:
    return lambda constants, at: jax.jvp(functools.partial(function, constants), (at,), (at,))


def _fingerprint(value: PyTree) -> Hashable:
    """Equal for jaxprs that compute the same, whatever their custom derivatives are."""
    if hasattr(value, "eqns"):  # a jaxpr, with or without its constants
        jaxpr = value.jaxpr if hasattr(value, "jaxpr") else value
        return _equations(jaxpr), *map(_digest, getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing else
    return value


def _equations(jaxpr: core.Jaxpr) -> Hashable:
    """The fingerprint without the values of its constants. Variables are numbered as they come."""
    numbers = {variable: place for place, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: core.Var | core.Literal) -> Hashable:
        return (atom.aval, _digest(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    parts: list[Hashable] = [tuple(variable.aval for variable in numbers)]
    for equation in jaxpr.eqns:
        options = sorted(item for item in equation.params.items() if item[0] != _RULE)
        parts.append((equation.primitive, *map(name, equation.invars), _fingerprint(options)))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    return *parts, *map(name, jaxpr.outvars)


def _portable(key: Hashable) -> bytes:
    """A digest of a fingerprint that is the same in another process, where addresses are not."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(key)).encode()).digest()


def _calls(value: object, *primitives: str) -> bool:
    """Whether a jaxpr has one of these, at any depth."""
    if isinstance(value, tuple | list):
        return any(_calls(item, *primitives) for item in value)
    return any(
        equation.primitive.name in primitives or _calls(list(equation.params.values()), *primitives)
        for equation in getattr(value, "eqns", ())
    )


def _digest(array: Array) -> Hashable:
    if is_traced(array):
        return object()  # equal to nothing else
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.ascontiguousarray(array)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
