"""The independent run: plain autodiff of the literal formula, on the rows themselves.

It shares only the loop with `fit`: no summary, no blocked kernel, no custom derivative and no
natural gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import solve_triangular

from mvn_jax import reference
from mvn_jax._core.charts import CholeskyChart
from mvn_jax._core.gaussian import Point, separation
from mvn_jax._core.loop import History
from mvn_jax._core.objective import Objective
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.moments import summarize_array
from mvn_jax._data.sources import weights_of
from mvn_jax._fitting.search import DEFAULT_MAX_STEPS, Settings, run
from mvn_jax._results import LiteralRun
from mvn_jax._status import Status
from mvn_jax._types import Array

SAMPLE_VALUES = 200_000


class LiteralRows(NamedTuple):
    rows: Array
    weights: Array

    @property
    def n(self) -> Array:
        return self.weights.sum()

    def log_likelihood(self, mean: Array, scale_tril: Array) -> Array:
        # The literal formula inverts the covariance, which loses all digits at a high condition
        # number. So change variables first, to a fixed frame in which the iterate is N(0, I).
        origin, frame = jax.lax.stop_gradient((mean, scale_tril))
        rows, mean, root = (
            solve_triangular(frame, part, lower=True)
            for part in ((self.rows - origin).T, mean - origin, scale_tril)
        )
        in_frame = reference.log_likelihood(rows.T, mean, root @ root.T, self.weights)
        return in_frame - self.n * jnp.log(jnp.diag(frame)).sum()


def literal_run(
    dataset: Dataset,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
) -> LiteralRun | None:
    """Climb on the sample of a complete dataset; None without a sample that has a maximum."""
    if dataset.sample is None or dataset.summary is None:
        return None
    rows, weights = dataset.sample.values, weights_of(dataset.sample)
    subsampled = len(rows) < dataset.used_rows
    target = summarize_array(rows, dataset.sample.weights) if subsampled else dataset.summary
    if target is None or target.obstacle():
        return None

    centre = np.average(rows, axis=0, weights=weights)
    spread = np.sqrt(np.average((rows - centre) ** 2, axis=0, weights=weights))
    objective = Objective(LiteralRows(rows - centre, weights), CholeskyChart())
    start = Point(np.zeros_like(centre), np.diag(2 * spread))
    settings = Settings(
        optimizer or optax.lbfgs(), max_steps=max_steps or DEFAULT_MAX_STEPS, history=True
    )
    outcome = jax.device_get(run(objective, start, settings))
    distance, _ = separation(outcome.position.point, Point(target.mean - centre, target.root))
    history = History(*(log[: outcome.steps + 1] for log in outcome.history))
    return LiteralRun(
        Status(int(outcome.status)), int(outcome.steps), len(rows), subsampled, distance, history
    )
