"""A case, posed as `fit` poses it, and the maximum to measure its gaps from."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from mvn_jax._benchmark.problems import Case
from mvn_jax._benchmark.records import ELSEWHERE, FINISHED
from mvn_jax._benchmark.wrapper import Batches, RunInputs
from mvn_jax._data.likelihood import Rows
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import cast
from mvn_jax._runtime.types import PyTree
from mvn_jax._solve.curvature import derivatives
from mvn_jax._solve.problem import Given, Problem, obstacle, pose
from mvn_jax._solve.progress import Limits, Progress, begin
from mvn_jax._solve.search import Method, solve
from mvn_jax._solve.step_rule import Optimizer
from mvn_jax._status import Status

_SAME_MAXIMUM = 1e-5  # nats per row and column
_CLOSE = 0.01  # nats, far less than any test could tell from the maximum
_SHARE_OF_BATCHES = 0.1
_MOST_DRAWS = 10**8  # of rows for the mini-batches of one run, which are drawn beforehand


class Rules(NamedTuple):
    """What is the same for every run of a benchmark."""

    max_steps: int
    batch_size: int
    rates: tuple[float, ...]
    past_the_best: float  # the search for a rate ends this many times above and below the best
    gap: float | None  # to reach; None for the default of each problem


class Yardstick(NamedTuple):
    problem: Problem  # in float64
    log_likelihood: float  # at its maximum

    @classmethod
    def of(cls, case: Case) -> "Yardstick":
        """From the closed form or, without one, from a verified fit."""
        rows = np.asarray(case.data, float) if case.setting.dtype == "float32" else case.data
        problem = pose(Given(rows, case.weights, None), case.model, None, ())
        if case.model is None and problem.data.is_reduced:
            spreads = np.diag(problem.data.values[1:])
            with np.errstate(all="ignore"):
                entropy = np.log(spreads * math.sqrt(2 * math.pi * math.e)).sum()
            return cls(problem, float(-problem.data.n * entropy))
        fit = mvn.fit(problem.dataset, case.model)
        report = mvn.verify(problem.dataset, fit, quick=True)
        if not report.verdict.is_maximum:
            raise ValueError(
                f"the problem '{case.setting.problem}' has no verified maximum:\n{report}"
            )
        return cls(problem, float(fit.log_likelihood))


@dataclasses.dataclass(frozen=True)
class Arena:
    case: Case
    rules: Rules
    yardstick: Yardstick
    problem: Problem
    start: PyTree
    anchor: np.ndarray | None  # of the mean; None if the model has no fixed coordinates
    batches: Batches | None

    @classmethod
    def of(cls, case: Case, rules: Rules, yardstick: Yardstick) -> "Arena":
        marginals = yardstick.problem.model.marginals
        init = case.init(marginals.anchor + marginals.offset, marginals.spread)
        # Host rows would be fitted in float64.
        with placement.host_float64():
            rows = jnp.asarray(case.data) if case.setting.dtype == "float32" else case.data
        problem = pose(Given(rows, case.weights, None), case.model, init, ())
        with problem.scope():
            start = cast(problem.model.start(problem.data, problem.point, False), problem.dtype)
            batches = (
                _batches(case, rules, problem) if case.setting.problem == "minibatch" else None
            )
            return cls(case, rules, yardstick, problem, start, _anchor(problem, start), batches)

    @property
    def rows_in_a_step(self) -> float:
        return float(self.problem.data.n) if self.batches is None else self.rules.batch_size

    def inputs(self, rates: np.ndarray, is_counted: bool) -> RunInputs:
        anchor = np.zeros(()) if self.anchor is None else self.anchor
        inputs = RunInputs(rates, self.start, anchor, self.batches, np.bool_(is_counted))
        return cast(inputs, self.problem.dtype)

    def search(self, optimizer: Optimizer, max_steps: int) -> Progress:
        """What `fit` does with this optimizer and this start."""
        model, data = self.problem.model, self.problem.data
        if blocked := obstacle(model, data):
            return begin(self.start, optimizer, None, 1)._replace(status=blocked)
        limits = Limits(self.problem.dtype.type(-1), np.int32(max_steps), np.False_)
        method = Method(optimizer, self.rules.max_steps + 1)
        return solve(model, data, self.start, limits, method).progress

    def gap(self, params: PyTree) -> float:
        """How far the log-likelihood is below the maximum, in float64."""
        exact, params = self.yardstick.problem, cast(params, np.float64)
        model, data = exact.model, exact.data
        if self.case.setting.dtype == "float32":
            shift = self.problem.model.marginals.anchor - model.marginals.anchor
            params = params._replace(mean=params.mean + shift)
        if (separation := model.separation(params, data)) is not None:
            _, divergence = separation
            gap = data.n * divergence  # the same, without the cancellation
        else:
            local = dataclasses.replace(model.local(self.start, data), params=params)
            loss = derivatives(local, data, local.origin())[0]
            gap = self.yardstick.log_likelihood + data.n * loss
        return float(gap) if np.isfinite(gap) else math.inf

    @functools.cached_property
    def target_gap(self) -> float:
        """Mini-batches aim at the gap that the exact fit to a share of their rows would have."""
        if self.rules.gap is not None:
            return self.rules.gap
        if self.batches is None:
            return _CLOSE
        model, data = self.problem.model, self.problem.data
        parameters = model.local(self.start, data).free.sum()
        rows = _SHARE_OF_BATCHES * self.batches.places.size
        return float(parameters / 2 * data.n / rows)

    def status(self, end: Progress, gap: float) -> str:
        status, model, data = Status(int(end.status)), self.problem.model, self.problem.data
        if status == Status.OUT_OF_STEPS and self.batches is not None:
            return FINISHED
        is_lower = gap > _SAME_MAXIMUM * data.n * self.case.setting.d
        if status == Status.CONVERGED and is_lower and not model.landscape(data).has_one_peak:
            return ELSEWHERE
        return str(status)


def _anchor(problem: Problem, start: PyTree) -> np.ndarray | None:
    """Only a free covariance has a Cholesky factor for parameters."""
    if problem.model.name != "unstructured":
        return None
    zeros = np.zeros_like(start.mean)
    return problem.model.estimates(start._replace(mean=zeros)).named.get("mean", zeros)


def _batches(case: Case, rules: Rules, problem: Problem) -> Batches:
    """Drawn with replacement, so that a row of twice the weight comes twice as often."""
    if (draws := rules.max_steps * rules.batch_size) > _MOST_DRAWS:
        raise ValueError(f"max_steps times batch_size is limited to {_MOST_DRAWS:,}, not {draws:,}")
    values = np.asarray(case.data) - problem.model.marginals.anchor
    weights = np.ones(len(values)) if case.weights is None else case.weights
    rows = problem.model.prepared(Rows(weights.sum(), values, weights))
    random = np.random.default_rng([case.seed, 2])
    shape = rules.max_steps, rules.batch_size
    places = random.choice(len(values), shape, p=weights / weights.sum())
    return Batches(rows.values, places.astype(np.int32))
