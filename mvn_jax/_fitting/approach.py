"""Bring a model's starting values to the scale and the place of the data.

From a start in the wrong units, a plain climb spends the covariance on the misfit of the mean or
of one column, and strands there. So the covariance first follows the data from the start's units
to their own, with the mean left out of it, and then the mean moves with the covariance held.
"""

import math

import jax
import numpy as np

from mvn_jax._core.gaussian import Point
from mvn_jax._core.model import Pilot
from mvn_jax._core.objective import Guide, Objective
from mvn_jax._fitting.search import Settings, run
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._types import Array

_NEAR = 2.0  # as a ratio of spreads, and in standard deviations; also the ratio between stages
_MAX_STAGES = 60


def guided(objective: Objective, gaussian: Point) -> Objective:
    """The same objective, in the form that every stage has, so that all share one program."""
    return objective._replace(
        guide=Guide(gaussian, np.False_, np.False_, np.ones(len(gaussian.scale_tril)))
    )


def approach(
    objective: Objective, start: Array, pilot: Pilot, settings: Settings
) -> tuple[Objective, Array]:
    """The objective to go on with, and a start that is at least as good."""
    first = jax.device_get(objective.chart.estimates(start)[0])
    objective, spread = guided(objective, first), row_norms(pilot.root)
    assert objective.guide is not None
    with np.errstate(all="ignore"):
        log_ratios = np.where(spread > 0, np.log(row_norms(first.scale_tril) / spread), 0)
        offsets = np.abs(np.atleast_2d(first.mean).mean(axis=0) - pilot.mean)
    distance = np.abs(log_ratios).max() / math.log(_NEAR)
    if not np.isfinite(distance) or (distance <= 1 and (offsets <= _NEAR * spread).all()):
        return objective, start

    def climb(point: Array, guide: Guide) -> Array:
        roughly = settings._replace(tolerance=1e-2)
        return np.asarray(
            run(objective._replace(guide=guide), point, roughly, max_steps=50).position.point
        )

    point, centred = start, first._replace(mean=np.broadcast_to(pilot.mean, first.mean.shape))
    for share in np.linspace(1, 0, 1 + min(math.ceil(distance), _MAX_STAGES)):
        point = climb(point, Guide(centred, np.True_, np.False_, np.exp(share * log_ratios)))
    held = jax.device_get(objective.chart.estimates(point)[0])
    point = climb(point, objective.guide._replace(held=held, holds_cov=np.True_))
    before, after = (
        run(objective, end, settings, max_steps=0).position.value for end in (start, point)
    )
    return objective, point if after < before else start
