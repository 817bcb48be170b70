"""A fit under `jit` or `vmap`: one climb, with a status in place of an error."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from mvn_jax._core.model import Model, Unstructured
from mvn_jax._core.summary import Summary
from mvn_jax._data.dataset import Dataset
from mvn_jax._fitting.assembly import assemble
from mvn_jax._fitting.problem import pose
from mvn_jax._fitting.search import (
    Settings,
    has_one_stationary_point,
    reject_saddle,
    run,
)
from mvn_jax._kernels.modes import plain_rules
from mvn_jax._results import Fit
from mvn_jax._status import Status
from mvn_jax._types import PyTree


def traced_fit(dataset: Dataset, model: Model, init: Any, settings: Settings) -> Fit:
    if dataset.summary is None:
        raise ValueError("under jit or vmap, fit needs complete data")
    counts = (dataset.summary.n, dataset.summary.rows)
    mean, root = _refuse_derivatives(
        (jnp.asarray(dataset.summary.mean), jnp.asarray(dataset.summary.root))
    )
    summary = Summary(counts[0], mean, root, counts[1])
    dataset = dataclasses.replace(dataset, summary=summary)
    chart, start = plain_rules(model.start)(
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
    result = assemble(dataset, model, problem, outcome, settings)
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
