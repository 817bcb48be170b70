"""An optax transformation as a part of a compiled program, which can tell when it serves again."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable

import jax.numpy as jnp
import numpy as np
import optax

from mvn_jax._data.likelihood import Data
from mvn_jax._runtime import reuse
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import Local, LocalLoss


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax transformation that equals another if it takes the same steps."""

    make: Callable[[PyTree], optax.GradientTransformation] = dataclasses.field(compare=False)
    key: Hashable
    is_ours: bool = False  # its steps may be halved until they descend, and its state dropped
    # The arrays that `make` takes, such as a learning rate. Other values need no other program.
    inputs: PyTree = dataclasses.field(default=None, compare=False)
    # What it holds beside optax's own functions and numbers, such as a user's schedule.
    held: tuple[object, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def of(cls, transformation: optax.GradientTransformation) -> "Optimizer":
        """If it holds anything foreign, it equals no other until it is `settled`."""
        foreign: list[object] = []
        key = _settings(transformation, (), foreign)
        return cls(lambda _: transformation, object() if foreign else key, held=tuple(foreign))

    @classmethod
    @functools.cache
    def ours(cls, make: Callable[[], optax.GradientTransformation]) -> "Optimizer":
        return cls(lambda _: make(), make, is_ours=True)

    def settled(self, local: Local, data: Data) -> "Optimizer":
        """Equal to another that traces to the same step in these coordinates."""

        def one_step(local: Local, data: Data) -> PyTree:
            origin = jnp.asarray(local.origin())
            zeros, zero = local.unflatten(origin), origin[0]
            loss = LocalLoss(local, data, origin, origin, zero, zero)
            state = self.init(zeros)
            return state, self.update(zeros, state, zeros, zero, loss)

        if not self.held:
            return self
        return dataclasses.replace(self, key=reuse.key_of(one_step, local, data), held=())

    def given(self, inputs: PyTree) -> "Optimizer":
        return dataclasses.replace(self, inputs=inputs)

    def init(self, params: PyTree) -> PyTree:
        return protocol.initial_state(self.make(self.inputs), params)

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree, value: Scalar, loss: LocalLoss
    ) -> tuple[PyTree, PyTree]:
        return protocol.next_step(self.make(self.inputs), gradient, state, params, value, loss)


def _settings(value: object, enclosing: tuple[int, ...], foreign: list[object]) -> Hashable:
    """What optax's closures hold. To trace a step of L-BFGS instead takes many small fits' time.

    `enclosing` has the identities of what led here. What cannot be read is added to `foreign`.
    """
    if id(value) in enclosing:  # a closure that holds itself
        return enclosing.index(id(value))
    inner = functools.partial(_settings, enclosing=(*enclosing, id(value)), foreign=foreign)
    library, _, _ = str(getattr(value, "__module__", "")).partition(".")

    if isinstance(value, types.FunctionType) and library in ("optax", "mvn_jax"):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, inner([captured, value.__defaults__, value.__kwdefaults__])
        except ValueError:  # a variable of the closure that was never assigned
            foreign.append(value)
            return None
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return type(value), *map(inner, value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(inner, value)
    is_plain = isinstance(value, int | float | str | type | np.dtype | None)
    if is_plain or (library == "jax" and callable(value)):
        return type(value), value
    foreign.append(value)
    return None
