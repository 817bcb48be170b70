"""`verify`: is this point really a maximum?"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mvn_jax._core import curvature
from mvn_jax._core.charts import CholeskyChart, ModelChart
from mvn_jax._core.gaussian import Gaussian, Point, separation
from mvn_jax._core.model import CUSTOM, Unstructured
from mvn_jax._core.objective import Objective, Position
from mvn_jax._core.spectrum import UNKNOWN
from mvn_jax._core.summary import column_order
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import host_float64, to_host
from mvn_jax._data.prepare import prepare
from mvn_jax._display import tables
from mvn_jax._fit import fit
from mvn_jax._fitting import failures
from mvn_jax._fitting.approach import guided
from mvn_jax._fitting.problem import flatness, hessian_spectrum, pose
from mvn_jax._fitting.search import locate
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import probes, row_norms
from mvn_jax._kernels.modes import is_traced
from mvn_jax._literal import SAMPLE_VALUES, literal_run
from mvn_jax._results import Fit, LiteralRun, Report, Verdict
from mvn_jax._status import NoMaximumError, Status

_STATIONARY = 1e-7
_LOOSEST_OWN_TOLERANCE = 1e-5  # a converged fit is held to its own `tol`, up to this


def verify(data: Any, at: Fit | Gaussian | None = None, *, weights: Any = None) -> Report:
    """Check that `at` maximizes the likelihood of `data`. By default, fit first.

    The gradient must vanish and the Hessian be negative definite. For complete data and no
    model, the closed form and an independent L-BFGS run on the literal formula must agree too;
    only then is the verdict "global maximum".

    >>> str(verify([[0.0], [4.0]], Gaussian([2.5], [[4.0]])).verdict)
    'not stationary'
    """
    dataset = prepare_for(data, at, weights, SAMPLE_VALUES)
    at = fit(dataset) if at is None else at
    report = examine(dataset, at).report
    if report.verdict != Verdict.GLOBAL_MAXIMUM:
        return report
    with host_float64():
        return with_literal_run(report, literal_run(dataset.on_host(np.float64)))


def with_literal_run(report: Report, run: LiteralRun | None) -> Report:
    """A run that converged somewhere else overturns the verdict."""
    if run is not None and run.status == Status.CONVERGED and run.distance > 4 * report.tolerance:
        report = dataclasses.replace(report, verdict=Verdict.NOT_STATIONARY)
    return dataclasses.replace(report, literal=run)


def prepare_for(data: Any, at: Any, weights: Any, sample_values: int = 0) -> Dataset:
    if not isinstance(at, Fit | Gaussian | None):
        raise TypeError(f"expected a Fit or a Gaussian, not {type(at).__name__}")
    if is_traced((data, at, weights)):
        raise TypeError("a verdict is not a JAX value: call this outside jit, vmap and grad")
    if at is not None and at.cov.ndim != 2:
        raise ValueError(
            "this is a batch of fits; pick one with jax.tree.map(lambda a: a[i], fits)"
        )
    if isinstance(at, Fit) and at.params is None:
        raise NoMaximumError(f"the fit has no estimates to check; its status is '{at.status}'")
    keep_rows = at is not None and at.mean.ndim == 2
    dataset = prepare(data, weights, keep_rows=keep_rows, sample_values=sample_values)
    if at is not None:
        try:
            order = column_order(
                dataset.columns, dataset.width, getattr(at, "columns", None), len(at.cov)
            )
        except ValueError as error:
            raise ValueError(f"the data do not match the estimates: {error}") from None
        if order is not None and isinstance(at, Fit):
            raise ValueError(
                f"give the data with the columns in the order of the fit: {at.columns}"
            )
    return dataset


class Examination(NamedTuple):
    report: Report
    objective: Objective
    position: Position


def examine(dataset: Dataset, at: Fit | Gaussian) -> Examination:
    """Everything but the independent run. It works in float64 whatever the fit did."""
    chart = to_host(at.chart) if isinstance(at, Fit) else CholeskyChart()
    gaussian = to_host(Point(at.mean, at.scale_tril))
    point = to_host(at.point) if isinstance(at, Fit) and isinstance(chart, ModelChart) else gaussian
    is_custom = isinstance(at, Fit) and at.model == CUSTOM
    coarsest = np.float32 if dataset.home and dataset.home.dtype == np.float32 else at.cov.dtype
    dataset = dataset.on_host(np.float64)
    is_free = chart == CholeskyChart()
    if is_free and (error := failures.obstacle(dataset, Unstructured())[1]) is not None:
        raise error

    with host_float64():
        problem = pose(dataset, chart, point)
        objective = problem.objective
        if is_custom:
            objective = guided(objective, gaussian)
        position = locate(objective, problem.centred(point))
        norm = float(position.gradient_norm)
        tolerance = _tolerance(at, gaussian, position, coarsest)
        spectrum = hessian_spectrum(objective, position) if math.isfinite(norm) else UNKNOWN

        distance = gap = None
        if is_free and dataset.summary is not None:
            distance, divergence = separation(
                gaussian, Point(dataset.summary.mean, dataset.summary.root)
            )
            gap = float(dataset.summary.n) * divergence
        flat: tuple[str, ...] = ()
        if spectrum is UNKNOWN or not (norm <= tolerance and (distance or 0) <= 2 * tolerance):
            verdict = Verdict.NOT_STATIONARY
        elif spectrum.highest > flatness(position):
            verdict = Verdict.SADDLE
        elif spectrum.highest < -flatness(position):
            verdict = Verdict.LOCAL_MAXIMUM if gap is None else Verdict.GLOBAL_MAXIMUM
        else:
            verdict = Verdict.FLAT
            names = None if is_custom else dataset.columns
            flat = _involved(objective, position, spectrum.direction(), names)

    report = Report(
        verdict,
        norm,
        tolerance,
        spectrum.lowest,
        spectrum.highest,
        spectrum.eigenvalues,
        distance,
        gap,
        flat_parameters=flat,
        zero_variances=getattr(at, "zero_variances", ()),
    )
    return Examination(report, objective, position)


def _tolerance(at: Fit | Gaussian, gaussian: Point, position: Position, dtype: Any) -> float:
    """How large a gradient the rounding of the estimates, or the fit's own `tol`, explains."""
    spread = row_norms(gaussian.scale_tril)
    growth = rounding.amplification(gaussian.scale_tril, rounding.magnitudes(gaussian.mean, spread))
    own = 0.0
    if isinstance(at, Gaussian) and at.from_cov:
        growth += rounding.amplification(gaussian.scale_tril, spread) ** 2
    elif isinstance(at, Fit) and at.converged:
        own = 1.01 * min(float(at.tolerance), _LOOSEST_OWN_TOLERANCE)
    noise = np.fmax(position.noise, rounding.epsilon(dtype) / 2 * growth)
    return float(max(_STATIONARY, own, 2 * rounding.default_tolerance(noise, dtype)))


def _involved(
    objective: Objective, position: Position, direction: np.ndarray, columns: Any
) -> tuple[str, ...]:
    """The parameters that move along `direction`, relative to how much any step moves them."""
    along, anywhere = (
        jax.device_get(curvature.spread_along(objective, position, directions)[2])
        for directions in (direction[None], probes(len(direction)).T)
    )
    pairs = zip(jax.tree.leaves(along), jax.tree.leaves(anywhere), strict=True)
    moves = np.concatenate(
        [np.ravel((part > 1e-4 * whole) & (whole > 1e-12 * whole.max())) for part, whole in pairs]
    )
    names = tables.parameter_names(along, columns)
    return tuple(names[index] for index in np.flatnonzero(moves))
