"""The one loop, for every optimizer, model and kind of data.

Each turn has four parts. It evaluates the likelihood after the pending step, accepts that step or
halves it, decides whether to stop, and asks the optimizer to propose the next step.

The optimizer sees the gradient in local coordinates and, as its parameters, the sum of the steps so
far, so that momentum carries over.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.programs import program, sum_in_threads
from mvn_jax._runtime.types import Array, PyTree, Scalar, pytree, static
from mvn_jax._solve import protocol
from mvn_jax._solve.local import Flat, Local, LocalLoss, flatten, unflatten
from mvn_jax._solve.progress import RUNNING, History, Limits, Memory, Progress
from mvn_jax._solve.step_rule import Optimizer
from mvn_jax._status import Status

_PATIENCE = 25  # idle steps before a stall; L-BFGS may need its whole memory to recover
_MOST_HALVINGS = 60  # after which a step is below the rounding of any parameter
_ROUNDINGS_IN_A_VALUE = 8
_PILED_UP = 1000  # times as many roundings, in a long sum of equal terms
_ALL_BUT_SINGULAR = 0.01  # from where a climb can reach a matrix that has no coordinates
_MISLED = 3  # halvings of one step
_QUICK = 0.7  # of the gradient, left after a step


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
    course = _Course(local, data, limits, progress.memory, optimizer.inputs, optimizer.given(None))
    parts = data.parts()
    if len(parts) == 1:
        return _climb(course, progress, first_step)

    # The same loop in Python, so that each core can take some of the rows.
    stage = program(_first_stage)(course, progress, first_step)
    while stage.turn.going:
        stage = program(_turn)(course, stage, sum_in_threads(_loss, parts, local, stage.turn))
    return _outcome(course, stage)


@pytree
class _Course:
    """What is the same in every turn of a climb."""

    local: Local
    data: Data
    limits: Limits
    memory: Memory | None  # from earlier climbs
    inputs: PyTree  # of the optimizer
    recipe: Optimizer = static()

    @property
    def optimizer(self) -> Optimizer:
        return self.recipe.given(self.inputs)

    @property
    def origin(self) -> Flat:
        return self.local.here(self.data)

    @property
    def wears_out(self) -> Scalar:
        """Whether the coordinates stay where they were made, and do not follow the steps."""
        return jnp.isfinite(self.local.radius)

    def at(self, params: PyTree) -> Local:
        return dataclasses.replace(self.local, params=params)

    def first_state(self) -> PyTree:
        return self.optimizer.init(unflatten(self.origin, self.local.information))

    def travelled(self, turn: "_Turn") -> Flat:
        """The sum of all steps so far, with those of earlier climbs."""
        return turn.moved if self.memory is None else self.memory.travelled + turn.moved


class _Turn(NamedTuple):
    """Where a turn leaves the climb."""

    progress: Progress
    gradient: Flat
    pending: Flat  # the next step to try
    halvings: Scalar  # of that step
    taken: Scalar  # steps in these coordinates; -1 before the first evaluation
    moved: Flat  # their sum
    going: Scalar

    @property
    def is_first(self) -> Scalar:
        return self.taken < 0


class _Stage(NamedTuple):
    """What the loop carries."""

    turn: _Turn
    state: PyTree  # of the optimizer
    history: History


class _Loss(NamedTuple):
    """Where a pending step leads."""

    value: Scalar
    gradient: Flat


@program
def _climb(course: _Course, progress: Progress, first_step: Flat) -> tuple[Progress, Flat]:
    end = control.while_loop(
        lambda stage: stage.turn.going,
        lambda stage: _turn(course, stage, _loss(course.data, course.local, stage.turn)),
        _first_stage(course, progress, first_step),
    )
    return _outcome(course, end)


def _first_stage(course: _Course, progress: Progress, first_step: Flat) -> _Stage:
    """The first turn evaluates the start, so that the likelihood is compiled only once."""
    state, memory = protocol.as_numbers(course.first_state()), course.memory
    if memory is not None:
        state = control.cast_like(state, memory.state)
        state = control.choose(memory.has_begun, memory.state, state)
    turn = _Turn(
        progress._replace(params=course.local.params, history=None, memory=None),  # type: ignore[arg-type]
        gradient=jnp.full_like(course.origin, jnp.nan),
        pending=first_step,
        halvings=jnp.int32(0),
        taken=jnp.int32(-1),
        moved=course.origin,
        going=jnp.bool(True),
    )
    return _Stage(turn, state, progress.history)


def _outcome(course: _Course, end: _Stage) -> tuple[Progress, Flat]:
    memory = course.memory and Memory(np.True_, end.state, course.travelled(end.turn))
    return end.turn.progress._replace(history=end.history, memory=memory), end.turn.gradient


def _loss(data: Data, local: Local, last: _Turn) -> _Loss:
    there = dataclasses.replace(local, params=last.progress.params).moved(last.pending)
    return _Loss(*jax.value_and_grad(there.loss)(local.here(data), data))


def _turn(course: _Course, stage: _Stage, loss: _Loss) -> _Stage:
    last, state, history = stage
    trial = _evaluate(course, last, loss)
    accepted = _accept(course, last, trial)
    taken, halved = _stop(course, last, trial), _halve(course, last, trial)
    this = control.choose(accepted, control.cast_like(taken, last), control.cast_like(halved, last))

    def keep(turn: _Turn, state: PyTree) -> tuple[Flat, PyTree]:
        return turn.pending, state

    branches = (keep, functools.partial(_propose, course))
    pending, state = control.switch((accepted & this.going).astype(int), branches, this, state)
    history = _recorded(history, this.progress, course.data)
    return _Stage(this._replace(pending=pending), state, history)


def _evaluate(course: _Course, last: _Turn, loss: _Loss) -> _Turn:
    """The progress that the pending step would make."""
    before, limits, dtype = last.progress, course.limits, course.origin.dtype
    there = course.at(before.params).moved(last.pending)
    value, gradient = loss
    norm = jnp.abs(gradient).max()
    noise, singularity = there.rounding(there.params)
    usual_tolerance = rounding.default_tolerance(noise, dtype)
    tolerance = jnp.where(limits.tolerance < 0, usual_tolerance, limits.tolerance)

    length = jnp.abs(last.pending).max()
    # Only chance lets a step pass that had to be halved until it was below the noise.
    is_halved_to_noise = (last.halvings > 0) & (length <= noise)
    is_lost_in_rounding = is_halved_to_noise | (length <= rounding.epsilon(dtype))
    is_at_floor = norm <= rounding.gradient_floor(noise, dtype)
    is_polishing = limits.polish & (norm <= tolerance)
    gains_nothing = norm >= before.best_norm / 2
    is_idle = (is_lost_in_rounding | is_at_floor | is_polishing) & gains_nothing
    after = before._replace(
        params=there.params,
        value=value,
        gradient_norm=norm,
        noise=noise,
        singularity=singularity,
        tolerance=tolerance,
        steps=before.steps + ~last.is_first,
        idle=jnp.where(is_idle, before.idle + 1, 0),
        best_norm=jnp.minimum(before.best_norm, norm),
    )
    moved = last.moved + last.pending
    return last._replace(
        progress=after, gradient=gradient, halvings=0, taken=last.taken + 1, moved=moved
    )


def _accept(course: _Course, last: _Turn, trial: _Turn) -> Scalar:
    """Whether to take the step. Ours must lead downhill; a user's need only stay finite."""
    if not course.optimizer.is_ours:
        return _is_finite(trial.progress)
    change = trial.progress.value - last.progress.value
    slopes = jnp.stack([last.gradient, trial.gradient]) @ last.pending  # at both ends of the step
    # Where rounding hides the change in the value, the slopes still show it. They also tell when
    # a larger change can only be rounding.
    value_noise = _value_noise(last.progress, course.data)
    is_level = jnp.abs(slopes).max() <= value_noise
    is_hidden = jnp.abs(change) <= value_noise * jnp.where(is_level, _PILED_UP, 1)
    noise_in_slopes = last.progress.noise * jnp.abs(last.pending).sum()
    is_downhill = jnp.where(is_hidden, slopes.mean() <= noise_in_slopes, change < 0)
    return _is_finite(trial.progress) & (last.is_first | is_downhill)


