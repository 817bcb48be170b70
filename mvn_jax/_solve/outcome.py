"""From where the search ended to a `Fit`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mvn_jax._arrays.labels import Index
from mvn_jax._data.marginals import fingerprint
from mvn_jax._gaussian import Gaussian
from mvn_jax._results import Fit, Maximum
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import failures
from mvn_jax._solve.local import fixed
from mvn_jax._solve.loop import History
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._solve.search import Solution
from mvn_jax._status import Status
from mvn_jax.covariance import LowRank
from mvn_jax.models._base import Estimates

_SAME_MAXIMUM = 1e-6  # nats per row, between the values and as a divergence


class Found(NamedTuple):
    """It has only a status if an eager fit never started."""

    status: Scalar
    best: Solution | None = None
    params: PyTree = None
    log_likelihood: Scalar = np.nan
    estimates: Estimates | None = None
    solutions: Solution | None = None  # stacked
    count: Scalar = 0

    @property
    def is_accurate(self) -> Scalar:
        return self.best is not None and self.best.is_accurate


def assemble(problem: Problem, found: Found, options: Options) -> tuple[Fit, ValueError | None]:
    """The fit, and for an eager one that failed, the error that says why."""
    dataset, model = problem.dataset, problem.model
    fields = {
        "n": dataset.n,
        **dataset.counts._asdict(),
        "patterns": dataset.patterns,
        "maxima": (),
        "_fingerprint": fingerprint(dataset.data, dataset.marginals),
        "model": model.name,
        "columns": dataset.columns,
        "index": None,
    }
    if found.best is None:
        fields |= _never_started(dataset.shape[1], found.status)
    else:
        fields |= _estimates(problem, found, options)
    if problem.is_traced:
        return Fit(**fields), None

    for name in ("n", "rows_used", "empty_rows", "missing_cells", "steps", "n_parameters"):
        whole = float(fields[name]).is_integer() and fields[name] < 2**53
        fields[name] = int(fields[name]) if whole else float(fields[name])
    status = fields["status"] = Status(int(fields["status"]))
    if fields["history"] is not None:
        fields["history"] = History(*(log[: fields["steps"] + 1] for log in fields["history"]))
    if found.count > 1:
        fields["maxima"] = _distinct_maxima(problem, found)
    error = None
    if status != Status.CONVERGED:
        error = failures.explain(problem, Fit(**fields), options)
    kept = {
        name: fields.pop(name)
        for name in ("_model", "_point", "_fingerprint", "_saturated", "_boundary", "_flat")
    }
    names = {name: fields.pop(name) for name in ("model", "columns", "index")}
    result = Fit(**problem.home(fields), **kept, **names)
    if error is not None:
        error.fit = result  # type: ignore[attr-defined]
    return result, error


def _estimates(problem: Problem, found: Found, options: Options) -> dict[str, Any]:
    assert found.best is not None and found.estimates is not None
    model, best, progress = problem.model, found.best, found.best.progress
    xp, estimates, log_likelihood = (
        namespace(found.status, found.params),
        found.estimates,
        found.log_likelihood,
    )
    # Such as loadings relative to a first one that is zero.
    finite = xp.stack([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(estimates.named)]).all()
    status = xp.where((found.status == 0) & ~finite, Status.NON_FINITE.value, found.status)
    if problem.is_traced:  # a product, so that the derivatives are NaN too
        factor = xp.where(status == 0, 1, np.nan).astype(problem.dtype)
        estimates, log_likelihood = jax.tree.map(
            lambda leaf: (
                leaf * factor if xp.issubdtype(xp.result_type(leaf), xp.floating) else leaf
            ),
            (estimates, log_likelihood),
        )
    has_own_rows = model.has_own_rows() and problem.dataset.index is not None
    return {
        "params": estimates.named,
        "log_likelihood": log_likelihood,
        "n_parameters": xp.minimum(
            best.free.sum(dtype=np.int32) - best.flat, model.most_identified()
        ),
        "status": status,
        "steps": progress.steps,
        "gradient_norm": progress.gradient_norm,
        "tolerance": progress.tolerance,
        "history": progress.history if options.method.history_length else None,
        "_mean": estimates.mean,
        "_covariance": estimates.covariance,
        "_slopes": estimates.slopes,
        "_boundary": best.boundary,
        "_flat": best.flat,
        "_saturated": constant(model).saturated(constant(problem.data)),
        "_model": model,
        "_point": found.params,
        "index": Index(problem.dataset.index) if has_own_rows else None,
    }


def _never_started(d: int, status: Scalar) -> dict[str, Any]:
    nan = np.full(d, np.nan)
    numbers = dict.fromkeys(("log_likelihood", "gradient_norm", "tolerance"), nan[0])
    nothing = dict.fromkeys(("params", "history", "_slopes", "_saturated", "_model", "_point"))
    estimates = {
        "_mean": fixed(nan),
        "_covariance": LowRank(nan[:, None], nan),
        "_boundary": nan[:0] > 0,
    }
    counts = dict.fromkeys(("steps", "n_parameters", "_flat"), 0)
    return numbers | nothing | estimates | counts | {"status": status}


def _distinct_maxima(problem: Problem, found: Found) -> tuple[Maximum, ...]:
    assert found.solutions is not None
    values, n = found.solutions.progress.value, problem.data.n
    maxima: list[Maximum] = []
    for start in sorted(np.flatnonzero(found.solutions.converged), key=values.__getitem__):
        estimates = problem.model.estimates(control.pick(found.solutions.progress.params, start))
        here = Gaussian.of(estimates.mean(), estimates.covariance, problem.dataset.columns)
        same = max(_SAME_MAXIMUM, 100 * found.solutions.progress.noise[start])
        for place, peak in enumerate(maxima):
            is_level = peak.log_likelihood / n + values[start] < same
            if is_level and (found.solutions.flat[start] or peak.gaussian.kl(here).mean() < same):
                maxima[place] = peak._replace(starts=peak.starts + 1)
                break
        else:
            maxima.append(Maximum(-values[start] * n, here, 1))
    return tuple(maxima)
