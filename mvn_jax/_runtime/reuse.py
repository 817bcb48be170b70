"""When may a compiled program serve again? Only if the user's functions compute the same.

A Python function can read state that has changed, and a fresh one may equal the last, so its
identity says nothing. What it traces to does.
"""

import dataclasses
import functools
import hashlib
import re
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime.modes import is_staging, is_traced
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import Local, LocalLoss

_RULE = "jvp_jaxpr_fun"  # the parameter in which a jaxpr keeps a custom derivative, unevaluated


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
        key = fingerprint(jax.make_jaxpr(one_step)(local, data))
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


def fingerprint(value: object) -> Hashable:
    """Equal for jaxprs that compute the same, whatever their custom derivatives are."""
    if hasattr(value, "eqns"):  # a jaxpr, with or without its constants
        constants = getattr(value, "consts", ())
        return equations(getattr(value, "jaxpr", value)), *map(_digest, constants)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing else
    return value


def equations(jaxpr: core.Jaxpr) -> Hashable:
    """The fingerprint without the values of its constants. Variables are numbered as they come."""
    numbers = {variable: place for place, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: core.Var | core.Literal) -> Hashable:
        return (atom.aval, _digest(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    parts: list[Hashable] = [tuple(variable.aval for variable in numbers)]
    for equation in jaxpr.eqns:
        options = sorted(item for item in equation.params.items() if item[0] != _RULE)
        parts.append((equation.primitive, *map(name, equation.invars), fingerprint(options)))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    return *parts, *map(name, jaxpr.outvars)


def portable(key: Hashable) -> bytes:
    """A digest of a fingerprint that is the same in another process, where addresses are not."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(key)).encode()).digest()


def calls(value: object, *primitives: str) -> bool:
    """Whether a jaxpr has one of these, at any depth."""
    if isinstance(value, tuple | list):
        return any(calls(item, *primitives) for item in value)
    return any(
        equation.primitive.name in primitives or calls(list(equation.params.values()), *primitives)
        for equation in getattr(value, "eqns", ())
    )


def _digest(array: Array) -> Hashable:
    if is_traced(array):
        return object()  # equal to nothing else
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.ascontiguousarray(array)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