def _stop(course: _Course, last: _Turn, trial: _Turn) -> _Turn:
    """An accepted step, with its status and whether to go on in these coordinates."""
    before, after, is_ours = last.progress, trial.progress, course.optimizer.is_ours
    is_fresh = last.is_first | ~course.wears_out
    floor = rounding.gradient_floor(after.noise, course.origin.dtype)
    aim = jnp.where(course.limits.polish, floor, after.tolerance) / jnp.where(is_fresh, 1, 2)
    # optax gives steps of exactly zero while it accumulates gradients, or a schedule waits.
    is_waiting = (not is_ours) & ~last.is_first & ~jnp.any(last.pending != 0)
    status = _status(before, after, aim, course.limits, is_waiting)

    # Worn coordinates are only a poorer guide, so ours keep them while they lead on quickly.
    is_quick = (last.halvings == 0) & (after.gradient_norm < _QUICK * before.gradient_norm)
    is_within_radius = jnp.abs(trial.moved).max() <= course.local.radius
    # Near a singular matrix they wear out within the radius, and then overshoot at every step.
    is_misled = (last.taken > 0) & (last.halvings >= _MISLED) & course.wears_out
    going = (status == RUNNING) & (is_within_radius | (is_ours & is_quick)) & ~is_misled

    # Coordinates that have been moved away from must be made afresh to confirm a verdict.
    is_final = is_fresh | (status == Status.NO_MAXIMUM.value)
    after = after._replace(status=jnp.where(is_final, status, RUNNING))
    return trial._replace(progress=after, going=going)


