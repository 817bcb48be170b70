"""The one loop, for every optimizer, model and kind of data.

Each turn tries one step, and takes it or halves it. The optimizer sees the gradient in local
coordinates and, as its parameters, the sum of the steps so far, so that momentum carries over.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.programs import program
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve.local import Flat, Local, LocalLoss, flatten, unflatten
from mvn_jax._status import Status

RUNNING = -1  # as a status; when the loop returns it, the coordinates have to be made afresh
_PATIENCE = 25  # idle steps before a stall; L-BFGS may need its whole memory to recover
_MOST_HALVINGS = 60  # after which a step is below the rounding of any parameter
_ROUNDINGS_IN_A_VALUE = 8
_ALL_BUT_SINGULAR = 0.01  # from where a climb can reach a matrix that has no coordinates
_MISLED = 3  # halvings of one step
_QUICK = 0.7  # of the gradient, left after a step


class History(NamedTuple):
    """An entry for the start and for each step. Under `jit`, NaN pads it to `max_steps + 1`."""

    log_likelihood: Array
    gradient_norm: Array


class Limits(NamedTuple):
    tolerance: Scalar  # negative for the default, which follows rounding
    max_steps: Scalar
    polish: Scalar = False  # go on below the tolerance, as far as rounding allows


class Progress(NamedTuple):
    """Where a climb is. The numbers are those of the last point that it accepted."""

    params: PyTree
    value: Scalar  # the negative log-likelihood per row
    gradient_norm: Scalar  # its largest entry
    noise: Scalar
    singularity: Scalar
    tolerance: Scalar
    steps: Scalar
    status: Scalar
    idle: Scalar  # steps in a row that gained nothing
    best_norm: Scalar
    history: History
    memory: PyTree  # of a user's optimizer: whether it has begun, its state and its parameters


def begin(
    params: PyTree, optimizer: Optimizer, local: Local | None, history_length: int
) -> Progress:
    number = jax.tree.leaves(params)[0].dtype.type
    nan, inf, zero = number(np.nan), number(np.inf), np.int32(0)
    history = History(*2 * [np.full(history_length, nan)])
    memory = None
    if local is not None and not optimizer.is_ours:
        origin = local.origin()
        state = jax.eval_shape(optimizer.init, unflatten(origin, local.information))
        memory = (np.False_, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), state), origin)
    numbers = (nan, nan, nan, inf, nan, zero, np.int32(RUNNING), zero, inf)
    return Progress(params, *numbers, history, memory)


class _Turn(NamedTuple):
    progress: Progress
    gradient: Flat
    pending: Flat  # the next step to try
    halvings: Scalar
    taken: Scalar  # steps in these coordinates; -1 before the first evaluation
    moved: Flat  # their sum
    state: PyTree  # the optimizer's
    going: Scalar


@program
def climb(
    local: Local,
    data: Data,
    progress: Progress,
    limits: Limits,
    first_step: Flat,
    *,
    optimizer: Optimizer,
) -> tuple[Progress, Flat]:
    """Step until the gradient is within the tolerance, a step fails, or `local` wears out.

    It begins `first_step` away from `local`, and also gives the last finite gradient, or NaN.
    """
    origin = local.here(data)
    like, dtype = local.information, origin.dtype
    state, travelled = optimizer.init(unflatten(origin, like)), origin
    if progress.memory is not None:
        begun, earlier, travelled = progress.memory
        state = control.choose(begun, earlier, control.cast_like(state, earlier))

    def at(params: PyTree) -> Local:
        return dataclasses.replace(local, params=params)

    def turn(last: _Turn) -> _Turn:
        before, first = last.progress, last.taken < 0
        trial = at(before.params).moved(last.pending)
        value, gradient = jax.value_and_grad(trial.loss)(origin, data)
        norm = jnp.abs(gradient).max()
        finite = jnp.isfinite(value) & jnp.isfinite(norm)
        accepted = finite & (first | _is_downhill(last, value, gradient) | (not optimizer.is_ours))

        noise, singularity = trial.rounding(trial.params)
        floor = rounding.gradient_floor(noise, dtype)
        usual = rounding.default_tolerance(noise, dtype)
        tolerance = jnp.where(limits.tolerance < 0, usual, limits.tolerance)
        stuck = (jnp.abs(last.pending).max() <= rounding.epsilon(dtype)) | (norm <= floor)
        stuck |= limits.polish & (norm <= tolerance)
        idle = jnp.where(stuck & (norm >= before.best_norm / 2), before.idle + 1, 0)
        steps = before.steps + ~first
        history = jax.tree.map(
            lambda log, entry: log.at[steps].set(entry) if log.size else log,
            before.history,
            History(-value * data.n, norm),
        )
        after = before._replace(
            params=trial.params,
            value=value,
            gradient_norm=norm,
            noise=noise,
            singularity=singularity,
            tolerance=tolerance,
            steps=steps,
            idle=idle,
            best_norm=jnp.minimum(before.best_norm, norm),
            history=history,
        )

        # Coordinates that have been moved away from must be made afresh to confirm convergence.
        fresh = first | jnp.isinf(local.radius)
        aim = jnp.where(limits.polish, floor, tolerance) / jnp.where(fresh, 1, 2)
        status = _status(before, after, aim, limits)
        confirm = ~fresh & (status != RUNNING) & (status != Status.NO_MAXIMUM.value)
        after = after._replace(status=jnp.where(confirm, RUNNING, status))
        moved = last.moved + last.pending
        # Worn coordinates are only a poorer guide, so ours keep them while they lead on quickly.
        quick = optimizer.is_ours & (last.halvings == 0) & (norm < _QUICK * before.gradient_norm)
        # Near a singular matrix they wear out within the radius, and then overshoot at every step.
        misled = (last.taken > 0) & (last.halvings >= _MISLED) & jnp.isfinite(local.radius)
        going = (status == RUNNING) & (quick | (jnp.abs(moved).max() <= local.radius)) & ~misled
        taken = last._replace(
            progress=after, gradient=gradient, halvings=0, taken=last.taken + 1, moved=moved
        )

        # A re-centred move is always valid, so another optimizer's that overflows has diverged.
        may_halve = ~first & (optimizer.is_ours | jnp.isfinite(local.radius))
        may_halve &= last.halvings < _MOST_HALVINGS
        failure = jnp.where(finite, Status.STALLED.value, Status.NON_FINITE.value)
        collapsed = first & (before.steps > 0) & (before.singularity > _ALL_BUT_SINGULAR)
        failure = jnp.where(collapsed, Status.NO_MAXIMUM.value, failure)
        failed = before._replace(status=jnp.where(may_halve, RUNNING, failure))
        halved = last._replace(
            progress=failed, pending=last.pending / 2, halvings=last.halvings + 1
        )

        both: Any = control.cast_like(
            (taken._replace(state=None), halved._replace(state=None)), blank
        )
        this: _Turn = control.choose(accepted, *both)
        this = this._replace(state=last.state)
        this = this._replace(going=jnp.where(accepted, going, may_halve))
        return control.switch((accepted & going).astype(int), [lambda turn: turn, propose], this)

    def propose(turn: _Turn) -> _Turn:
        now, so_far = turn.progress, travelled + turn.moved
        loss = LocalLoss(
            at(now.params), data, so_far, turn.pending, now.value, _value_noise(now, data)
        )
        gradient = unflatten(turn.gradient, like)
        step, state = optimizer.update(
            gradient,
            turn.state,
            unflatten(so_far, like),
            value=now.value,
            grad=gradient,
            value_fn=loss,
        )
        # Under x64, optax promotes parts of a float32 state, which a loop cannot carry.
        return control.cast_like(turn._replace(pending=flatten(step), state=state), turn)

    def _is_downhill(last: _Turn, value: Array, gradient: Flat) -> Array:
        """Where rounding hides the change in the value, the slopes at both ends still show it."""
        change = value - last.progress.value
        by_slopes = (last.gradient + gradient) @ last.pending / 2
        noise = last.progress.noise * jnp.abs(last.pending).sum()
        hidden = jnp.abs(change) <= _value_noise(last.progress, data)
        return jnp.where(hidden, by_slopes <= noise, change < 0)

    # The first turn evaluates the start, so that the likelihood is compiled only once.
    here = progress._replace(params=local.params, memory=None)
    counts, unknown = (jnp.int32(0), jnp.int32(-1)), jnp.full_like(origin, jnp.nan)
    start = _Turn(here, unknown, first_step, *counts, origin, state, jnp.bool(True))
    blank = 2 * (start._replace(state=None),)
    end = control.while_loop(lambda turn: turn.going, turn, start)
    memory = progress.memory and (True, end.state, travelled + end.moved)
    return end.progress._replace(memory=memory), end.gradient


def _status(before: Progress, after: Progress, aim: Array, limits: Limits) -> Array:
    norm, too_noisy = after.gradient_norm, after.noise > rounding.WORST_TOLERANCE
    gives_up = (after.idle >= _PATIENCE) | (after.steps >= limits.max_steps)
    converged = (norm <= aim) | (gives_up & (norm <= after.tolerance))
    rising = (after.singularity > before.singularity) & (after.value <= before.value + after.noise)
    cases: dict[Status, Any] = {
        Status.NO_MAXIMUM: (after.singularity > 1) & (rising | converged),
        Status.PRECISION_LIMIT: too_noisy & (norm <= after.noise),
        Status.CONVERGED: ~too_noisy & converged,
        Status.STALLED: after.idle >= _PATIENCE,
        Status.OUT_OF_STEPS: after.steps >= limits.max_steps,
    }
    status = jnp.int32(RUNNING)
    for code, holds in reversed(cases.items()):
        status = jnp.where(holds, code.value, status)
    return status


def _value_noise(progress: Progress, data: Data) -> Array:
    size = jnp.abs(progress.value) + data.values.shape[1]
    return _ROUNDINGS_IN_A_VALUE * (progress.noise + rounding.epsilon(size.dtype)) * size
