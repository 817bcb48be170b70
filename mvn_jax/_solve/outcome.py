"""From where the search ended to a `Fit`."""

from typing import NamedTuple

import jax
import numpy as np

from mvn_jax._arrays.labels import Index
from mvn_jax._data.marginals import fingerprint
from mvn_jax._gaussian import Gaussian
from mvn_jax._results import Fit, Maximum
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import constant, namespace
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import causes
from mvn_jax._solve.local import fixed
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._solve.progress import History
from mvn_jax._solve.search import Solution
from mvn_jax._status import Status
from mvn_jax.covariance import LowRank
from mvn_jax.models._base import Estimates

_SAME_MAXIMUM = 1e-6  # nats per row, between the values and as a divergence
_COUNTS = ("n", "rows_used", "empty_rows", "missing_cells", "steps", "n_parameters")
# These fields are not sent to where the data were. The arrays among them keep the precision of the
# search, for `verify` and `compare`.
_AS_COMPUTED = ("_model", "_point", "_fingerprint", "_saturated", "_boundary", "_flat")
_STATIC = ("model", "columns", "index")

Fields = dict[str, PyTree]  # of a `Fit`, which is made only once, as that takes some time


class Found(NamedTuple):
    """It has only a status if an eager fit never started."""

    status: Scalar
    best: Solution | None = None
    params: PyTree = None
    log_likelihood: Scalar = np.nan
    estimates: Estimates | None = None
    solutions: Solution | None = None  # stacked
    count: Scalar = 0  # type: ignore[assignment]


def needs_more_digits(problem: Problem, found: Found) -> bool:
    """Whether float32 was not enough for rows on an accelerator, which has float64 too."""
    if problem.is_traced or problem.dataset.finer is None:
        return False
    return found.best is None or not found.best.is_accurate


def assemble(problem: Problem, found: Found, options: Options, throw: bool) -> Fit:
    """The fit. An eager one that failed raises the error that says why, if it is to `throw`."""
    fields = _without_estimates(problem, found.status)
    if found.best is not None:
        fields |= _estimates(problem, found, options)
    if problem.is_traced:
        return Fit(**fields)

    fields |= _in_plain_numbers(fields)
    if found.count > 1:
        fields["maxima"] = _distinct_maxima(problem, found)
    shown = {name: fields[name] for name in fields if name not in _AS_COMPUTED + _STATIC}
    fit = Fit(**fields | problem.home(shown))
    if throw and not fit.converged:
        error = causes.explain(problem, Fit(**fields), options)
        error.fit = fit  # type: ignore[attr-defined]
        raise error
    return fit


def _without_estimates(problem: Problem, status: Scalar) -> Fields:
    """What is known even of a fit that never started."""
    dataset, unknown = problem.dataset, np.full(problem.dataset.shape[1], np.nan)
    return {
        "params": None,
        "log_likelihood": unknown[0],
        "n_parameters": 0,
        "status": status,
        "steps": 0,
        "gradient_norm": unknown[0],
        "tolerance": unknown[0],
        "history": None,
        "n": dataset.n,
        "rows_used": dataset.counts.rows_used,
        "empty_rows": dataset.counts.empty_rows,
        "missing_cells": dataset.counts.missing_cells,
        "patterns": dataset.patterns,
        "maxima": (),
        "_mean": fixed(unknown),
        "_covariance": LowRank(unknown[:, None], unknown),
        "_slopes": None,
        "_boundary": np.zeros(0, bool),
        "_flat": 0,
        "_saturated": None,
        "_fingerprint": fingerprint(dataset.data, dataset.marginals),
        "_model": None,
        "_point": None,
        "model": problem.model.name,
        "columns": dataset.columns,
        "index": None,
    }


def _estimates(problem: Problem, found: Found, options: Options) -> Fields:
    assert found.best is not None and found.estimates is not None
    model, best, progress = problem.model, found.best, found.best.progress
    estimates, log_likelihood = found.estimates, found.log_likelihood
    xp = namespace(found.status, found.params)

    # Even a maximum can have estimates that are not finite: loadings relative to one of zero.
    is_finite = xp.stack([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(estimates.named)])
    is_spoilt = (found.status == Status.CONVERGED.value) & ~is_finite.all()
    status = xp.where(is_spoilt, Status.NON_FINITE.value, found.status)
    if problem.is_traced:  # nothing can be raised there, so no number may pass for an estimate
        factor = xp.where(status == Status.CONVERGED.value, 1, np.nan).astype(problem.dtype)
        estimates, log_likelihood = _times(factor, (estimates, log_likelihood))

    frozen_model, frozen_data = constant((model, problem.data))
    identified = best.free.sum(dtype=np.int32) - best.flat
    return {
        "params": estimates.named,
        "log_likelihood": log_likelihood,
        "n_parameters": xp.minimum(identified, frozen_model.landscape(frozen_data).most_identified),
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
        "_saturated": frozen_model.saturated(frozen_data),
        "_model": model,
        "_point": found.params,
        "index": _row_labels(problem),
    }


def _times(factor: Array, tree: PyTree) -> PyTree:
    """Each of its floats. Unlike a `where`, a product makes the derivatives NaN too."""
    xp = namespace(factor, tree)

    def times(leaf: Array) -> Array:
        return leaf * factor if xp.issubdtype(xp.result_type(leaf), xp.floating) else leaf

    return jax.tree.map(times, tree)


def _row_labels(problem: Problem) -> Index | None:
    """Those of the data, if the estimates belong to their rows, in their order."""
    needs, dataset = problem.model.needs(), problem.dataset
    has_own_rows = needs.design is not None or needs.own_rows(dataset.shape[1])
    return Index(dataset.index) if has_own_rows and dataset.index is not None else None


def _in_plain_numbers(fields: Fields) -> Fields:
    """Python's numbers for the counts, a `Status` for its code, and a history without padding."""
    plain: Fields = {"status": Status(int(fields["status"]))}
    for name in _COUNTS:
        count = float(fields[name])
        plain[name] = int(count) if count.is_integer() and count < 2**53 else count
    if fields["history"] is not None:
        plain["history"] = History(*(log[: plain["steps"] + 1] for log in fields["history"]))
    return plain


def _distinct_maxima(problem: Problem, found: Found) -> tuple[Maximum, ...]:
    assert found.solutions is not None
    solutions, n = found.solutions, problem.data.n
    losses = solutions.progress.value
    maxima: list[Maximum] = []
    for start in sorted(np.flatnonzero(solutions.converged), key=lambda start: losses[start]):
        estimates = problem.model.estimates(control.pick(solutions.progress.params, start))
        here = Gaussian.of(estimates.mean(), estimates.covariance, problem.dataset.columns)
        same = max(_SAME_MAXIMUM, 100 * solutions.progress.noise[start])
        for place, peak in enumerate(maxima):
            is_level = peak.log_likelihood / n + losses[start] < same
            # Along a flat direction, two ends of one ridge can be far apart.
            if is_level and (solutions.flat[start] or peak.gaussian.kl(here).mean() < same):
                maxima[place] = peak._replace(starts=peak.starts + 1)
                break
        else:
            maxima.append(Maximum(-losses[start] * n, here, starts=1))
    return tuple(maxima)
