"""When may a compiled program serve again? Only if the user's functions compute the same.

A Python function can read state that has changed, and a fresh one may equal the last, so its
identity says nothing. What it traces to does.
"""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime.modes import is_staging, is_traced, plain_rules
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import Local, LocalLoss

_RULE = "jvp_jaxpr_fun"  # the parameter in which a jaxpr keeps a custom derivative, unevaluated


class Snapshot:
    """`function(params)` as it is now. Call it with the arrays that it read, and `params`."""

    @plain_rules
    def __init__(self, function: Callable[[PyTree], Any], params: PyTree) -> None:
        self.params = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
        traced, self.results = jax.make_jaxpr(lambda p: function(p), return_shape=True)(self.params)
        self.dtype = jax.tree.leaves(params)[0].dtype
        self._jaxpr, self._constants = traced.jaxpr, traced.consts
        self._function = None if is_traced(traced.consts) else function
        rules: list[Any] = []
        key = [_equations(self._jaxpr, rules), *map(jax.tree.structure, (params, self.results))]
        if rules:  # they show only in the derivatives
            second = jax.make_jaxpr(_derivative(_derivative(self)))(traced.consts, self.params)
            key.append(_fingerprint(second, []))
        self._key = tuple(key)
        self._hash = hash(self._key)

    def take_constants(self) -> list[Any]:
        """The arrays that the function read, which the snapshot then no longer holds."""
        constants, self._constants = self._constants, []
        return [value if isinstance(value, jax.Array) else np.array(value) for value in constants]

    def __call__(self, constants: list[Any], params: PyTree) -> Any:
        wanted = [var.aval.dtype for var in (*self._jaxpr.constvars, *self._jaxpr.invars)]
        given = zip([*constants, *jax.tree.leaves(params)], wanted, strict=True)
        values = [value if value.dtype == dtype else value.astype(dtype) for value, dtype in given]
        results = jax.core.eval_jaxpr(
            self._jaxpr, values[: len(constants)], *values[len(constants) :]
        )
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Snapshot) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _retaken, (self._function, self.params)


def _retaken(function: Callable[[PyTree], Any], params: PyTree) -> Snapshot:
    with jax.enable_x64(jax.tree.leaves(params)[0].dtype == np.float64):
        return Snapshot(function, params)


@dataclasses.dataclass(eq=False)
class _Unsettled:
    held: list[Any]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax transformation that equals another if it takes the same steps."""

    make: Callable[[PyTree], optax.GradientTransformation] = dataclasses.field(compare=False)
    key: Hashable
    is_ours: bool = False  # its steps may be halved until they descend, and its state dropped
    # The arrays that `make` takes, such as a learning rate. Other values need no other program.
    inputs: PyTree = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, transformation: optax.GradientTransformation) -> "Optimizer":
        """If it holds anything but optax's own functions and numbers, it equals no other yet."""
        foreign: list[Any] = []
        key = _settings(transformation, (), foreign)
        return cls(lambda _: transformation, _Unsettled(foreign) if foreign else key)

    @property
    def held(self) -> list[Any]:
        """What it holds beside optax's functions and numbers, such as a traced learning rate."""
        return self.key.held if isinstance(self.key, _Unsettled) else []

    def settled(self, local: Local, data: Data) -> "Optimizer":
        """Equal to another that traces to the same step in these coordinates."""

        def one_step(local: Local, data: Data) -> Any:
            origin = jnp.asarray(local.origin())
            zeros, loss = (
                local.unflatten(origin),
                LocalLoss(local, data, origin, origin, origin[0], origin[0]),
            )
            state = self.init(zeros)
            return state, self.update(zeros, state, zeros, origin[0], loss)

        if not self.held or is_staging():
            return self
        key = _fingerprint(jax.make_jaxpr(one_step)(local, data), [])
        return dataclasses.replace(self, key=key)

    @classmethod
    @functools.cache
    def ours(cls, make: Callable[[], optax.GradientTransformation]) -> "Optimizer":
        return cls(lambda _: make(), make, is_ours=True)

    def given(self, inputs: PyTree) -> "Optimizer":
        return dataclasses.replace(self, inputs=inputs)

    def init(self, params: PyTree) -> PyTree:
        return protocol.initial_state(self.make(self.inputs), params)

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree, value: Scalar, loss: LocalLoss
    ) -> tuple[PyTree, PyTree]:
        return protocol.next_step(self.make(self.inputs), gradient, state, params, value, loss)


def _settings(value: Any, enclosing: tuple[int, ...], foreign: list[Any]) -> Any:
    """What optax's closures hold, which is quicker to read than to trace."""
    if id(value) in enclosing:
        return enclosing.index(id(value))
    inner = functools.partial(_settings, enclosing=(*enclosing, id(value)), foreign=foreign)
    library = str(getattr(value, "__module__", "")).partition(".")[0]
    if isinstance(value, types.FunctionType) and library in ("optax", "mvn_jax"):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, inner([captured, value.__defaults__, value.__kwdefaults__])
        except ValueError:  # a variable of the closure that was never assigned
            pass
    elif isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    elif isinstance(value, tuple | list | dict):
        return type(value), *map(inner, value.items() if isinstance(value, dict) else value)
    elif isinstance(value, int | float | str | type | np.dtype | None) or (
        library == "jax" and callable(value)
    ):
        return type(value), value
    foreign.append(value)
    return None


def _fingerprint(value: Any, rules: list[Any]) -> Hashable:
    """Equal for jaxprs that compute the same, but for the custom derivatives added to `rules`."""
    if hasattr(value, "eqns"):
        constants = getattr(value, "consts", ())
        return _equations(getattr(value, "jaxpr", value), rules), *map(_digest, constants)
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(item, rules) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    return value if isinstance(value, Hashable) else object()


def _equations(jaxpr: Any, rules: list[Any]) -> Hashable:
    """The fingerprint without the values of its constants."""
    numbers = {var: place for place, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(var: Any) -> Hashable:
        return (var.aval, _digest(var.val)) if isinstance(var, core.Literal) else numbers[var]

    parts: list[Any] = [tuple(var.aval for var in numbers)]
    for equation in jaxpr.eqns:
        rules += [key for key in equation.params if key == _RULE]
        options = sorted(item for item in equation.params.items() if item[0] != _RULE)
        parts += [equation.primitive, *map(name, equation.invars), _fingerprint(options, rules)]
        numbers |= {var: len(parts) * 1j + place for place, var in enumerate(equation.outvars)}
    return *parts, *map(name, jaxpr.outvars)


def _digest(array: Any) -> Hashable:
    if is_traced(array):
        return object()  # equal to nothing else
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.ascontiguousarray(array)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _derivative(function: Callable[[Any, PyTree], Any]) -> Callable[[Any, PyTree], Any]:
    return lambda constants, at: jax.jvp(functools.partial(function, constants), (at,), (at,))
