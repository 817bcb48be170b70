"""One optimizer on one case, at its best learning rate."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import mvn_jax as mvn
from mvn_jax._benchmark.coordinates import Inputs, NotApplicableError, under_test
from mvn_jax._benchmark.problems import BATCH_ROWS, Case
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import cast
from mvn_jax._runtime.reuse import Optimizer
from mvn_jax._runtime.types import PyTree
from mvn_jax._solve.curvature import derivatives
from mvn_jax._solve.loop import Limits, Progress, begin
from mvn_jax._solve.problem import Given, Problem, obstacle, pose
from mvn_jax._solve.search import Method, solve
from mvn_jax._status import Status

# A good one early cuts the others short.
RATES = (0.3, 1.0, 0.6, 0.1, 0.03, 0.01, 0.003, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
NOT_APPLICABLE, FINISHED, ELSEWHERE = "not applicable", "finished", "other stationary point"
_POINTS = 80  # that a record keeps of its history
_SAME_MAXIMUM = 1e-5  # nats per row and column
_PAST_THE_BEST = 20  # a rate so many times below the best ends the search
_TIMED_AGAIN = 0.01  # seconds, below which one timing is mostly noise


@dataclasses.dataclass
class Arena:
    """A case, posed as `fit` poses it, and the maximum to measure its gaps from."""

    case: Case
    problem: Problem
    exact: Problem  # the same rows in float64
    start: PyTree
    best: float
    inputs: Inputs
    max_steps: int

    @classmethod
    def of(cls, case: Case, max_steps: int) -> "Arena":
        is_rounded = case.setting.dtype == "float32"
        rows = case.data.astype(float) if is_rounded else case.data
        exact = pose(Given(rows, case.weights, None), case.model, None, ())
        marginals, best = exact.model.marginals, _maximum(exact, case)
        init = case.init(marginals.anchor + marginals.offset, marginals.spread)
        with placement.host_float64():
            rows = jax.numpy.asarray(case.data) if is_rounded else case.data
        problem = pose(Given(rows, case.weights, None), case.model, init, ())
        with problem.scope():
            start = cast(problem.model.start(problem.data, problem.point, False), problem.dtype)
        inputs = Inputs(problem.dtype.type(0), start, None, None)
        if case.setting.problem == "minibatch":
            shares = None if case.weights is None else case.weights / case.weights.sum()
            random = np.random.default_rng(case.setting.seed)
            batches = random.choice(len(rows), (max_steps, BATCH_ROWS), p=shares)
            inputs = inputs._replace(rows=rows - marginals.anchor, batches=batches)
        return cls(case, problem, exact, start, best, inputs, max_steps)

    def climb(self, optimizer: Optimizer, rate: float | None, max_steps: int) -> Progress:
        model, data, number = self.problem.model, self.problem.data, self.problem.dtype.type
        optimizer = optimizer.given(self.inputs._replace(rate=number(rate or 0)))
        if blocked := obstacle(model, data):
            return begin(self.start, optimizer, None, 1)._replace(status=blocked)
        limits = Limits(number(-1), np.int32(max_steps), np.False_)
        method = Method(optimizer, self.max_steps + 1)
        return solve(model, data, self.start, limits, method).progress

    def gap(self, params: PyTree) -> float:
        """How far the log-likelihood is below the maximum, in float64."""
        model, data, params = self.exact.model, self.exact.data, cast(params, np.float64)
        if self.case.setting.dtype == "float32":
            shift = self.problem.model.marginals.anchor - model.marginals.anchor
            params = params._replace(mean=params.mean + shift)
        if (apart := model.separation(params, data)) is not None:
            gap = data.n * apart[1]  # the same, without the cancellation
        else:
            local = dataclasses.replace(model.local(self.start, data), params=params)
            gap = self.best + data.n * derivatives(local, data, local.origin())[0]
        return float(gap) if np.isfinite(gap) else math.inf

    def status(self, end: Progress, gap: float) -> str:
        status, size = Status(int(end.status)), self.exact.data.n * self.case.setting.d
        if status == Status.OUT_OF_STEPS and self.inputs.rows is not None:
            return FINISHED
        has_one = self.exact.model.has_one_stationary_point(self.exact.data)
        elsewhere = status == Status.CONVERGED and not has_one and gap > _SAME_MAXIMUM * size
        return ELSEWHERE if elsewhere else str(status)


def _maximum(exact: Problem, case: Case) -> float:
    """The log-likelihood of the closed form or, without one, of a verified maximum."""
    if case.model is None and exact.data.is_reduced:
        root = exact.data.values[1:].T
        with np.errstate(all="ignore"):
            return -exact.data.n * np.log(np.diag(root) * math.sqrt(2 * math.pi * math.e)).sum()
    fit = mvn.fit(exact.dataset, case.model)
    if not (report := mvn.verify(exact.dataset, fit, quick=True)).verdict.is_maximum:
        raise ValueError(f"the problem '{case.setting.problem}' has no yardstick:\n{report}")
    return float(fit.log_likelihood)


class Contestant:
    """An optimizer, or a function from a learning rate to one, in some coordinates."""

    def __init__(self, given: Any, coordinates: str) -> None:
        self.coordinates, self.is_tuned = coordinates, not hasattr(given, "update")
        self.make: Callable[[Any], Any] = given if self.is_tuned else lambda rate: given
        self._rates: dict[Any, Sequence[float | None]] = {}
        self._takes_traced_rate = True

    def run(self, arena: Arena) -> dict[str, Any]:
        """The rate is searched on the first seed, and kept for the others."""
        setting = arena.case.setting
        record: dict[str, Any] = {
            "status": NOT_APPLICABLE,
            "steps": 0,
            "seconds": math.nan,
            "gap": math.nan,
        }
        record |= {"learning_rate": None, "compile_seconds": 0.0, "history": None, "error": None}
        if self.coordinates != "local" and setting.problem == "factor":
            return record  # it has no Cholesky factor
        rates = self._rates.get(setting[:-1], RATES if self.is_tuned else [None])
        try:
            with arena.problem.scope(), np.errstate(all="ignore"):
                record |= self._best(arena, rates)
        except NotApplicableError:
            return record
        except Exception as error:  # in the optimizer under test
            return record | {"status": "error", "error": f"{type(error).__name__}: {error}"}
        self._rates[setting[:-1]] = [record["learning_rate"]]
        return record

    def _best(self, arena: Arena, rates: Sequence[float | None]) -> dict[str, Any]:
        try:
            compiling, _ = self._timed(arena, rates[0], 0)
        except jax.errors.JAXTypeError:  # such as `if rate > 0`: each rate needs its own program
            self._takes_traced_rate = False
            compiling, _ = self._timed(arena, rates[0], 0)
        tries, most, first_gap = [], arena.max_steps, arena.gap(arena.start)
        for rate in rates:
            seconds, end = self._timed(arena, rate, most)
            gap = arena.gap(end.params)
            status = arena.status(end, gap)
            if status == "converged":
                most = int(end.steps)
            rank = (0, most) if status == "converged" else (1 + (status != FINISHED), gap)
            is_stable = status in ("converged", FINISHED, "out of steps") and gap < first_gap
            tries.append((rank, rate, seconds, status, gap, end))
            best_rate = min(tries, key=lambda each: each[0])[1]
            if rate and best_rate and is_stable and rate * _PAST_THE_BEST < best_rate:
                break
        _, rate, seconds, status, gap, end = min(tries, key=lambda each: each[0])
        if seconds < _TIMED_AGAIN or not self._takes_traced_rate:
            seconds = min(self._timed(arena, rate, arena.max_steps)[0] for _ in range(2))
        steps = np.unique(np.geomspace(1, end.steps + 1, _POINTS).round().astype(int)) - 1
        gaps = arena.best - end.history.log_likelihood[steps].astype(float)
        rows = float(arena.exact.data.n) if arena.inputs.rows is None else BATCH_ROWS
        history = {"steps": steps, "rows_seen": rows * steps, "gap": np.append(gaps[:-1], gap)}
        return {
            "status": status,
            "steps": int(end.steps),
            "seconds": seconds,
            "gap": gap,
            "rows_seen": rows * int(end.steps),
            "learning_rate": rate,
            "compile_seconds": compiling,
            "history": {name: values.tolist() for name, values in history.items()},
        }

    def _timed(self, arena: Arena, rate: float | None, max_steps: int) -> tuple[float, Progress]:
        make = self.make if self._takes_traced_rate else lambda _: self.make(rate)
        key = self, None if self._takes_traced_rate else rate
        optimizer = Optimizer(functools.partial(under_test, make, self.coordinates), key)
        began = time.perf_counter()
        end = arena.climb(optimizer, rate, max_steps)
        return time.perf_counter() - began, end
