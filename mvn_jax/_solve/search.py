"""From a start to a maximum: climb, look at the curvature, and go on if that is no maximum yet."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels import rounding
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import cast, namespace
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import metric
from mvn_jax._solve.curvature import WEAK, Differences, Spectrum, curvature, derivatives, flatness
from mvn_jax._solve.landscape import Climbable, Landscape
from mvn_jax._solve.local import Flat, Local
from mvn_jax._solve.loop import climb
from mvn_jax._solve.progress import RUNNING, Limits, Progress, begin
from mvn_jax._solve.step_rule import Optimizer
from mvn_jax._status import Status

DEFAULT_MAX_STEPS = 10_000
ACCURACY = 1e-4  # in local coordinates, that a fit in float32 should have
_ENOUGH_CURVATURE = 0.1  # to know that there is this much is always enough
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
    free: Bool[Array, " size"]  # which entries of a step are parameters
    boundary: Bool[Array, " variances"]

    @property
    def converged(self) -> Scalar:
        return self.progress.status == Status.CONVERGED.value

    @property
    def is_accurate(self) -> Scalar:
        error = self.progress.gradient_norm + self.progress.noise
        return self.converged & (error <= -1.001 * self.curvature * ACCURACY)


class _Search(NamedTuple):
    """What is the same in every round of a search."""

    model: Climbable
    landscape: Landscape
    data: Data
    limits: Limits
    optimizer: Optimizer
    is_sharp: bool  # whether to make the coordinates exact, whatever that costs
    at_start: Local | None  # the coordinates around the start, if they are at hand


class _Round(NamedTuple):
    """Where a round leaves the search."""

    solution: Solution
    polish: Scalar  # see `Limits`
    escapes: Scalar


def solve(model: Climbable, data: Data, params: PyTree, limits: Limits, method: Method) -> Solution:
    """A local maximum near `params`, or the status that says why there is none."""
    landscape, is_users = model.landscape(data), method.optimizer is not None
    local = coordinates(model, data, params, sharp=is_users)
    if method.optimizer is None:
        optimizer = Optimizer.ours(landscape.optimizer)
    else:
        optimizer = method.optimizer.settled(local, data)
    progress = begin(params, optimizer, local, method.history_length)
    start = Solution(
        progress,
        curvature=progress.value.dtype.type(-1),
        flat=np.int32(0),
        free=np.zeros(local.free.shape, bool),
        boundary=np.zeros(local.boundary.shape, bool),
    )
    search = _Search(model, landscape, data, limits, optimizer, is_users, local)
    size = len(local.origin())
    if is_users or not landscape.is_rough or size > metric.MOST_EXACT:
        return _in_rounds(search, start)

    # Rough coordinates are cheap and mostly enough. Exact ones take over where they leave a doubt.
    some_steps = namespace(params, limits).minimum(limits.max_steps, _ROUGH_STEPS + size)
    rough = _in_rounds(search._replace(limits=limits._replace(max_steps=some_steps)), start)
    is_sure = rough.converged & (rough.curvature <= -WEAK)
    exact = search._replace(is_sharp=True, at_start=None)
    return control.when(~is_sure, functools.partial(_in_rounds, exact), rough)


def ascend(
    model: Climbable, data: Data, start: Progress, limits: Limits, optimizer: Optimizer
) -> Progress:
    """Only climb: no look at the curvature."""

    def one_round(progress: Progress) -> Progress:
        local = coordinates(model, data, progress.params, sharp=not optimizer.is_ours)
        local = _trusted(local, optimizer)
        return climb(local, data, progress, limits, local.origin(), optimizer=optimizer)[0]

    return control.repeat(lambda progress: progress.status == RUNNING, one_round, start)


def coordinates(model: Climbable, data: Data, params: PyTree, sharp: bool) -> Local:
    local = model.local(params, data)
    # Constants on the host may be in a higher precision than the search is.
    rest = cast(dataclasses.replace(local, gaussian=None), local.origin().dtype)  # type: ignore[arg-type]
    local = dataclasses.replace(rest, params=params, gaussian=local.gaussian)
    return metric.sharpened(local, data) if sharp else local


class _Try(NamedTuple):
    params: PyTree
    is_found: Scalar
    count: Scalar


def step_while(local: Local, data: Data, direction: Flat, below: Scalar) -> tuple[PyTree, Scalar]:
    """The longest of several steps along `direction`, or against it, with a loss below `below`.

    It also says whether there was one. If not, the parameters stay.
    """
    xp = namespace(local.params, direction)

    def goes_on(last: _Try) -> Scalar:
        return ~last.is_found & (last.count < _MOST_TRIES)

    def attempt(last: _Try) -> _Try:
        sign, length = xp.where(last.count % 2, -1, 1), _SHORTER ** (last.count // 2)
        trial = local.moved((sign * length).astype(direction.dtype) * direction)
        loss, _, _ = derivatives(trial, data, direction)
        return _Try(trial.params, loss < below, last.count + 1)

    end = control.repeat(goes_on, attempt, _Try(local.params, np.False_, np.int32(0)))
    return control.choose(end.is_found, end.params, local.params), end.is_found


def _in_rounds(search: _Search, start: Solution) -> Solution:
    """Climb, in fresh coordinates each time, until a round ends with a status."""

    def is_running(last: _Round) -> Scalar:
        return last.solution.progress.status == RUNNING

    start = start._replace(progress=start.progress._replace(status=np.int32(RUNNING)))
    first = _Round(start, polish=np.False_, escapes=np.int32(0))
    return control.repeat(is_running, functools.partial(_one_round, search), first).solution


def _one_round(search: _Search, last: _Round) -> _Round:
    data, optimizer, before = search.data, search.optimizer, last.solution.progress
    local = search.at_start
    if local is None or before.params is not local.params:
        local = coordinates(search.model, data, before.params, search.is_sharp)
    local = _trusted(local, optimizer)

    limits = search.limits._replace(polish=last.polish)
    progress, gradient = climb(local, data, before, limits, local.origin(), optimizer=optimizer)
    solution = last.solution._replace(progress=progress, free=local.free, boundary=local.boundary)
    this = last._replace(solution=solution)
    if search.landscape.has_one_peak:
        return this

    at_end = dataclasses.replace(local, params=progress.params)

    def change_of_gradient(step: Flat) -> Flat:
        no_more = limits._replace(max_steps=0 * limits.max_steps)
        _, there = climb(at_end, data, progress, no_more, step, optimizer=optimizer)
        return there - gradient

    def judged(this: _Round) -> _Round:
        differences = Differences(change_of_gradient, progress.noise)
        return _judged(search, at_end, this, _curvature_at(search, at_end, progress, differences))

    return control.when(solution.converged, judged, this)


def _curvature_at(
    search: _Search, local: Local, progress: Progress, differences: Differences
) -> Spectrum:
    """As much of the spectrum as it takes to judge a stationary point."""
    xp, norm = namespace(progress), progress.gradient_norm
    zero = flatness(norm, progress.noise)
    # With more curvature than this, the point is within ACCURACY of the maximum.
    for_accuracy = xp.minimum((norm + progress.noise) / ACCURACY, _ENOUGH_CURVATURE)
    bounds: list[Scalar] = [WEAK, zero, for_accuracy, search.landscape.weak_curvature]
    enough = functools.reduce(xp.maximum, bounds).astype(norm.dtype)
    return curvature(local, search.data, zero, enough, differences)


def _judged(search: _Search, local: Local, this: _Round, spectrum: Spectrum) -> _Round:
    """At a stationary point: stay, come closer, or step off a saddle."""
    progress, limits = this.solution.progress, search.limits
    xp, norm = namespace(progress), progress.gradient_norm
    zero = flatness(norm, progress.noise)

    def step_off(_: tuple[PyTree, Scalar]) -> tuple[PyTree, Scalar]:
        return step_while(local, search.data, spectrum.direction, progress.value - progress.noise)

    is_saddle, is_out_of_steps = spectrum.highest > zero, progress.steps >= limits.max_steps
    may_leave = is_saddle & ~is_out_of_steps & (this.escapes < _MOST_ESCAPES)
    params, has_left = control.when(may_leave, step_off, (progress.params, np.False_))

    # Weak curvature leaves the parameters far off, and looks like none until the gradient is less.
    is_weak = ~is_saddle & (spectrum.highest > -WEAK)
    can_be_less = (limits.tolerance < 0) & (
        norm > rounding.gradient_floor(progress.noise, norm.dtype)
    )
    polish = is_weak & can_be_less & ~this.polish

    has_faded = (spectrum.zeros > 0) & search.landscape.is_degenerate(params)
    cases = {
        RUNNING: has_left | polish,
        Status.OUT_OF_STEPS.value: is_saddle & is_out_of_steps,
        Status.STALLED.value: ~(spectrum.highest <= zero),
        Status.NO_MAXIMUM.value: has_faded,
    }
    progress = progress._replace(
        params=params,
        status=xp.select(list(cases.values()), list(cases), Status.CONVERGED.value).astype(
            np.int32
        ),
        steps=progress.steps + has_left,
        idle=0 * progress.idle,
        best_norm=xp.where(has_left, np.inf, norm).astype(norm.dtype),
    )
    solution = this.solution._replace(
        progress=progress, curvature=spectrum.highest, flat=spectrum.zeros
    )
    return _Round(solution, (this.polish | polish) & ~has_left, this.escapes + has_left)


def _trusted(local: Local, optimizer: Optimizer) -> Local:
    """With the radius within which this optimizer can rely on the coordinates."""
    if optimizer.is_ours:
        return local
    short = namespace(local).where(local.radius < np.inf, _SHORT_RADIUS, np.inf)
    return dataclasses.replace(local, radius=short.astype(local.origin().dtype))
