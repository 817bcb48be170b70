"""`fit`, in the steps of `reference.py`, for any model and any data.

1. Standardize. The rows are centred and, where that loses nothing, reduced to their summary.
2. Parameters. The model gives a start, and around any point it gives coordinates without units.
3. Climb, with an optax optimizer, until the gradient vanishes.
4. Hessian. Where it shows a saddle, step off it and climb on.
5. Compare. There is mostly no closed form to compare with, but there may be other starts.
"""

from collections.abc import Sequence

import optax

from mvn_jax._data.likelihood import Data
from mvn_jax._kernels.blocks import members_in_turn
from mvn_jax._results import Fit
from mvn_jax._runtime import control
from mvn_jax._runtime.modes import cast, constant, namespace, plain_rules
from mvn_jax._runtime.programs import python_or_program
from mvn_jax._runtime.types import Array, PyTree, Scalar
from mvn_jax._solve import outcome, rank
from mvn_jax._solve.implicit import at_maximum
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Given, checked_objective, obstacle, pose
from mvn_jax._solve.progress import Limits
from mvn_jax._solve.search import Method, Solution
from mvn_jax._solve.starts import highest, solve_from_each
from mvn_jax._status import Status
from mvn_jax.models._base import Bound, Init
from mvn_jax.models._custom import Model


@plain_rules
def fit(
    data: object,
    model: Model | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    init: PyTree = None,
    shrinkage: Scalar | str = 0.0,
    reml: bool = False,
    weights: object = None,
    mask: object = None,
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
    given = Given(data, weights, mask)
    while True:  # a second time only on an accelerator, if float32 was not enough
        # 1. Standardize.
        problem = pose(given, model, init, options.arrays(), objective=objective)
        with problem.scope():
            found = _maximize(
                problem.model,
                problem.data,
                problem.live_data,
                problem.point,
                options.limits(problem.dtype),
                options.arrays(),
                method=options.method,
                starts=options.starts,
            )
            if not outcome.needs_more_digits(problem, found):
                return outcome.assemble(problem, found, options, throw)
        given = Given(problem.dataset.finest(), None, None)


@python_or_program
def _maximize(
    live_model: Bound,
    data: Data,
    live_data: Data,
    init: Init | None,
    limits: Limits,
    option_arrays: Sequence[Array],
    *,
    method: Method,
    starts: int | None,
) -> outcome.Found:
    """The best maximum that the starts lead to, as a differentiable function of model and data.

    Python runs this unless an argument is traced, which is why it takes the `option_arrays`.
    """
    # The search is never differentiated; only its result is, at the end.
    model, data, init, limits = constant((live_model, data, init, limits))
    xp, landscape = namespace(model.marginals), model.landscape(data)

    # Some data plainly have no maximum. In a batch they take no step, and so hold up no other.
    blocked = obstacle(model, data)
    if control.shortcut(lambda: blocked != Status.CONVERGED.value):
        return outcome.Found(blocked)
    limits = limits._replace(max_steps=xp.where(blocked, 0, limits.max_steps))

    def search(
        model: Bound, data: Data, init: Init | None, limits: Limits
    ) -> tuple[Solution, Scalar]:
        # 2. Parameters.
        may_climb = (limits.max_steps > 0) & (method.optimizer is None)
        first = cast(model.start(data, init, may_climb), data.values.dtype)
        # 3. Climb, and 4. Hessian.
        return solve_from_each(model, data, first, limits, method, starts)

    # Under `vmap` the members go in turn, unless they all take a few like steps on a summary, or
    # have a user's optimizer, which may close over the batch.
    as_a_batch = (data.is_reduced and landscape.has_one_peak) or method.optimizer is not None
    run = search if as_a_batch else control.with_rules(search, members_in_turn(search))
    solutions, count = run(model, data, init, limits)

    # 5. Compare. If even the best ended at a singular covariance, the data tell what that means.
    best = highest(solutions)
    status = rank.judged(best.progress, model, data, is_ours=method.optimizer is None)
    status = xp.where(blocked, blocked, status)

    # Back to the user's terms, with the derivative that a maximum has.
    is_regular = (status == Status.CONVERGED.value) & (best.flat == 0)
    end = best.progress.params, best.progress.value
    params, loss = at_maximum(live_model, live_data, end, is_regular)
    log_likelihood = live_model.log_likelihood(params, live_data, -loss * live_data.n)
    estimates = live_model.estimates(params)
    return outcome.Found(status, best, params, log_likelihood, estimates, solutions, count)
