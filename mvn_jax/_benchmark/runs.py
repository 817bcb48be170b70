"""One optimizer on the cases of one setting, at its best learning rate."""

import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from mvn_jax._benchmark.arena import Arena
from mvn_jax._benchmark.records import (
    CONVERGED,
    COSTS,
    ELSEWHERE,
    ERROR,
    FINISHED,
    NOT_APPLICABLE,
    Record,
)
from mvn_jax._benchmark.wrapper import MakeOptimizer, NotApplicableError, under_test
from mvn_jax._solve.progress import Progress
from mvn_jax._solve.step_rule import Optimizer

RATES = (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 3.0, 10.0)

_LIKELY_RATE = 0.3  # the search starts near it, as a good run early cuts the others short
_WIDER = 3  # times, is the search while no rate has converged
_EVERY_STEP, _POINTS = 20, 100  # a history has the first steps, and then evenly spaced logarithms
_ORDERLY = (CONVERGED, FINISHED, "out of steps")
_TIMED_AGAIN = 0.01  # seconds, below which one timing is mostly noise


class LearningRate(NamedTuple):
    first: float | None = None  # None for an optimizer that brings its own
    decays: bool = False  # along half a cosine, to zero at the last step

    def at_each(self, steps: int) -> np.ndarray:
        shares = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        return (self.first or 0.0) * (shares if self.decays else np.ones(steps))


class Attempt(NamedTuple):
    rate: LearningRate
    status: str
    seconds: float
    evaluations: np.ndarray  # up to each step
    gaps: np.ndarray  # after each step
    reached: int | None  # the first step within the target gap

    @property
    def gap(self) -> float:
        return float(self.gaps[-1])

    @property
    def rank(self) -> tuple[int, float]:
        """The least is the best. Mini-batches, which never converge, go by where they finish."""
        if self.status == CONVERGED:
            return 0, self.evaluations[-1]
        if self.status in ("non-finite", "no maximum"):
            return 3, self.gap
        if self.reached is not None and self.status != FINISHED:
            return 1, self.evaluations[self.reached]
        return 2, self.gap


