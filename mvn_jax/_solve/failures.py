"""Turn a status into an exception that names the cause and the remedy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mvn_jax._arrays.wording import column_list
from mvn_jax._data.marginals import seen_together
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.placement import to_host
from mvn_jax._runtime.types import Array, Matrix, Names, Scalar, Vector
from mvn_jax._status import ConvergenceError, NoMaximumError, Status
from mvn_jax.models._objectives import takes_shrinkage

_MOST_NAMED_COLUMNS = 2000  # finding those that are collinear takes a dense decomposition
_VANISHED = 1e-8  # of a column's spread, where the model's mean passes through all its values


def explain(problem: Any, fit: Any, options: Any) -> ValueError:
    """Why a fit failed."""
    started = fit._model is not None
    if fit.status == Status.NO_MAXIMUM or not started:
        return obstacle_error(fit.status, problem, fit if started else None)
    return ConvergenceError(_loop_message(problem, fit, options))


def obstacle_error(status: Status, problem: Any, fit: Any = None) -> ValueError:
    if status != Status.NO_MAXIMUM:
        return rounding_error(status, problem.dtype)
    error, model, stored = next(_causes(problem, fit)), problem.model, problem.model.marginals
    is_plain = model.shrinkage is None and not model.reml
    has_target = (stored.share > 0).all() and (stored.spread > stored.finest).any()
    return (
        advising_shrinkage(error) if is_plain and has_target and takes_shrinkage(model) else error
    )


def advising_shrinkage(error: ValueError) -> NoMaximumError:
    return NoMaximumError(f"{error}. With shrinkage, as in shrinkage=0.1, there is a maximum")


def rounding_error(status: Status, dtype: Any) -> ValueError:
    if status == Status.PRECISION_LIMIT:
        return ConvergenceError(_precision_limit(dtype))
    return ValueError(
        f"the variances are too large or too small for {np.dtype(dtype)}; rescale the columns"
    )


def singular_error(
    root: Matrix, rows: Scalar, spent: int, finest: Vector, columns: Names
) -> ValueError:
    """Why residuals with this root, which cost `spent` of the rows, have no maximum."""
    (root, finest), d = to_host((root, finest)), len(root)
    if rows - spent < d:
        return _too_few_rows(rows, spent, d, columns)
    if (constant := linalg.row_norms(root) <= finest).any():
        return _constant(columns, constant, about_a_mean=spent != 1)
    involved = _dependent(root / finest[:, None])
    coarse = (finest > 1e-10 * linalg.row_norms(root))[involved].any()
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, involved)} are collinear (one is a linear "
        "function of the others, to within the rounding of the stored values). Leave one out"
        + ", or store them with more digits if they are only nearly so"
        * bool(coarse)
    )


def _causes(problem: Any, fit: Any) -> Iterator[ValueError]:
    """In the order in which they are best mended."""
    model, data, columns = problem.model, problem.data, problem.dataset.columns
    marginals, mean = model.marginals, getattr(model, "mean", None)
    if len(never := np.flatnonzero(marginals.share <= 0)):
        verb, them = _is_it(never)
        yield NoMaximumError(
            f"{column_list(columns, never)} {verb} never observed. Leave {them} out; or, where "
            f"the columns' places matter, as for lags, choose a model that gives {them} neither a "
            "mean nor a variance of its own"
        )
    if mean is not None and mean.is_collinear():
        yield _collinear_covariates(mean)
    if model.reml and model.has_no_freedom(data):
        yield NoMaximumError(
            f"there is no restricted maximum: the {model.coefficients} coefficients of the mean "
            "use up the observations of a column, or of all. Their total weight is "
            f"{float(data.n):.7g}; weights are frequencies, so do not scale them to a sum of one"
        )
    is_saturated = mean is not None and model.family.is_saturated
    if is_saturated and data.is_reduced:
        root, spent = model.mean.residual_root(data)
        yield singular_error(root, marginals.rows, spent, marginals.finest, columns)
    if (constant := model.constant_columns(data)).any():
        yield _constant(
            columns,
            constant,
            about_a_mean=bool(marginals.spread[constant].any())
            and mean is not None
            and mean.size(1) != 1,
        )
    if is_saturated and data.mask is not None and len(apart := np.argwhere(~seen_together(data))):
        yield NoMaximumError(
            f"{column_list(columns, apart[0])} are never observed together, so nothing fixes their "
            "covariance. Leave one out, or fit a model that constrains it"
        )
    spent = mean.size(2) - mean.size(1) if is_saturated else 0
    if is_saturated and marginals.rows - spent < data.values.shape[1]:
        yield _too_few_rows(marginals.rows, spent, data.values.shape[1], columns)
    if fit is not None and fit.sd.ndim == 1:
        vanished = fit.sd <= _VANISHED * marginals.spread
        if 0 < vanished.sum() < fit.width:
            yield _constant(columns, vanished, about_a_mean=True)
    yield NoMaximumError(
        "there is no maximum: the likelihood keeps rising as the covariance of "
        f"{_singular_columns(problem, fit)} becomes singular. They are collinear, to within the "
        "rounding of the stored values, or too few rows observe them together. Leave one out, or "
        "fit a model with fewer parameters"
    )


def _singular_columns(problem: Any, fit: Any) -> str:
    """Those in which the covariance of a failed fit is nearest to singular."""
    has_one_matrix = fit is not None and fit.sd.ndim == 1 and fit.width <= _MOST_NAMED_COLUMNS
    if not has_one_matrix or not np.isfinite(fit.scale_tril).all():
        return "some columns"
    limit = rounding.singularity_limit(problem.dtype) * fit.sd
    finest = np.fmax(limit, problem.model.marginals.finest)
    return column_list(fit.columns, _dependent(fit.scale_tril / finest[:, None]))


def _too_few_rows(rows: Scalar, spent: int, d: int, columns: Names) -> NoMaximumError:
    hint = " (are the data transposed?)" if 2 * rows < d else ""
    needed = f"n > d = {d}" if spent == 1 else f"{d + spent} rows with this mean"
    return NoMaximumError(
        f"there is no maximum: {int(rows)} rows cannot fix the covariance of "
        f"{column_list(columns, range(d))}; that takes {needed}{hint}. Add rows, or fit a "
        "model with fewer parameters, such as models.diagonal() or models.factor(k)"
    )


def _collinear_covariates(mean: Any) -> ValueError:
    root, finest = to_host((mean.root, mean.finest))
    empty = np.flatnonzero(linalg.row_norms(root) <= finest)
    involved = empty if len(empty) else _dependent(root / finest[:, None])
    names = column_list(mean.names, involved).replace("column", "covariate", 1)
    if not len(empty):
        cause = "are collinear" + " (perhaps with the intercept)" * mean.intercept
    elif mean.intercept:
        cause = f"{_is_it(empty)[0]} constant, and so collinear with the intercept"
    else:
        cause = f"{_is_it(empty)[0]} zero wherever there are data, which counts as collinear"
    return NoMaximumError(f"there is no single maximum: {names} {cause}. Leave one out")


def _loop_message(problem: Any, fit: Any, options: Any) -> str:
    status, norm, is_default = fit.status, fit.gradient_norm, options.method.optimizer is None
    if status == Status.PRECISION_LIMIT:
        return _precision_limit(problem.dtype)
    if status == Status.NON_FINITE and np.isnan(norm):
        return _bad_start(problem, fit)
    if status == Status.NON_FINITE and norm <= fit.tolerance:
        return (
            "non-finite parameters at the maximum: a factor's first loading is zero, so it cannot "
            "set the factor's scale. Put another of its columns first"
        )
    remedies = {
        Status.OUT_OF_STEPS: ["raise max_steps"],
        Status.STALLED: ["try another start"]
        + ["a tolerance that rounding allows"] * (options.tol is not None),
        Status.NON_FINITE: ["start nearer the data"]
        + ["lower the learning rate"] * (not is_default),
    }[status] + ["use the default optimizer"] * (not is_default)
    what = "non-finite likelihood or gradient" if status == Status.NON_FINITE else str(status)
    return (
        f"{what} after {fit.steps} steps, with gradient {norm:.2g} and tolerance "
        f"{fit.tolerance:.2g}. {', or '.join(remedies).capitalize()}"
    )


def _bad_start(problem: Any, fit: Any) -> str:
    data, bad = problem.data, ~np.isfinite(fit.mean)
    if bad.ndim < 2 or not bad.any():
        return (
            "non-finite likelihood or gradient at the start. Start from finite values at which the "
            "covariance is positive definite, and keep NaN out of the arrays that build reads"
        )
    counts = (np.asarray(data.weights) != 0)[:, None] & (
        True if data.mask is None else np.asarray(data.mask)
    )
    origins = np.asarray(data.in_order(np.arange(len(bad))))
    if len(observed := origins[(bad[origins] & counts).any(axis=1)]):
        return (
            f"non-finite mean at the start, first at row index {observed.min()}. If a covariate is "
            "missing there, fill it in; or make the cell NaN, and the covariate any finite number"
        )
    return (
        f"non-finite mean at the start, first at row index {np.argwhere(bad)[0, 0]}, but only in "
        "cells that are not observed. Put any finite number in their covariates: it changes "
        "nothing in the fit, while a NaN spoils the gradient. Keep the rows"
    )


def _precision_limit(dtype: Any) -> str:
    remedy = "centre the columns" if dtype == np.float64 else "use float64 (pass a NumPy array)"
    return (
        f"precision limit: rounding to {np.dtype(dtype)} moves the gradient by more than "
        f"{rounding.WORST_TOLERANCE}, because columns are nearly collinear, as one huge outlier "
        "can make them, or a mean is far larger than its spread. Leave out such a row or a nearly "
        f"redundant column, or {remedy}"
    )


def _constant(columns: Names, constant: Array, about_a_mean: bool = False) -> NoMaximumError:
    indices = np.flatnonzero(constant)
    verb, them = _is_it(indices)
    how = "constant about the model's mean" if about_a_mean else "constant"
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, indices)} {verb} {how} (to rounding). "
        f"Leave {them} out"
    )


def _is_it(indices: np.ndarray) -> tuple[str, str]:
    return ("is", "it") if len(indices) == 1 else ("are", "them")


def _dependent(root: Array) -> np.ndarray:
    """The columns that take part in a combination of next to no variance.

    `root` is in units of what rounding leaves of each column.
    """
    norms = linalg.row_norms(root)
    axes, spreads, _ = np.linalg.svd(root / norms[:, None])
    null = axes[:, spreads <= max(np.min(1 / norms), 2 * spreads[-1])]
    return np.flatnonzero(linalg.row_norms(null) > min(30 * max(spreads[-1], 1e-13) ** 0.5, 0.03))
