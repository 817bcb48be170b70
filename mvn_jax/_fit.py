"""`fit`: from users' data to a `Fit`, or to an error that says why there is none."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import optax

from mvn_jax._core.model import Model, Unstructured
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import host_float64, send_home
from mvn_jax._data.prepare import prepare
from mvn_jax._fitting import failures
from mvn_jax._fitting.approach import approach
from mvn_jax._fitting.assembly import assemble, distinct_maxima, without_estimates, zero_variances
from mvn_jax._fitting.problem import pose
from mvn_jax._fitting.search import (
    DEFAULT_MAX_STEPS,
    Settings,
    random_starts,
    search,
)
from mvn_jax._fitting.traced import traced_fit
from mvn_jax._kernels.modes import is_traced
from mvn_jax._results import Fit
from mvn_jax._status import Status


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
        return traced_fit(dataset, model, init, settings)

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
    status, error = failures.obstacle(dataset, model)
    if error is not None:
        return without_estimates(dataset, model, status), error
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
    fits = [assemble(dataset, model, problem, outcome, settings) for outcome in outcomes]
    best = dataclasses.replace(
        fits[0],
        zero_variances=zero_variances(fits[0], outcomes[0].position.at_boundary),
        maxima=distinct_maxima(fits) if starts > 1 else (),
    )
    if best.converged:
        return best, None
    # With a model of the user's, only a failure shows that a constant column is the obstacle.
    if (
        best.status != Status.OUT_OF_STEPS
        and np.isfinite(best.gradient_norm)
        and (error := failures.constant_column(dataset, model))
    ):
        return dataclasses.replace(best, status=Status.NO_MAXIMUM), error
    return best, failures.loop_error(best)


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
