"""A dataset and a chart, joined into what the loop climbs and what `verify` examines."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from mvn_jax._core import curvature, spectrum
from mvn_jax._core.charts import Chart, CholeskyChart, ModelChart
from mvn_jax._core.gaussian import Point
from mvn_jax._core.incomplete import Rows
from mvn_jax._core.objective import Evidence, Objective, Position
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.patterns import arrange
from mvn_jax._kernels.modes import namespace
from mvn_jax._types import Array, PyTree

DENSE_PARAMETERS = 1000
_DENSE_WORK = 3e9  # parameters x rows x d^2, where each product is a pass over the rows


class Problem(NamedTuple):
    """With a free mean and covariance the data are centred, so a large mean costs no digits."""

    objective: Objective
    centre: Array | None

    def centred(self, point: PyTree) -> PyTree:
        return point if self.centre is None else point._replace(mean=point.mean - self.centre)

    def uncentred(self, point: PyTree) -> PyTree:
        return point if self.centre is None else point._replace(mean=point.mean + self.centre)


def pose(dataset: Dataset, chart: Chart, point: PyTree) -> Problem:
    mean_shape = _check_shapes(dataset, chart, point)
    centre = dataset.centre if chart == CholeskyChart() else None
    evidence: Evidence
    if dataset.summary is not None:
        summary = dataset.summary.unnamed()
        zeros = namespace(summary.mean).zeros_like(summary.mean)
        evidence = summary if centre is None else dataclasses.replace(summary, mean=zeros)
    else:
        assert dataset.rows is not None
        evidence = jax.device_put(arrange(dataset.rows, centre, len(mean_shape) == 2))
    return Problem(Objective(evidence, chart), centre)


def _check_shapes(dataset: Dataset, chart: Chart, point: PyTree) -> tuple[int, ...]:
    mean, matrix = (
        point if isinstance(point, Point) else jax.eval_shape(ModelChart.moments, chart, point)
    )
    d = dataset.width
    allowed = [(d,)] if dataset.rows is None else [(d,), dataset.rows.values.shape]
    if mean.shape not in allowed or matrix.shape != (d, d):
        raise ValueError(
            f"the data need a mean of shape {' or '.join(map(str, allowed))} and a covariance of "
            f"shape {(d, d)}, but the model gives {mean.shape} and {matrix.shape}"
        )
    return mean.shape


def product_with(hessian: Any, objective: Objective, position: Position) -> spectrum.Product:
    on_device = functools.partial(hessian, *jax.device_put((objective, position)))
    return lambda vector: np.asarray(on_device(vector))


def hessian_spectrum(
    objective: Objective, position: Position, sign_only: bool = False
) -> spectrum.Spectrum:
    """The Hessian's eigenvalues: all of them where that is cheap, or else both ends."""
    product = product_with(curvature.hessian_product, objective, position)
    size = curvature.parameter_count(objective, position)
    if sign_only:
        return spectrum.lanczos_spectrum(product, size, below=-flatness(position))
    groups = objective.evidence.groups if isinstance(objective.evidence, Rows) else ()
    work = size * sum(group.values.size * group.values.shape[1] for group in groups)
    if size <= DENSE_PARAMETERS and work <= _DENSE_WORK:
        return spectrum.dense_spectrum(product, size)
    return spectrum.lanczos_spectrum(product, size)


def flatness(position: Position) -> Array:
    """An eigenvalue within this of zero counts as zero."""
    return (10 * (position.gradient_norm + position.noise)).clip(1e-6)
