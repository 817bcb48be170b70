"""The options of a search, checked."""

import math
from typing import NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import DTypeLike

from mvn_jax._runtime.modes import namespace, where_known
from mvn_jax._runtime.types import Scalar
from mvn_jax._solve.progress import Limits
from mvn_jax._solve.search import DEFAULT_MAX_STEPS, Method
from mvn_jax._solve.step_rule import Optimizer

_MOST_STEPS = 2**31 - 1


class Options(NamedTuple):
    method: Method
    tol: Scalar | None
    max_steps: Scalar
    starts: int | None  # None leaves it to the model

    @classmethod
    def checked(
        cls,
        optimizer: optax.GradientTransformation | None,
        tol: Scalar | None,
        max_steps: Scalar | None,
        starts: int | None,
        history: bool,
        has_init: bool,
    ) -> "Options":
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(
                "optimizer must be an optax transformation, such as optax.lbfgs(), "
                f"not {optimizer!r}"
            )
        _check_tolerance(tol)

        max_steps = DEFAULT_MAX_STEPS if max_steps is None else max_steps
        # A history has an entry for each step, so with one their number cannot be traced.
        check = _check_whole if history else where_known(_check_whole)
        check("max_steps", max_steps, least=0)
        if isinstance(max_steps, int | np.integer):
            max_steps = min(int(max_steps), _MOST_STEPS)

        if starts is not None:
            _check_whole("starts", starts, least=1)
            starts = int(starts)
        elif has_init or optimizer is not None:
            starts = 1
        method = Method(optimizer and Optimizer.of(optimizer), max_steps + 1 if history else 0)
        return cls(method, tol, max_steps, starts)

    def arrays(self) -> list[jax.Array]:
        """The JAX arrays among the options, such as a learning rate, which may be traced."""
        held = self.method.optimizer.held if self.method.optimizer else ()
        return [each for each in (self.tol, self.max_steps, *held) if isinstance(each, jax.Array)]

    def limits(self, dtype: DTypeLike) -> Limits:
        tolerance = namespace(self.tol).asarray(-1 if self.tol is None else self.tol, dtype)
        max_steps = namespace(self.max_steps).asarray(self.max_steps, np.int32)
        return Limits(tolerance, max_steps, polish=np.False_)


@where_known
def _check_tolerance(tol: Scalar | None) -> None:
    if tol is not None and not 0 <= tol < math.inf:
        raise ValueError(f"tol must be a finite number that is not negative, not {tol}")


def _check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
