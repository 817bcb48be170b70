"""The one loop, for every optimizer, model and kind of data.

The local coordinates are re-centred on each iterate. The optimizer sees the gradient there and,
as its parameters, the sum of the steps so far, so momentum and curvature pairs carry over.
"""

import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from mvn_jax._core.charts import ModelChart
from mvn_jax._core.objective import Objective, Position
from mvn_jax._kernels import rounding
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._status import Status
from mvn_jax._types import Array, PyTree

_RUNNING = -1
_PATIENCE = 25  # idle steps before a stall; L-BFGS may need its whole memory to recover
_MAX_HALVINGS = 60


class History(NamedTuple):
    """An entry for the start and for each step. Under `jit`, NaN pads it to `max_steps + 1`."""

    log_likelihood: Array
    gradient_norm: Array


class Outcome(NamedTuple):
    position: Position  # the last finite one
    steps: Array
    status: Array
    tolerance: Array
    history: History


class _State(NamedTuple):
    outcome: Outcome
    optimizer: PyTree
    travelled: PyTree
    pending: PyTree  # the next step to try
    halvings: Array
    idle: Array
    best_norm: Array


@dataclasses.dataclass(frozen=True)
class Stepper:
    """An optax transformation that equals another made with the same settings.

    Fresh optax objects hold fresh closures, so as static arguments each would compile again.
    """

    transformation: optax.GradientTransformation = dataclasses.field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, transformation: optax.GradientTransformation) -> "Stepper":
        return cls(transformation, _fingerprint(transformation, ()))


def _fingerprint(value: Any, enclosing: tuple[int, ...]) -> Hashable:
    if id(value) in enclosing:
        return enclosing.index(id(value))
    inner = functools.partial(_fingerprint, enclosing=(*enclosing, id(value)))
    if isinstance(value, types.FunctionType) and value.__module__.startswith(("optax", "mvn_jax")):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable of the closure that was never assigned
            return value
        return value.__code__, inner([captured, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, tuple | list | dict):
        return type(value), *map(inner, value.items() if isinstance(value, dict) else value)
    if isinstance(value, jax.Array) or not isinstance(value, Hashable):
        return id(value)  # the transformation keeps it alive, so the id is not reused
    return type(value).__name__, value


@functools.partial(jax.jit, static_argnames=("stepper", "history_length"))
@plain_rules
def climb(
    objective: Objective,
    start: PyTree,
    tolerance: Array,
    max_steps: Array,
    stepper: Stepper,
    history_length: int,
) -> Outcome:
    """Step from `start` until the gradient is below `tolerance` (NaN: the default), or fail."""
    optimizer = optax.with_extra_args_support(stepper.transformation)
    chart = objective.chart
    # Every step of the Cholesky chart is valid, so a non-finite one has diverged.
    max_halvings = _MAX_HALVINGS if isinstance(chart, ModelChart) else 0

    def advance(state: _State) -> _State:
        last = state.outcome.position
        trial = objective.locate(chart.move(last.point, last.basis, state.pending))
        finite = jnp.isfinite(trial.value) & jnp.isfinite(trial.gradient_norm)
        here = optax.tree.where(finite, trial, last)
        steps = state.outcome.steps + finite
        floor = rounding.default_tolerance(here.noise, dtype)
        goal = jnp.where(jnp.isnan(tolerance), floor, tolerance).astype(dtype)

        stride = optax.tree.norm(state.pending, ord="inf")
        moving = (stride > rounding.epsilon(dtype)) & (here.gradient_norm > floor)
        idle = jnp.where(
            moving | (here.gradient_norm < state.best_norm / 2), 0, state.idle + finite
        )
        halvings = jnp.where(finite, 0, state.halvings + 1)
        too_noisy = here.noise > rounding.WORST_TOLERANCE
        status = _first_that_holds(
            (~finite & ((halvings > max_halvings) | (steps < 0)), Status.NON_FINITE),
            (~finite, _RUNNING),
            (here.singular & (here.value < last.value) & (steps > 0), Status.NO_MAXIMUM),
            (too_noisy & (here.gradient_norm <= here.noise), Status.PRECISION_LIMIT),
            (~too_noisy & (here.gradient_norm <= goal), Status.CONVERGED),
            (idle >= _PATIENCE, Status.STALLED),
            (steps >= max_steps, Status.OUT_OF_STEPS),
        )

        travelled = optax.tree.where(
            finite, optax.tree.add(state.travelled, state.pending), state.travelled
        )
        pending, optimizer_state = lax.cond(
            finite & (status == _RUNNING),
            lambda: propose(here, travelled, state.optimizer),
            lambda: (optax.tree.scale(0.5, state.pending), state.optimizer),
        )
        history = state.outcome.history
        if history_length:
            entries = History(-here.value * objective.evidence.n, here.gradient_norm)
            history = jax.tree.map(
                lambda log, entry: log.at[jnp.maximum(steps, 0)].set(entry), history, entries
            )
        outcome = Outcome(here, steps, status, goal, history)
        best_norm = jnp.minimum(state.best_norm, here.gradient_norm)
        return _State(outcome, optimizer_state, travelled, pending, halvings, idle, best_norm)

    def propose(here: Position, travelled: PyTree, optimizer_state: PyTree) -> Any:
        scale = jnp.abs(here.value) + objective.chart.gaussian(here.point).scale_tril.shape[0]
        noise = 8 * (here.noise + rounding.epsilon(dtype)) * scale

        def value_fn(params: PyTree) -> Array:
            value = objective.local_loss(here, optax.tree.sub(params, travelled))
            # A change within rounding counts as none, which leaves a line search to its slopes.
            change = lax.stop_gradient(value) - here.value
            return value - jnp.where(jnp.abs(change) < noise, change, 0)

        result = optimizer.update(
            here.gradient,
            optimizer_state,
            travelled,
            value=here.value,
            grad=here.gradient,
            value_fn=value_fn,
        )
        # Under x64, optax promotes parts of a float32 state, which a loop cannot carry.
        return jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)),
            result,
            (origin, optimizer_state),
        )

    origin = chart.origin(start)
    dtype = jax.tree.leaves(origin)[0].dtype
    nan = jnp.asarray(jnp.nan, dtype)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(objective.locate, start))
    nowhere = blank._replace(point=start, value=nan, gradient_norm=nan)
    history = History(*2 * [jnp.full(history_length, nan)])
    outcome = Outcome(nowhere, jnp.int32(-1), jnp.int32(_RUNNING), nan, history)
    # The first turn takes a zero step, so that the likelihood is compiled only once.
    state = _State(
        outcome,
        optimizer.init(origin),
        origin,
        origin,
        jnp.int32(0),
        jnp.int32(0),
        jnp.asarray(jnp.inf, dtype),
    )
    outcome = lax.while_loop(lambda state: state.outcome.status == _RUNNING, advance, state).outcome
    return outcome._replace(steps=jnp.maximum(outcome.steps, 0))


def _first_that_holds(*cases: tuple[Array, int]) -> Array:
    status = jnp.int32(_RUNNING)
    for holds, code in reversed(cases):
        status = jnp.where(holds, int(code), status)
    return status
