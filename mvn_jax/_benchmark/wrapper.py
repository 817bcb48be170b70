"""What an optimizer under test sees: other coordinates, a mini-batch, or a decaying rate.

All of that is one wrapper around it, which also counts its evaluations. The search of `fit` runs
the wrapper in local coordinates on all rows, so that every run has the same start, the same
stopping rule and the same measure of its gap.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Float, Int

from mvn_jax._benchmark.coordinates import FIXED, FixedCoordinates, Pair
from mvn_jax._data.likelihood import Moments
from mvn_jax._natural_gradient import NaturalGradientState
from mvn_jax._runtime import control
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import protocol
from mvn_jax._solve.local import LocalLoss, flatten
from mvn_jax.models._built_in import Step

MakeOptimizer = Callable[[Scalar], optax.GradientTransformation]


class NotApplicableError(ValueError):
    """The optimizer has no meaning in these coordinates."""


class Batches(NamedTuple):
    rows: Float[Array, "n d"]  # centred like the data
    places: Int[Array, "steps size"]  # of the rows that each step sees

    def at(self, step: Scalar) -> Moments:
        rows = self.rows[self.places[step]]
        mean = rows.mean(axis=0, keepdims=True)
        values = jnp.concatenate([mean, (rows - mean) / len(rows) ** 0.5])
        ones = jnp.ones(len(values), rows.dtype)
        return Moments(ones[0], values, ones)


class RunInputs(NamedTuple):
    """They are arguments of the program, so that all rates and seeds share one."""

    rates: Float[Array, " steps"]  # the learning rate of each step
    start: PyTree
    anchor: Array  # from which the solver measures the mean
    batches: Batches | None
    is_counted: Scalar  # counting calls into Python, which would spoil a timing


class WrapperState(NamedTuple):
    steps: Scalar
    pair: Pair | None  # the parameters in fixed coordinates
    inner: PyTree


def under_test(
    make: MakeOptimizer, coordinates: str, calls: list[int], inputs: RunInputs
) -> optax.GradientTransformationExtraArgs:
    """Whenever the optimizer itself calls the loss, the number of that step is added to `calls`."""
    fixed = FIXED.get(coordinates)

    def init(zeros: PyTree) -> WrapperState:
        pair = fixed and fixed.pair(inputs.start, inputs.anchor)
        inner = protocol.initial_state(make(inputs.rates[0]), pair or zeros)
        is_natural = protocol.holds(inner, NaturalGradientState)
        if is_natural and coordinates not in ("local", "log-cholesky"):
            raise NotApplicableError
        return WrapperState(jnp.int32(0), pair, inner)

    def update(
        gradient: PyTree, state: WrapperState, params: PyTree, *, value_fn: LocalLoss, **_: object
    ) -> tuple[PyTree, WrapperState]:
        loss, optimizer = value_fn, make(inputs.rates[state.steps])
        if inputs.batches is not None:
            loss = dataclasses.replace(loss, data=inputs.batches.at(state.steps))
            value, gradient = jax.value_and_grad(loss)(params)
            loss = dataclasses.replace(loss, value=value)
        count = functools.partial(_count, calls, inputs.is_counted, state.steps)
        loss = _CountedLoss(**vars(loss), count=count)
        if fixed is None:
            step, inner = protocol.next_step(
                optimizer, gradient, state.inner, params, loss.value, loss
            )
            state = state._replace(inner=inner)
        else:
            step, state = _step_in(fixed, optimizer, gradient, state, loss, inputs.anchor)
        return step, state._replace(steps=state.steps + 1)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _step_in(
    fixed: FixedCoordinates,
    optimizer: optax.GradientTransformation,
    gradient: Step,
    state: WrapperState,
    loss: LocalLoss,
    anchor: Array,
) -> tuple[Step, WrapperState]:
    """The step of a plain optax loop in fixed coordinates, as a step in local ones."""
    loss_of_step = dataclasses.replace(loss, travelled=jnp.zeros_like(loss.travelled))
    step_to = fixed.steps_from(loss.local, anchor)

    def loss_at(pair: Pair) -> Scalar:
        return loss_of_step(step_to(pair))

    (slope,) = jax.vjp(step_to, state.pair)[1](gradient)
    change, inner = protocol.next_step(
        optimizer, slope, state.inner, state.pair, loss.value, loss_at
    )
    pair: Pair = optax.apply_updates(state.pair, change)  # type: ignore[assignment, arg-type]
    # Rounding would turn the zero step of an optimizer that waits into a tiny one, which stalls.
    is_waiting, step = ~jnp.any(flatten(change) != 0), step_to(pair)
    step = control.choose(is_waiting, optax.tree.zeros_like(step), step)
    return step, state._replace(pair=pair, inner=inner)


@dataclasses.dataclass(frozen=True, eq=False)
class _CountedLoss(LocalLoss):
    count: Callable[[Scalar], None]

    def __call__(self, params: PyTree) -> Array:
        value = super().__call__(params)
        self.count(jax.lax.stop_gradient(value))
        return value


def _count(calls: list[int], is_counted: Scalar, step: Scalar, value: Scalar) -> None:
    """A callback sees each turn of a line search and, by its `value`, each point under `vmap`."""

    def call_back() -> None:
        # Not the value itself: the callback's thread has x64 off, where it could overflow.
        jax.debug.callback(lambda step, _: calls.append(int(step)), step, value > 0)

    jax.lax.cond(is_counted, call_back, lambda: None)
