"""The options of a search, checked."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from mvn_jax._runtime.modes import is_traced, namespace
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.types import Scalar
from mvn_jax._solve.loop import Limits
from mvn_jax._solve.search import DEFAULT_MAX_STEPS, Method

_MOST_STEPS = 2**31 - 1


class Options(NamedTuple):
    method: Method
    tol: Scalar | None
    max_steps: Scalar
    starts: int | None  # None leaves it to the model

    @classmethod
    def checked(
        cls, optimizer: Any, tol: Any, max_steps: Any, starts: Any, history: bool, has_init: bool
    ) -> "Options":
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(
                "optimizer must be an optax transformation, such as optax.lbfgs(), "
                f"not {optimizer!r}"
            )
        if tol is not None and not is_traced(tol) and not 0 <= tol < math.inf:
            raise ValueError(f"tol must be a finite number that is not negative, not {tol}")
        max_steps = DEFAULT_MAX_STEPS if max_steps is None else max_steps
        if not is_traced(max_steps) or history:
            max_steps = min(_whole("max_steps", max_steps, least=0), _MOST_STEPS)
        if starts is not None or has_init or optimizer is not None:
            starts = 1 if starts is None else _whole("starts", starts, least=1)
        method = Method(optimizer and Optimizer.of(optimizer), max_steps + 1 if history else 0)
        return cls(method, tol, max_steps, starts)

    def tracers(self) -> list[Any]:
        held = self.method.optimizer.held if self.method.optimizer else []
        return [each for each in (self.tol, self.max_steps, *held) if isinstance(each, Tracer)]

    def limits(self, dtype: Any) -> Limits:
        tol = namespace(self.tol).asarray(-1 if self.tol is None else self.tol, dtype)
        return Limits(tol, namespace(self.max_steps).asarray(self.max_steps, np.int32), np.False_)


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
