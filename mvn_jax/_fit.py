"""`fit`: pose the problem, search for the maximum, and raise if there is none."""

import functools
from typing import Any

import numpy as np
import optax

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels.blocks import members_in_turn
from mvn_jax._results import Fit
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import cast, constant, is_staging, is_traced, namespace, plain_rules
from mvn_jax._runtime.programs import python_or_program
from mvn_jax._runtime.types import PyTree, Scalar
from mvn_jax._solve import outcome, rank
from mvn_jax._solve.implicit import at_maximum
from mvn_jax._solve.loop import Limits
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Given, checked_objective, obstacle, pose
from mvn_jax._solve.search import Method, Solution, solve
from mvn_jax.models._base import Bound
from mvn_jax.models._custom import Model

_SAME_VALUE = 1e-11  # per row, within which two starts have found maxima of the same height
_FEW_STARTS = 8


@plain_rules
def fit(
    data: Any,
    model: Model | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    shrinkage: Scalar | str = 0.0,
    reml: bool = False,
    weights: Any = None,
    mask: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    starts: int | None = None,
    history: bool = False,
    throw: bool = True,
) -> Fit:
    """Maximize the likelihood of `data` with an optax optimizer, and check the curvature there.

    Args:
        data: Rows (n, d), in which NaN means missing: an array, nested lists, a frame, paths, a
            `Table`, an iterator of chunks, a `Summary`, or what `prepare` made of any of those.
        model: One of `mvn.models`, or a `Model`. By default the mean and the covariance are free.
        optimizer: Any optax transformation. It steps in local coordinates, which have no units.
        init: A `Gaussian` or a `Fit` to start from; for a `Model` of your own, its parameters.
        shrinkage: How far to pull the covariance toward a multiple of the identity, in the units of
            the columns: a number in [0, 1), or "oas" to have complete rows choose it.
        reml: Whether to maximize the restricted likelihood, which allows for the fitted mean.
        weights: Frequencies, one for each row, or the name of a column.
        mask: True where observed. Traced rows with gaps need it, as a traced NaN is a failure.
        tol: For the largest entry of the gradient per row. By default 1e-10, or what rounding
            allows where that is more.
        max_steps: For each start; 10,000 by default.
        starts: How many seeded starts to try. By default one, or more where several maxima are
            likely, starts are cheap, and there is no `init` or `optimizer`.
        history: Whether to record each step.
        throw: False returns a failed fit, with its `status`, in place of an error.

    Returns:
        A `Fit`: float64 NumPy arrays for host data, and JAX arrays for JAX arrays. Under `jit` and
        `vmap` nothing is raised, so check `converged`. Under `grad` it is differentiable in the
        data, the weights, the shrinkage and whatever the model closes over.

    Raises:
        NoMaximumError: If the likelihood has none, as with collinear columns.
        ConvergenceError: If it was not reached.

    >>> fit([[0.0], [4.0]]).cov.round(9).tolist()
    [[4.0]]
    """
    options = Options.checked(optimizer, tol, max_steps, starts, history, has_init=init is not None)
    objective = checked_objective(shrinkage, reml)
    problem = pose(Given(data, weights, mask), model, init, options.tracers(), objective=objective)
    with problem.scope():
        found = estimate(
            problem.model,
            problem.data,
            problem.point,
            options.limits(problem.dtype),
            options.tracers(),
            method=options.method,
            starts=options.starts,
        )
        finer = None if problem.is_traced or found.is_accurate else problem.dataset.finer
        result, error = outcome.assemble(problem, found, options)
    if finer is not None:  # rows on an accelerator, for which float32 was not enough
        settings: Any = {"tol": tol, "max_steps": max_steps, "starts": starts, "history": history}
        settings |= {"shrinkage": shrinkage, "reml": reml}
        return fit(finer(), model, optimizer=optimizer, init=init, throw=throw, **settings)
    if throw and error is not None:
        raise error
    return result


@python_or_program
def estimate(
    model: Bound,
    data: Data,
    init: PyTree,
    limits: Limits,
    tracers: PyTree,
    *,
    method: Method,
    starts: int | None,
) -> outcome.Found:
    """The best maximum that the starts lead to, as a differentiable function of model and data.

    Python runs this, unless any argument is traced, as the `tracers` in an optimizer are.
    """
    live, (model, data, init, limits) = (model, data), constant((model, data, init, limits))
    xp, blocked = namespace(model.marginals), obstacle(model, data)
    if not is_traced(blocked) and blocked:
        return outcome.Found(blocked)
    # In a batch, a fit that cannot succeed must not hold up the others.
    limits = limits._replace(max_steps=xp.where(blocked, 0, limits.max_steps))
    search: Any = functools.partial(_from_each_start, method=method, starts=starts)
    # A few like steps on a summary gain from a batch. A user's optimizer may close over the batch.
    in_step = data.is_reduced and model.has_one_stationary_point(data)
    if is_staging() and not in_step and method.optimizer is None:
        search = members_in_turn(search)
    solutions, count = search(model, data, init, limits)
    best = control.pick(solutions, _best(solutions))
    status = best.progress.status
    if not (data.is_reduced and model.follows_dtype()):  # else the obstacle has judged the rank
        is_ours = method.optimizer is None
        status = rank.judged(best.progress, model.gaussian, data, model.marginals, is_ours=is_ours)
    status = xp.where(blocked, blocked, status)
    params, value = best.progress.params, best.progress.value
    if is_traced(live):
        params, value = at_maximum(*live, (params, value), (status == 0) & (best.flat == 0))
    log_likelihood = live[0].log_likelihood(params, live[1], -value * live[1].n)
    return outcome.Found(
        status, best, params, log_likelihood, live[0].estimates(params), solutions, count
    )


def _from_each_start(
    model: Bound, data: Data, init: PyTree, limits: Limits, *, method: Method, starts: int | None
) -> tuple[Solution, Scalar]:
    """The stacked solutions, and how many there are."""
    xp = namespace(model.marginals)
    may_climb = (limits.max_steps > 0) & (method.optimizer is None)
    first = cast(model.start(data, init, may_climb), data.values.dtype)
    most = starts or model.most_starts(data)

    def from_start(index: Any) -> Solution:
        def another(first: PyTree) -> PyTree:
            noise = functools.partial(_noise, index, most)
            return cast(model.other_start(first, data, noise), data.values.dtype)

        start = control.when(index > 0, another, first) if most > 1 else first
        return solve(model, data, start, limits, method)

    def wanted(index: Any, latest: Solution, earliest: Solution) -> Any:
        """If in doubt a few starts, and all that are cheap once two of them disagree."""
        if starts:
            return starts
        may_miss = functools.partial(model.may_have_better_maxima, data, latest)
        doubt = control.when(index == 0, lambda _: may_miss(), np.False_)
        apart = abs(latest.progress.value - earliest.progress.value)
        agrees = latest.converged & (apart < _SAME_VALUE + latest.progress.noise)
        return xp.where((index > 0) & ~agrees, most, _FEW_STARTS * doubt)

    return control.collect(from_start, wanted, most)


def _best(solutions: Solution) -> Any:
    """The first of the highest maxima or, if there is none, the first start."""
    xp = namespace(solutions)
    values = xp.where(solutions.converged, solutions.progress.value, np.inf)
    return xp.argmax(values <= values.min() + _SAME_VALUE)


def _noise(index: Any, most: int, size: int) -> Any:
    """Standard normals for this start, the same on every call."""
    if not is_traced(index):
        return np.random.default_rng([size, index]).standard_normal(size)
    return control.pick(np.stack([_noise(each, most, size) for each in range(most)]), index)
