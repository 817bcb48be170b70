"""Run the loop: once, past saddles, or from several starts."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mvn_jax._core import curvature
from mvn_jax._core.charts import ModelChart
from mvn_jax._core.incomplete import Rows
from mvn_jax._core.loop import History, Outcome, Stepper, climb
from mvn_jax._core.objective import Objective, Position, move
from mvn_jax._core.optimizers import anderson, natural_gradient, scoring_then_lbfgs
from mvn_jax._core.spectrum import lanczos_spectrum
from mvn_jax._fitting.problem import flatness, hessian_spectrum
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._status import Status
from mvn_jax._types import PyTree

DEFAULT_MAX_STEPS = 10_000
_MAX_ESCAPES = 10
_NEARLY_SINGULAR = 1e3  # as an amplification: some column has R^2 above 0.999999


class Settings(NamedTuple):
    optimizer: optax.GradientTransformation | None = None
    tolerance: Any = math.nan  # NaN for the default
    max_steps: Any = DEFAULT_MAX_STEPS
    history: bool = False


def locate(objective: Objective, point: PyTree) -> Position:
    """Value and gradient as NumPy, from a default fit of no steps: that is compiled already."""
    return jax.device_get(run(objective, point, Settings(max_steps=0)).position)


def run(objective: Objective, start: PyTree, settings: Settings, max_steps: Any = None) -> Outcome:
    if settings.optimizer is None:
        stepper = _default_stepper(
            isinstance(objective.chart, ModelChart), isinstance(objective.evidence, Rows)
        )
    else:
        stepper = Stepper.of(settings.optimizer)
    length = settings.max_steps + 1 if settings.history else 0
    max_steps = settings.max_steps if max_steps is None else max_steps
    return climb(objective, start, settings.tolerance, max_steps, stepper, length)


@functools.cache
def _default_stepper(structured: bool, incomplete: bool) -> Stepper:
    if structured:
        return Stepper.of(scoring_then_lbfgs())
    return Stepper.of(
        optax.chain(natural_gradient(), anderson()) if incomplete else natural_gradient()
    )


def has_one_stationary_point(objective: Objective) -> bool:
    return not isinstance(objective.chart, ModelChart) and not isinstance(objective.evidence, Rows)


def search(objective: Objective, start: PyTree, settings: Settings) -> Outcome:
    """Climb, and wherever that ends at a saddle, step off it and climb on. Returns NumPy."""
    steps, histories = 0, []
    for _ in range(_MAX_ESCAPES):
        outcome = jax.device_get(run(objective, start, settings, settings.max_steps - steps))
        histories.append(History(*(log[: outcome.steps + 1] for log in outcome.history)))
        steps += int(outcome.steps)
        status = Status(int(outcome.status))
        if status != Status.CONVERGED or has_one_stationary_point(objective):
            break
        position = outcome.position
        if _clearly_concave(objective, position, settings):
            break
        spectrum = hessian_spectrum(objective, position, sign_only=True)
        if spectrum.highest < -flatness(position):
            break
        if spectrum.highest <= flatness(position):
            # Flat and nearly singular: the slope has only faded on the way to the boundary.
            if not isinstance(objective.chart, ModelChart) and _nearly_singular(
                position.point.scale_tril
            ):
                status = Status.NO_MAXIMUM
            break
        status = Status.OUT_OF_STEPS if steps >= settings.max_steps else Status.STALLED
        start = _step_off(objective, position, spectrum.direction())
        if start is None or status == Status.OUT_OF_STEPS or len(histories) == _MAX_ESCAPES:
            break
        steps += 1
    history = History(*map(np.concatenate, zip(*histories, strict=True)))
    return outcome._replace(steps=steps, status=status, history=history)


def reject_saddle(objective: Objective, outcome: Outcome) -> Outcome:
    """Under `jit` there is no search, but a saddle must still not count as converged."""
    position = outcome.position
    product = functools.partial(curvature.hessian_product, objective, position)
    hessian = jax.lax.map(product, jnp.eye(len(position.point), dtype=position.point.dtype))
    saddle = jnp.linalg.eigvalsh(hessian)[-1] > flatness(position)
    status = jnp.where(
        saddle & (outcome.status == Status.CONVERGED.value), Status.STALLED.value, outcome.status
    )
    return outcome._replace(status=status)


def random_starts(objective: Objective, start: PyTree, count: int) -> list[PyTree]:
    """Seeded points around `start`, about a standard deviation away in its local coordinates."""
    if not count:
        return []
    position = locate(objective, start)
    size = curvature.parameter_count(objective, position)
    starts = []
    for direction in np.random.default_rng(0).standard_normal((count, size)):
        direction = (direction * size**-0.25).astype(position.value.dtype)
        trials = (move(objective, position, direction * 0.5**halvings) for halvings in range(30))
        starts.append(next((point for point, loss in trials if np.isfinite(loss)), start))
    return jax.device_get(starts)


def _clearly_concave(objective: Objective, position: Position, settings: Settings) -> bool:
    """Settle the usual case with differences of the gradient.

    They cost half of what autodiff does, and need no compiled code but the loop's own.
    """
    chart, length = objective.chart, float(max(position.noise, 1e-15)) ** 0.5
    if length > 1e-5:
        return False
    free = chart.free(position.point)
    # In units of the complete-data information, the eigenvalues cluster and Lanczos ends sooner.
    units = chart.information(position.point) ** -0.5

    def flat_gradient(position: Position) -> np.ndarray:
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(position.gradient)])[free]

    def product(vector: np.ndarray) -> np.ndarray:
        point = chart.nudge(position.point, position.basis, length * units * vector)
        nearby = jax.device_get(run(objective, point, settings, max_steps=0).position)
        return units * (flat_gradient(position) - flat_gradient(nearby)) / length

    margin = -100 * length
    return lanczos_spectrum(product, len(units), below=margin).highest < margin


def _step_off(objective: Objective, position: Position, direction: np.ndarray) -> PyTree | None:
    """The best of several points along a direction of positive curvature, if any is better."""
    lengths = [sign * 0.4**power for power in range(30) for sign in (1, -1)]
    trials = jax.device_get([move(objective, position, length * direction) for length in lengths])
    better = [trial for trial in trials if trial[1] < position.value]
    return min(better, key=lambda trial: trial[1])[0] if better else None


def _nearly_singular(scale_tril: np.ndarray) -> bool:
    return bool(rounding.amplification(scale_tril, row_norms(scale_tril)) > _NEARLY_SINGULAR)