class Contestant:
    """An optimizer, or a function from a learning rate to one, in some coordinates."""

    def __init__(
        self, label: str, given: optax.GradientTransformation | MakeOptimizer, coordinates: str
    ) -> None:
        self.label, self.coordinates = label, coordinates
        self.is_tuned = callable(given)
        self._make: MakeOptimizer = given if callable(given) else lambda rate: given
        self._takes_traced_rate = True
        self._calls: list[int] = []

    def race(self, tuning: Arena, reported: Sequence[Arena]) -> list[Record]:
        """A record for each reported seed, all at the rate that was best on `tuning`."""
        if self.coordinates != "local" and tuning.anchor is None:
            return [self._blank(arena, NOT_APPLICABLE) for arena in reported]
        try:
            with tuning.problem.scope(), np.errstate(all="ignore"):
                compile_seconds = self._compile(tuning)
                rate = self._tune(tuning) if self.is_tuned else LearningRate()
                return [self._record(arena, rate, compile_seconds) for arena in reported]
        except NotApplicableError:
            return [self._blank(arena, NOT_APPLICABLE) for arena in reported]
        except Exception as error:  # in the optimizer under test
            message = f"{type(error).__name__}: {error}"
            return [self._blank(arena, ERROR) | {"error": message} for arena in reported]

    def _compile(self, arena: Arena) -> float:
        rate = LearningRate(arena.rules.rates[0] if self.is_tuned else None)
        try:
            return self._attempt(arena, rate, max_steps=0).seconds
        except jax.errors.JAXTypeError:  # such as `if rate > 0`: each rate needs its own program
            self._takes_traced_rate = False
            return self._attempt(arena, rate, max_steps=0).seconds

    def _tune(self, arena: Arena) -> LearningRate:
        may_decay = arena.batches is not None and self._takes_traced_rate
        kinds = (False, True) if may_decay else (False,)
        finalists = [self._best_attempt(arena, decays) for decays in kinds]
        return min(finalists, key=lambda attempt: attempt.rank).rate

    def _best_attempt(self, arena: Arena, decays: bool) -> Attempt:
        rates = sorted(arena.rules.rates, key=lambda rate: abs(math.log(rate / _LIKELY_RATE)))
        first_gap, max_steps = arena.gap(arena.start), arena.rules.max_steps
        attempts: dict[float, Attempt] = {}
        too_slow, too_fast = 0.0, math.inf
        for rate in rates:
            if not too_slow < rate < too_fast:
                continue
            attempts[rate] = attempt = self._attempt(arena, LearningRate(rate, decays), max_steps)
            best = min(attempts, key=lambda rate: attempts[rate].rank)
            if attempt.status == CONVERGED:  # more steps than that cannot cost less
                max_steps = min(max_steps, attempt.evaluations[-1])
            # Among runs that do not converge, the best is much a matter of luck.
            has_winner = attempts[best].status == CONVERGED
            reach = arena.rules.past_the_best * (1 if has_winner else _WIDER)
            if rate > best * reach:
                too_fast = rate
            # A rate that diverges says nothing against smaller ones.
            is_stable = attempt.status in _ORDERLY and attempt.gap < first_gap
            if is_stable and rate < best / reach:
                too_slow = rate
        return attempts[best]

    def _attempt(
        self, arena: Arena, rate: LearningRate, max_steps: int, is_counted: bool = True
    ) -> Attempt:
        make, fixed_rate = self._make, None
        if not self._takes_traced_rate:
            make, fixed_rate = lambda _: self._make(rate.first), rate.first
        optimizer = Optimizer(
            functools.partial(under_test, make, self.coordinates, self._calls),
            key=(self, fixed_rate),
            inputs=arena.inputs(rate.at_each(arena.rules.max_steps), is_counted),
        )
        self._calls.clear()
        began = time.perf_counter()
        end = arena.search(optimizer, max_steps)
        seconds = time.perf_counter() - began
        jax.effects_barrier()
        # One evaluation at the start and one after each step, beside the optimizer's own.
        own = np.bincount(self._calls, minlength=end.steps)[: end.steps]
        evaluations = np.cumsum([1, *(own + 1)])
        log_likelihoods = end.history.log_likelihood[: end.steps].astype(float)
        gaps = np.append(arena.yardstick.log_likelihood - log_likelihoods, arena.gap(end.params))
        status, reached = arena.status(end, gaps[-1]), _first_within_target(arena, end, gaps)
        return Attempt(rate, status, seconds, evaluations, gaps, reached)

    def _record(self, arena: Arena, rate: LearningRate, compile_seconds: float) -> Record:
        attempt = self._attempt(arena, rate, arena.rules.max_steps)
        # The check of the curvature is compiled when a run first converges.
        may_have_compiled = attempt.status in (CONVERGED, ELSEWHERE) or not self._takes_traced_rate
        if may_have_compiled or self._calls or attempt.seconds < _TIMED_AGAIN:
            again = self._attempt(arena, rate, arena.rules.max_steps, is_counted=False)
            attempt = attempt._replace(seconds=min(attempt.seconds, again.seconds))
        rates = arena.rules.rates
        return {
            **self._blank(arena, attempt.status),
            **_measures(arena, attempt),
            "learning_rate": rate.first,
            "rate_decays": rate.decays,
            "rate_at_edge": len(rates) > 1 and rate.first in (min(rates), max(rates)),
            "compile_seconds": compile_seconds,
        }

    def _blank(self, arena: Arena, status: str) -> Record:
        return {
            "optimizer": self.label,
            "coordinates": self.coordinates,
            **arena.case.setting._asdict(),
            "seed": arena.case.seed,
            "status": status,
            "steps": 0,
            "evaluations": 0,
            "rows_seen": 0,
            "seconds": math.nan,
            "gap": math.nan,
            "target_gap": arena.target_gap,
            **{f"{cost}_to_gap": None for cost in COSTS},
            "learning_rate": None,
            "rate_decays": False,
            "rate_at_edge": False,
            "compile_seconds": 0.0,
            "error": None,
            "history": None,
        }


def _first_within_target(arena: Arena, end: Progress, gaps: np.ndarray) -> int | None:
    """Only the last gap is exact. The others have the rounding of the run, which may fake a dip."""
    rounding = arena.problem.data.n * arena.case.setting.d * end.noise
    is_within = gaps <= arena.target_gap
    is_sure = is_within[-1] or np.any(gaps + rounding <= arena.target_gap)
    return int(np.argmax(is_within)) if is_sure else None


def _measures(arena: Arena, attempt: Attempt) -> Record:
    """What a run cost in all, up to the target gap, and along the way."""
    evaluations, last = attempt.evaluations, len(attempt.gaps) - 1
    steps = np.arange(last + 1)
    # A compiled loop has no clock, so its time is shared out by its evaluations.
    seconds = attempt.seconds * evaluations / evaluations[-1]
    course = {
        "steps": steps,
        "evaluations": evaluations,
        "rows_seen": arena.rows_in_a_step * steps,
        "seconds": seconds,
        "gap": attempt.gaps,
    }
    measures: Record = {name: values[-1].item() for name, values in course.items()}

    spaced = np.geomspace(_EVERY_STEP, max(arena.rules.max_steps, _EVERY_STEP), _POINTS).round()
    is_kept = (steps < _EVERY_STEP) | np.isin(steps, spaced) | (steps == last)
    if (reached := attempt.reached) is not None:
        measures |= {f"{cost}_to_gap": course[cost][reached].item() for cost in COSTS}
        is_kept[reached] = True
    history = {name: values[is_kept].tolist() for name, values in course.items()}
    return measures | {"history": history}