def _halve(course: _Course, last: _Turn, trial: _Turn) -> _Turn:
    """After a step that was not accepted: try half of it, or fail."""
    before = last.progress
    # A re-centred move is always valid, so a user's step that overflows there has diverged.
    may_halve = ~last.is_first & (course.optimizer.is_ours | course.wears_out)
    may_halve &= last.halvings < _MOST_HALVINGS

    failure = jnp.where(_is_finite(trial.progress), Status.STALLED.value, Status.NON_FINITE.value)
    has_collapsed = last.is_first & (before.steps > 0) & (before.singularity > _ALL_BUT_SINGULAR)
    failure = jnp.where(has_collapsed, Status.NO_MAXIMUM.value, failure)
    return last._replace(
        progress=before._replace(status=jnp.where(may_halve, RUNNING, failure)),
        pending=last.pending / 2,
        halvings=last.halvings + 1,
        going=may_halve,
    )


def _propose(course: _Course, turn: _Turn, state: PyTree) -> tuple[Flat, PyTree]:
    """The optimizer's next step, and its new state."""
    now, so_far, like = turn.progress, course.travelled(turn), course.local.information
    noise = _value_noise(now, course.data)
    loss = LocalLoss(course.at(now.params), course.data, so_far, turn.pending, now.value, noise)
    step, new_state = course.optimizer.update(
        unflatten(turn.gradient, like),
        protocol.with_keys(state, course.first_state()),
        unflatten(so_far, like),
        now.value,
        loss,
    )
    # Under x64, optax promotes parts of a float32 state, which a loop cannot carry.
    proposal = flatten(step), protocol.as_numbers(new_state)
    return control.cast_like(proposal, (turn.pending, state))


def _status(
    before: Progress, after: Progress, aim: Array, limits: Limits, is_waiting: Scalar
) -> Array:
    """The first verdict that holds, or RUNNING."""
    norm, is_too_noisy = after.gradient_norm, after.noise > rounding.WORST_TOLERANCE
    is_idle, is_out_of_steps = after.idle >= _PATIENCE, after.steps >= limits.max_steps
    has_converged = (norm <= aim) | ((is_idle | is_out_of_steps) & (norm <= after.tolerance))
    is_rising = after.singularity > before.singularity
    is_rising &= after.value <= before.value + after.noise
    # A wait may end at any step. It is a stall only if it has used up most of them.
    has_waited_in_vain = is_out_of_steps & (after.idle > after.steps // 2)
    has_stalled = is_idle & (~is_waiting | has_waited_in_vain)
    verdicts = {
        Status.NO_MAXIMUM: (after.singularity > 1) & (is_rising | has_converged),
        Status.PRECISION_LIMIT: is_too_noisy & (norm <= after.noise),
        Status.CONVERGED: ~is_too_noisy & has_converged,
        Status.STALLED: has_stalled,
        Status.OUT_OF_STEPS: is_out_of_steps,
    }
    status = jnp.int32(RUNNING)
    for code, holds in reversed(verdicts.items()):
        status = jnp.where(holds, code.value, status)
    return status


def _recorded(history: History, now: Progress, data: Data) -> History:
    if not history.log_likelihood.size:
        return history
    entries = History(-now.value * data.n, now.gradient_norm)
    return jax.tree.map(lambda log, entry: log.at[now.steps].set(entry), history, entries)


def _is_finite(progress: Progress) -> Scalar:
    return jnp.isfinite(progress.value) & jnp.isfinite(progress.gradient_norm)


def _value_noise(progress: Progress, data: Data) -> Array:
    size = jnp.abs(progress.value) + data.values.shape[1]
    return _ROUNDINGS_IN_A_VALUE * (progress.noise + rounding.epsilon(size.dtype)) * size
