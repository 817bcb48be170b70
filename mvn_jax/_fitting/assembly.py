"""From where the loop ended to a `Fit`."""

import jax
import numpy as np

from mvn_jax._core.charts import CholeskyChart
from mvn_jax._core.gaussian import Point, separation
from mvn_jax._core.loop import Outcome
from mvn_jax._core.model import CUSTOM, Model
from mvn_jax._data.dataset import Dataset
from mvn_jax._display import tables
from mvn_jax._fitting.problem import Problem
from mvn_jax._fitting.search import Settings
from mvn_jax._kernels.modes import is_traced
from mvn_jax._results import Fit, Maximum
from mvn_jax._status import Status

_SAME_MAXIMUM = 1e-3  # in local coordinates


def assemble(
    dataset: Dataset, model: Model, problem: Problem, outcome: Outcome, settings: Settings
) -> Fit:
    chart, position = problem.objective.chart, outcome.position
    point, n = problem.uncentred(position.point), problem.objective.evidence.n
    estimates = chart.estimates(point)
    (mean, scale_tril), cov, params = estimates if is_traced(point) else jax.device_get(estimates)
    if not is_traced(point):
        n = int(n) if float(n).is_integer() else float(n)
    return Fit(
        mean,
        cov,
        scale_tril,
        params,
        log_likelihood=-position.value * n,
        n=n,
        steps=outcome.steps,
        status=outcome.status,
        gradient_norm=position.gradient_norm,
        tolerance=outcome.tolerance,
        history=outcome.history if settings.history else None,
        chart=chart,
        point=point,
        n_parameters=int(chart.free(point).sum()),
        model=model.name,
        **dataset.facts(),
    )


def without_estimates(dataset: Dataset, model: Model, status: Status) -> Fit:
    nan, d = np.float64(np.nan), dataset.width
    point = Point(np.full(d, nan), np.broadcast_to(nan, (d, d)))
    return Fit(
        point.mean,
        point.scale_tril,
        point.scale_tril,
        None,
        nan,
        dataset.total_weight,
        0,
        status,
        nan,
        nan,
        None,
        CholeskyChart(),
        point,
        model=model.name,
        **dataset.facts(),
    )


def zero_variances(result: Fit, at_boundary: np.ndarray | None) -> tuple[str, ...]:
    if at_boundary is None:
        return ()
    if result.model == CUSTOM:
        names = tables.parameter_names(result.params)
    elif "unique_variances" in result.params:
        names = tables.column_names(result.columns, len(result.cov))
        at_boundary = result.params["unique_variances"] < 1e-10 * np.diag(result.cov)
    else:
        return ()
    return tuple(names[index] for index in np.flatnonzero(at_boundary))


def distinct_maxima(fits: list[Fit]) -> tuple[Maximum, ...]:
    groups: list[list[Point]] = []
    leaders: list[Fit] = []
    for result in filter(lambda result: result.converged, fits):
        point = Point(result.mean, result.scale_tril)
        same = next(
            (group for group in groups if separation(group[0], point)[0] < _SAME_MAXIMUM), None
        )
        if same is None:
            groups.append([point])
            leaders.append(result)
        else:
            same.append(point)
    pairs = zip(leaders, groups, strict=True)
    return tuple(
        Maximum(best.log_likelihood, best.mean, best.cov, len(group)) for best, group in pairs
    )
