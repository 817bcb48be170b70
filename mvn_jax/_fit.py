"""`fit`: from users' data to a `Fit`, or to an error that says why there is none."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mvn_jax import _failures, _tables
from mvn_jax._approach import approach
from mvn_jax._core.charts import CholeskyChart
from mvn_jax._core.gaussian import Point, separation
from mvn_jax._core.linalg import PyTree, full_precision, is_traced
from mvn_jax._core.loop import Outcome
from mvn_jax._core.model import CUSTOM, Model, Unstructured
from mvn_jax._core.status import Status
from mvn_jax._core.summary import Summary
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import host_float64, send_home
from mvn_jax._data.prepare import prepare
from mvn_jax._problem import Problem, pose
from mvn_jax._results import Fit, Maximum
from mvn_jax._search import (
    DEFAULT_MAX_STEPS,
    Settings,
    has_one_stationary_point,
    random_starts,
    reject_saddle,
    run,
    search,
)

_SAME_MAXIMUM = 1e-3  # in local coordinates


def fit(
    data: Any,
    model: Model | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    weights: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    starts: int = 1,
    history: bool = False,
    throw: bool = True,
) -> Fit:
    """Maximize the likelihood of `data`, in which NaN means missing, with an optax optimizer.

    It stops when the largest entry of the gradient per row, in local coordinates, is at most
    `tol`: by default 1e-10, or the rounding floor where that is higher. A failure raises, unless
    `throw` is False. Under `jit` or `vmap` it sets `.status` and makes the estimates NaN.

    >>> fit([[0.0], [4.0]]).cov.round(9).tolist()
    [[4.0]]
    """
    model = Unstructured() if model is None else model
    _check_arguments(model, optimizer, tol, max_steps, starts)
    settings = Settings(
        optimizer,
        math.nan if tol is None else tol * 1.0,
        DEFAULT_MAX_STEPS if max_steps is None else max_steps,
        history,
    )
    with host_float64():
        keep_rows = model.has_row_means()
    dataset = prepare(data, weights, keep_rows=keep_rows)
    for labels in model.labels:
        if dataset.columns and set(labels) == set(dataset.columns) and labels != dataset.columns:
            raise ValueError(
                f"the model has the columns in the order {labels}, "
                f"but the data in the order {dataset.columns}"
            )
    inside_jit = is_traced(jax.device_put(0))
    if inside_jit or is_traced((dataset.summary, init, tol, max_steps)):
        if starts > 1:
            raise ValueError("starts= needs an eager call; under jit, vmap fit over init= instead")
        return _traced_fit(dataset, model, init, settings)

    # Only a free fit of a complete JAX array runs in the array's precision, on its device.
    home = dataset.home
    if home is not None and dataset.summary is not None and isinstance(model, Unstructured):
        dataset, place = dataset.on_host(home.dtype), jax.default_device(home.device)
    else:
        dataset, place = dataset.on_host(np.float64), host_float64()
    with place:
        result, error = _eager_fit(dataset, model, jax.device_get(init), settings, starts)
    if throw and error is not None:
        raise error
    sent = send_home(dataclasses.replace(result, chart=None, point=None), home)
    return dataclasses.replace(sent, chart=result.chart, point=result.point)


def _eager_fit(
    dataset: Dataset, model: Model, init: Any, settings: Settings, starts: int
) -> tuple[Fit, ValueError | None]:
    status, error = _failures.obstacle(dataset, model)
    if error is not None:
        return _without_estimates(dataset, model, status), error
    chart, start = model.start(
        dataset.pilot(correlations=not isinstance(model, Unstructured)), init
    )
    problem = pose(dataset, chart, start)
    start = problem.centred(start)
    objective = problem.objective
    if model.is_custom and settings.optimizer is None and settings.max_steps > 0:
        objective, start = approach(objective, start, dataset.pilot(correlations=False), settings)
    points = [start, *random_starts(objective, start, starts - 1)]
    outcomes = [search(objective, point, settings) for point in points]
    outcomes.sort(key=lambda outcome: (outcome.status != Status.CONVERGED, outcome.position.value))
    fits = [_assemble(dataset, model, problem, outcome, settings) for outcome in outcomes]
    best = dataclasses.replace(
        fits[0],
        zero_variances=_zero_variances(fits[0], outcomes[0].position.at_boundary),
        maxima=_distinct_maxima(fits) if starts > 1 else (),
    )
    if best.converged:
        return best, None
    # With a model of the user's, only a failure shows that a constant column is the obstacle.
    if (
        best.status != Status.OUT_OF_STEPS
        and np.isfinite(best.gradient_norm)
        and (error := _failures.constant_column(dataset, model))
    ):
        return dataclasses.replace(best, status=Status.NO_MAXIMUM), error
    return best, _failures.loop_error(best)


def _traced_fit(dataset: Dataset, model: Model, init: Any, settings: Settings) -> Fit:
    if dataset.summary is None:
        raise ValueError("under jit or vmap, fit needs complete data")
    counts = (dataset.summary.n, dataset.summary.rows)
    mean, root = _refuse_derivatives(
        (jnp.asarray(dataset.summary.mean), jnp.asarray(dataset.summary.root))
    )
    summary = Summary(counts[0], mean, root, counts[1])
    dataset = dataclasses.replace(dataset, summary=summary)
    chart, start = full_precision(model.start)(
        dataset.pilot(correlations=not isinstance(model, Unstructured)), _refuse_derivatives(init)
    )
    problem = pose(dataset, chart, start)

    obstacle = jnp.where(jnp.isfinite(root).all(), 0, Status.NON_FINITE.value)
    if isinstance(model, Unstructured):
        obstacle = (summary if model.known_mean is None else summary.about(start.mean)).obstacle()
    max_steps = jnp.where(obstacle == 0, settings.max_steps, 0)  # or it would hold up its batch
    outcome = run(problem.objective, problem.centred(start), settings, max_steps)
    if not has_one_stationary_point(problem.objective):
        outcome = reject_saddle(problem.objective, outcome)
    outcome = outcome._replace(status=jnp.where(obstacle == 0, outcome.status, obstacle))
    result = _assemble(dataset, model, problem, outcome, settings)
    names = ("mean", "cov", "scale_tril", "params", "log_likelihood")
    estimates = {name: getattr(result, name) for name in names}
    blanked = jax.tree.map(lambda leaf: jnp.where(result.converged, leaf, jnp.nan), estimates)
    return dataclasses.replace(result, **blanked)


@jax.custom_jvp
def _refuse_derivatives(tree: PyTree) -> PyTree:
    return tree


@_refuse_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "fit cannot be differentiated, because it is an iteration. Differentiate closed_form or "
        "log_likelihood, or pass the data through jax.lax.stop_gradient"
    )


def _assemble(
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


def _without_estimates(dataset: Dataset, model: Model, status: Status) -> Fit:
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


def _zero_variances(result: Fit, at_boundary: np.ndarray | None) -> tuple[str, ...]:
    if at_boundary is None:
        return ()
    if result.model == CUSTOM:
        names = _tables.parameter_names(result.params)
    elif "unique_variances" in result.params:
        names = _tables.column_names(result.columns, len(result.cov))
        at_boundary = result.params["unique_variances"] < 1e-10 * np.diag(result.cov)
    else:
        return ()
    return tuple(names[index] for index in np.flatnonzero(at_boundary))


def _distinct_maxima(fits: list[Fit]) -> tuple[Maximum, ...]:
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


def _check_arguments(model: Any, optimizer: Any, tol: Any, max_steps: Any, starts: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as mvn.models.diagonal(), not {model!r}")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must be an optax transformation, such as optax.lbfgs(), not {optimizer!r}"
        )
    if tol is not None and not is_traced(tol) and not 0 <= tol < math.inf:
        raise ValueError(f"tol must be a finite number that is not negative, not {tol}")
    for name, value, least in [("max_steps", max_steps, 0), ("starts", starts, 1)]:
        whole = isinstance(value, int | np.integer)
        if value is not None and not is_traced(value) and not (whole and value >= least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
