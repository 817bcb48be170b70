"""Turn the status of a failed fit into an exception that names the cause and the remedy."""

from collections.abc import Iterator

import numpy as np

from mvn_jax._arrays.wording import column_list
from mvn_jax._data.likelihood import Data
from mvn_jax._data.marginals import seen_together
from mvn_jax._kernels import rounding
from mvn_jax._results import Fit
from mvn_jax._runtime.types import Names
from mvn_jax._solve import failures
from mvn_jax._solve.options import Options
from mvn_jax._solve.problem import Problem
from mvn_jax._status import ConvergenceError, NoMaximumError, Status
from mvn_jax.models._built_in import BuiltIn
from mvn_jax.models._linear import Regression
from mvn_jax.models._objectives import Restricted, takes_shrinkage

_MOST_NAMED_COLUMNS = 2000  # finding those that are collinear takes a dense decomposition
_VANISHED = 1e-8  # of a column's spread, where the model's mean passes through all its values


def explain(problem: Problem, fit: Fit, options: Options) -> ValueError:
    """Why a fit failed."""
    status, has_started = Status(int(fit.status)), fit._model is not None
    if status in (Status.NO_MAXIMUM, Status.PRECISION_LIMIT) or not has_started:
        return obstacle_error(status, problem, fit if has_started else None)
    return ConvergenceError(_of_climb(problem, fit, options))


def obstacle_error(status: Status, problem: Problem, fit: Fit | None = None) -> ValueError:
    """What stands in the way in the data themselves."""
    if status != Status.NO_MAXIMUM:
        return failures.rounding_error(status, problem.dtype)
    error, model = next(_reasons_for_no_maximum(problem, fit)), problem.model
    stored, is_plain = model.marginals, model.shrinkage is None and not model.reml
    has_target = (stored.share > 0).all() and (stored.spread > stored.finest).any()
    would_help = is_plain and has_target and takes_shrinkage(model)
    return failures.advising_shrinkage(error) if would_help else error


def _reasons_for_no_maximum(problem: Problem, fit: Fit | None) -> Iterator[NoMaximumError]:
    """In the order in which they are best mended."""
    model, stored, columns = problem.model, problem.model.marginals, problem.dataset.columns
    if (stored.share <= 0).any():
        yield failures.never_observed(columns, np.flatnonzero(stored.share <= 0))
    if isinstance(model, BuiltIn):
        yield from _of_built_in(model, problem.data, columns)
    elif stored.rows > 1 and (stored.spread <= stored.finest).any():
        yield failures.constant_columns(columns, stored.spread <= stored.finest, about_a_mean=False)

    # The others show only in where the climb ended.
    which = "some columns"
    if fit is not None and fit.sd.ndim == 1:
        has_vanished = fit.sd <= _VANISHED * stored.spread
        if has_vanished.any() and not has_vanished.all():
            yield failures.constant_columns(columns, has_vanished, about_a_mean=True)
        if fit.width <= _MOST_NAMED_COLUMNS and np.isfinite(fit.scale_tril).all():
            finest = np.fmax(rounding.singularity_limit(problem.dtype) * fit.sd, stored.finest)
            which = column_list(
                columns, failures.dependent_columns(fit.scale_tril / finest[:, None])
            )
    yield NoMaximumError(
        f"there is no maximum: the likelihood keeps rising as the covariance of {which} becomes "
        "singular. They are collinear, to within the rounding of the stored values, or too few "
        "rows observe them together. Leave one out, or fit a model with fewer parameters"
    )


def _of_built_in(model: BuiltIn, data: Data, columns: Names) -> Iterator[NoMaximumError]:
    mean, stored, is_saturated = model.mean, model.marginals, model.family.is_saturated
    if isinstance(mean, Regression) and mean.is_collinear():
        yield failures.collinear_covariates(mean.root, mean.finest, mean.names, mean.intercept)
    if isinstance(model, Restricted) and model.has_no_freedom(data):
        yield NoMaximumError(
            f"there is no restricted maximum: the {model.coefficients} coefficients of the mean "
            "use up the observations of a column, or of all. Their total weight is "
            f"{float(data.n):.7g}; weights are frequencies, so do not scale them to a sum of one"
        )
    spent = mean.rows_spent()
    if is_saturated and data.is_reduced:
        root = mean.residual_root(data)
        yield failures.singular_error(root, stored.rows, spent, stored.finest, columns)

    are_constant = model.constant_columns(data)
    if are_constant.any():
        vary_by_themselves = bool(stored.spread[are_constant].any()) and not mean.has_closed_form
        yield failures.constant_columns(columns, are_constant, about_a_mean=vary_by_themselves)
    if not is_saturated:
        return
    if data.mask is not None and len(apart := np.argwhere(~seen_together(data))):
        yield NoMaximumError(
            f"{column_list(columns, apart[0])} are never observed together, so nothing fixes their "
            "covariance. Leave one out, or fit a model that constrains it"
        )
    if stored.rows - spent < model.width:
        yield failures.too_few_rows(stored.rows, spent, model.width, columns)


def _of_climb(problem: Problem, fit: Fit, options: Options) -> str:
    status, norm = Status(int(fit.status)), fit.gradient_norm
    if status == Status.NON_FINITE and np.isnan(norm):
        return _of_bad_start(problem.data, fit)
    if status == Status.NON_FINITE and norm <= fit.tolerance:
        return (
            "non-finite parameters at the maximum: a factor's first loading is zero, so it cannot "
            "set the factor's scale. Put another of its columns first"
        )
    what = "non-finite likelihood or gradient" if status == Status.NON_FINITE else str(status)
    return (
        f"{what} after {fit.steps} steps, with gradient {norm:.2g} and tolerance "
        f"{fit.tolerance:.2g}. {', or '.join(_remedies(status, options)).capitalize()}"
    )


def _remedies(status: Status, options: Options) -> Iterator[str]:
    has_own_optimizer = options.method.optimizer is not None
    if status == Status.OUT_OF_STEPS:
        yield "raise max_steps"
    if status == Status.STALLED:
        yield "try another start"
        if options.tol is not None:
            yield "a tolerance that rounding allows"
    if status == Status.NON_FINITE:
        yield "start nearer the data"
        if has_own_optimizer:
            yield "lower the learning rate"
    if has_own_optimizer:
        yield "use the default optimizer"


def _of_bad_start(data: Data, fit: Fit) -> str:
    is_bad = ~np.isfinite(fit.mean)
    if is_bad.ndim < 2 or not is_bad.any():
        return (
            "non-finite likelihood or gradient at the start. Start from finite values at which the "
            "covariance is positive definite, and keep NaN out of the arrays that build reads"
        )
    counts = (np.asarray(data.weights) != 0)[:, None]
    if data.mask is not None:
        counts = counts & np.asarray(data.mask)
    origins = np.asarray(data.in_order(np.arange(len(is_bad))))
    observed = origins[(is_bad[origins] & counts).any(axis=1)]
    if len(observed):
        return (
            f"non-finite mean at the start, first at row index {observed.min()}. If a covariate is "
            "missing there, fill it in; or make the cell NaN, and the covariate any finite number"
        )
    return (
        f"non-finite mean at the start, first at row index {np.argwhere(is_bad)[0, 0]}, but only "
        "in cells that are not observed. Put any finite number in their covariates: it changes "
        "nothing in the fit, while a NaN spoils the gradient. Keep the rows"
    )
