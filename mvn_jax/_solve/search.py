"""From a start to a maximum: climb, look at the curvature, and go on if that is no maximum yet."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import cast, namespace
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import metric
from mvn_jax._solve.curvature import WEAK, Differences, Product, curvature, derivatives, flatness
from mvn_jax._solve.local import Flat, Local, Model
from mvn_jax._solve.loop import RUNNING, Limits, Progress, begin, climb
from mvn_jax._status import Status

DEFAULT_MAX_STEPS = 10_000
ACCURACY = 1e-4  # in local coordinates, that a fit in float32 should have
_MOST_ESCAPES = 10  # from saddles
_SHORTER, _MOST_TRIES = 0.7, 160  # steps off a saddle, in both directions, down to 1e-12
_SHORT_RADIUS = 0.05  # other optimizers have no line search to make up for stale coordinates
_ROUGH_STEPS = 200  # in rough coordinates, and as many as there are parameters, before exact ones


@dataclasses.dataclass(frozen=True)
class Method:
    """How to search. It is part of a compiled program."""

    optimizer: Optimizer | None = None  # the model's own by default
    history_length: int = 0


class Solution(NamedTuple):
    progress: Progress
    curvature: Scalar  # the Hessian's highest eigenvalue, or a bound on it
    flat: Scalar  # in how many directions the data say nothing
    free: Array  # which entries of a step are parameters
    boundary: Array

    @property
    def converged(self) -> Scalar:
        return self.progress.status == Status.CONVERGED.value

    @property
    def is_accurate(self) -> Scalar:
        error = self.progress.gradient_norm + self.progress.noise
        return self.converged & (error <= -1.001 * self.curvature * ACCURACY)


def solve(model: Model, data: Data, params: PyTree, limits: Limits, method: Method) -> Solution:
    """A local maximum near `params`, or the status that says why there is none."""
    local = coordinates(model, data, params, sharp=method.optimizer is not None)
    optimizer = (
        method.optimizer.settled(local, data)
        if method.optimizer
        else Optimizer.ours(model.optimizer(data))
    )
    progress = begin(params, optimizer, local, method.history_length)
    free, boundary = (np.zeros(part.shape, bool) for part in (local.free, local.boundary))
    start = Solution(progress, progress.value.dtype.type(-1), progress.steps, free, boundary)

    def search(solution: Solution, limits: Limits, sharp: bool, local: Local | None) -> Solution:
        return _search(model, data, solution, limits, optimizer, sharp, local)

    if method.optimizer or not model.is_rough(data):
        return search(start, limits, method.optimizer is not None, local)
    xp, size = namespace(params, limits), len(local.origin())
    patience = limits.max_steps if size > metric.MOST_EXACT else _ROUGH_STEPS + size
    some = limits._replace(max_steps=xp.minimum(limits.max_steps, patience))
    rough = search(start, some, False, local)
    if size > metric.MOST_EXACT:
        return rough
    sure = rough.converged & (rough.curvature <= -WEAK)
    return control.when(~sure, lambda rough: search(rough, limits, True, None), rough)


def ascend(
    model: Model, data: Data, start: Progress, limits: Limits, optimizer: Optimizer
) -> Progress:
    """Only climb: no look at the curvature."""

    def one_round(progress: Progress) -> Progress:
        local = coordinates(model, data, progress.params, sharp=not optimizer.is_ours)
        local = _trusted(local, optimizer)
        return climb(local, data, progress, limits, local.origin(), optimizer=optimizer)[0]

    return control.repeat(lambda progress: progress.status == RUNNING, one_round, start)


def _trusted(local: Local, optimizer: Optimizer) -> Local:
    if optimizer.is_ours:
        return local
    short = namespace(local).where(local.radius < np.inf, _SHORT_RADIUS, np.inf)
    return dataclasses.replace(local, radius=short.astype(local.origin().dtype))


def step_while(local: Local, data: Data, direction: Flat, below: Scalar) -> tuple[PyTree, Scalar]:
    """The longest of several steps along `direction`, or against it, with a loss below `below`."""
    xp = namespace(local.params, direction)

    def attempt(state: Any) -> Any:
        tries = state[0]
        length = (xp.where(tries % 2, -1, 1) * _SHORTER ** (tries // 2)).astype(direction.dtype)
        trial = local.moved(length * direction)
        return tries + 1, trial.params, derivatives(trial, data, direction)[0] < below

    start = (np.int32(0), local.params, np.False_)
    _, params, found = control.repeat(lambda s: ~s[2] & (s[0] < _MOST_TRIES), attempt, start)
    return control.choose(found, params, local.params), found


class _State(NamedTuple):
    solution: Solution
    polish: Scalar
    escapes: Scalar


def _search(
    model: Model,
    data: Data,
    solution: Solution,
    limits: Limits,
    optimizer: Optimizer,
    sharp: bool,
    known: Local | None,
) -> Solution:
    def one_round(state: _State) -> _State:
        solution, progress = state.solution, state.solution.progress
        local = known
        if local is None or progress.params is not local.params:
            local = coordinates(model, data, progress.params, sharp)
        local = _trusted(local, optimizer)
        now = limits._replace(polish=state.polish)
        progress, gradient = climb(local, data, progress, now, local.origin(), optimizer=optimizer)
        solution = solution._replace(progress=progress, free=local.free, boundary=local.boundary)
        state = state._replace(solution=solution)
        if model.has_one_stationary_point(data):
            return state
        local = dataclasses.replace(local, params=progress.params)

        def change(step: Flat) -> Flat:
            no_more = now._replace(max_steps=0 * now.max_steps)
            return climb(local, data, progress, no_more, step, optimizer=optimizer)[1] - gradient

        def judged(state: _State) -> _State:
            return _judge(model, data, local, state, limits, change)

        return control.when(progress.status == Status.CONVERGED.value, judged, state)

    progress = solution.progress._replace(status=np.int32(RUNNING))
    start = _State(solution._replace(progress=progress), np.False_, np.int32(0))
    return control.repeat(
        lambda s: s.solution.progress.status == RUNNING, one_round, start
    ).solution


def _judge(
    model: Model, data: Data, local: Local, state: _State, limits: Limits, change: Product
) -> _State:
    """At a stationary point: stay, come closer, or step off a saddle."""
    progress = state.solution.progress
    xp, norm = namespace(progress), progress.gradient_norm
    zero = flatness(norm, progress.noise)
    # With more curvature than this, the point is within ACCURACY of the maximum.
    needed = xp.minimum((norm + progress.noise) / ACCURACY, 0.1)
    enough = xp.maximum(xp.maximum(WEAK, zero), xp.maximum(needed, model.doubtful_curvature(data)))
    hint = Differences(change, progress.noise)
    spectrum = curvature(local, data, zero, enough.astype(norm.dtype), hint)
    saddle = spectrum.highest > zero

    def step_off(_: Any) -> Any:
        return step_while(local, data, spectrum.direction, progress.value - progress.noise)

    out_of_steps = progress.steps >= limits.max_steps
    may_leave = saddle & ~out_of_steps & (state.escapes < _MOST_ESCAPES)
    params, left = control.when(may_leave, step_off, (progress.params, np.False_))
    # Weak curvature leaves the parameters far off, and looks like none until the gradient is less.
    polish = ~saddle & (spectrum.highest > -WEAK) & ~state.polish & (limits.tolerance < 0)
    polish &= norm > rounding.gradient_floor(progress.noise, norm.dtype)

    status = xp.select(
        [left | polish, saddle & out_of_steps, ~(spectrum.highest <= zero)],
        [RUNNING, Status.OUT_OF_STEPS.value, Status.STALLED.value],
        xp.where((spectrum.zeros > 0) & model.is_degenerate(params), Status.NO_MAXIMUM.value, 0),
    ).astype(np.int32)
    progress = progress._replace(
        params=params,
        status=status,
        steps=progress.steps + left,
        idle=0 * progress.idle,
        best_norm=xp.where(left, np.inf, norm).astype(norm.dtype),
    )
    solution = state.solution._replace(
        progress=progress, curvature=spectrum.highest, flat=spectrum.zeros
    )
    return _State(solution, (state.polish | polish) & ~left, state.escapes + left)


def coordinates(model: Model, data: Data, params: PyTree, sharp: bool) -> Local:
    local = model.local(params, data)
    # Constants on the host may be in a higher precision than the search is.
    rest = cast(dataclasses.replace(local, gaussian=None), local.origin().dtype)  # type: ignore[arg-type]
    local = dataclasses.replace(rest, params=params, gaussian=local.gaussian)
    return metric.sharpened(local, data) if sharp else local
