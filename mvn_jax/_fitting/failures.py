"""Turn a status into an exception that names the cause and the remedy."""

from typing import Any

import numpy as np

from mvn_jax._core.model import Model, Unstructured, fixed_mean
from mvn_jax._core.summary import Summary
from mvn_jax._data.arrays import Names, column_list
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.placement import to_host
from mvn_jax._kernels import rounding
from mvn_jax._kernels.linalg import row_norms
from mvn_jax._results import Fit
from mvn_jax._status import ConvergenceError, NoMaximumError, Status


def obstacle(dataset: Dataset, model: Model) -> tuple[Status, ValueError | None]:
    """What stands in the way of any maximum, as far as that is plain before the first step."""
    summary = dataset.summary
    if summary is not None and isinstance(model, Unstructured):
        if model.known_mean is not None:
            summary = summary.about(fixed_mean(model.known_mean, dataset.pilot(False)))
        status = Status(int(summary.obstacle(dataset.stored_as)))
        return status, summary_error(status, summary, dataset.stored_as) if status else None
    error = _unobserved(dataset, model)
    if error is None and not model.is_custom and np.ndim(model.known_mean) < 2:
        error = constant_column(dataset, model)
    return Status.NO_MAXIMUM if error else Status.CONVERGED, error


def summary_error(status: Status, summary: Summary, stored_as: Any = None) -> ValueError:
    """Why `summary.obstacle()` gave this status."""
    dtype = np.dtype(summary.root.dtype)
    resolution = rounding.resolution(dtype if stored_as is None else stored_as)
    summary = to_host(summary)
    d, columns = len(summary.mean), summary.columns
    if status == Status.NON_FINITE:
        return ValueError(
            f"the variances are too large or too small for {dtype}; rescale the columns"
        )
    if status == Status.PRECISION_LIMIT:
        return ConvergenceError(_precision_limit(dtype))
    if summary.rows <= d:
        hint = " (are the data transposed?)" if 2 * summary.rows < d else ""
        return NoMaximumError(
            f"there is no maximum: {int(summary.rows)} rows cannot fix the covariance of "
            f"{column_list(columns, range(d))}; that takes n > d = {d}{hint}. Add rows, or fit a "
            "model with fewer parameters, such as models.diagonal() or models.factor(k)"
        )
    spread = row_norms(summary.root)
    magnitude = rounding.magnitudes(summary.mean, spread)
    if (constant := spread <= resolution * magnitude).any():
        return _constant(columns, constant)
    involved = _dependent(summary.root / magnitude[:, None], resolution)
    remedy = "" if resolution < 1e-10 else ", or use float64 if they are only nearly so"
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, involved)} are collinear (one is a linear "
        f"function of the others, to rounding). Leave one out{remedy}"
    )


def _unobserved(dataset: Dataset, model: Model) -> ValueError | None:
    """Whether the gaps leave a part of the model without any evidence."""
    if dataset.summary is not None:
        return None
    observed, columns = dataset.observed, dataset.columns
    if len(never := np.flatnonzero(~observed.any(axis=0))):
        verb, them = _is_it(never)
        return NoMaximumError(
            f"{column_list(columns, never)} {verb} never observed. Leave {them} out"
        )
    if isinstance(model, Unstructured):
        together = np.zeros(2 * observed.shape[1:], bool)
        for start in range(0, len(observed), 4096):
            block = observed[start : start + 4096].astype(np.float32)
            together |= block.T @ block > 0
            if together.all():
                return None
        return NoMaximumError(
            f"{column_list(columns, np.argwhere(~together)[0])} are never observed together, so "
            "nothing fixes their covariance. Leave one out, or fit a model that constrains it"
        )
    return None


def constant_column(dataset: Dataset, model: Model) -> ValueError | None:
    """A constant column lets its variance, if that is free, run to zero."""
    mean, root = pilot = dataset.pilot(False)
    spread = row_norms(root)
    if model.known_mean is not None and model.known_mean.ndim < 2:
        spread = np.hypot(spread, mean - fixed_mean(model.known_mean, pilot))
    constant = spread <= rounding.resolution(np.float64) * np.abs(mean)
    return (
        _constant(dataset.columns, constant)
        if (constant.any() if model.free_variances else constant.all())
        else None
    )


def loop_error(fit: Fit) -> ValueError:
    """Why the loop ended without a maximum."""
    status, scale_tril, columns, norm = fit.status, fit.scale_tril, fit.columns, fit.gradient_norm
    if status == Status.NO_MAXIMUM:
        involved = _dependent(scale_tril / row_norms(scale_tril)[:, None], 1e-6)
        return NoMaximumError(
            f"there is no maximum: the likelihood keeps rising as the covariance of "
            f"{column_list(columns, involved)} becomes singular. They are collinear to "
            "1 part in a million (the limit with gaps or a model), or too few "
            "rows observe them together. Leave one out, or fit a model with fewer parameters"
        )
    progress = (
        f"after {fit.steps} steps, with gradient {norm:.2g} and tolerance {fit.tolerance:.2g}"
    )
    messages = {
        Status.OUT_OF_STEPS: f"out of steps {progress}. Raise max_steps, "
        "or use the default optimizer",
        Status.STALLED: f"stalled {progress}. Try another start or the default optimizer, "
        "or a tolerance that rounding allows",
        Status.NON_FINITE: f"non-finite likelihood or gradient {progress}. "
        "Lower the learning rate, or start nearer the data",
        Status.PRECISION_LIMIT: _precision_limit(scale_tril.dtype),
    }
    if status == Status.NON_FINITE and np.isnan(norm):
        if fit.mean.ndim == 2 and len(bad := np.argwhere(~np.isfinite(fit.mean))):
            return ConvergenceError(
                f"non-finite mean at the start, first at row index {bad[0, 0]}. If a covariate "
                "is missing there, leave the row out"
            )
        return ConvergenceError(
            "non-finite likelihood or gradient at the start. Start from finite values at which "
            "the covariance is positive definite"
        )
    return ConvergenceError(messages[status])


def _precision_limit(dtype: Any) -> str:
    remedy = "centre the columns" if dtype == np.float64 else "use float64 (pass a NumPy array)"
    return (
        f"precision limit: rounding to {dtype} moves the gradient by more than "
        f"{rounding.WORST_TOLERANCE}, because columns are nearly collinear or a mean is far larger "
        f"than its spread. Leave out a nearly redundant column, or {remedy}"
    )


def _constant(columns: Names, constant: np.ndarray) -> NoMaximumError:
    indices = np.flatnonzero(constant)
    verb, them = _is_it(indices)
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, indices)} {verb} constant (to rounding). "
        f"Leave {them} out"
    )


def _is_it(indices: np.ndarray) -> tuple[str, str]:
    return ("is", "it") if len(indices) == 1 else ("are", "them")


def _dependent(scaled_root: np.ndarray, resolution: float) -> np.ndarray:
    """The columns that take part in a combination of next to no variance."""
    axes, spreads, _ = np.linalg.svd(scaled_root)
    null = axes[:, spreads <= max(resolution, 2 * spreads[-1])]
    return np.flatnonzero(row_norms(null) > min(30 * resolution**0.5, 0.03))
