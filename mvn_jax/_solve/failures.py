"""The errors for data that have no maximum, or none within reach. `causes.py` chooses one."""

import numpy as np
from numpy.typing import DTypeLike

from mvn_jax._arrays.wording import column_list
from mvn_jax._kernels import linalg, rounding
from mvn_jax._runtime.placement import to_host
from mvn_jax._runtime.types import Array, Matrix, Names, Scalar, Vector
from mvn_jax._status import ConvergenceError, NoMaximumError, Status

_COARSE = 1e-10  # of a column's spread: rounding beyond this could be mended with more digits


def rounding_error(status: Status, dtype: DTypeLike) -> ValueError:
    name = np.dtype(dtype).name
    if status != Status.PRECISION_LIMIT:
        return ValueError(
            f"the variances are too large or too small for {name}; rescale the columns"
        )
    remedy = "centre the columns" if name == "float64" else "use float64 (pass a NumPy array)"
    return ConvergenceError(
        f"precision limit: rounding to {name} moves the gradient by more than "
        f"{rounding.WORST_TOLERANCE}, because columns are nearly collinear, as one huge outlier "
        "can make them, or a mean is far larger than its spread. Leave out such a row or a nearly "
        f"redundant column, or {remedy}"
    )


def singular_error(
    root: Matrix, rows: Scalar, spent: int, finest: Vector, columns: Names
) -> NoMaximumError:
    """Why residuals with this root, which cost `spent` of the rows, have no maximum."""
    root, finest = to_host((root, finest))
    if rows - spent < len(root):
        return too_few_rows(rows, spent, len(root), columns)
    spread = linalg.row_norms(root)
    if (spread <= finest).any():
        return constant_columns(columns, spread <= finest, about_a_mean=spent != 1)
    involved = dependent_columns(root / finest[:, None])
    remedy = "Leave one out"
    if (finest > _COARSE * spread)[involved].any():
        remedy += ", or store them with more digits if they are only nearly so"
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, involved)} are collinear (one is a linear "
        f"function of the others, to within the rounding of the stored values). {remedy}"
    )


def too_few_rows(rows: Scalar, spent: int, d: int, columns: Names) -> NoMaximumError:
    hint = " (are the data transposed?)" if 2 * rows < d else ""
    needed = f"n > d = {d}" if spent == 1 else f"{d + spent} rows with this mean"
    return NoMaximumError(
        f"there is no maximum: {int(rows)} rows cannot fix the covariance of "
        f"{column_list(columns, range(d))}; that takes {needed}{hint}. Add rows, or fit a "
        "model with fewer parameters, such as models.diagonal() or models.factor(k)"
    )


def constant_columns(columns: Names, are_constant: Array, about_a_mean: bool) -> NoMaximumError:
    indices = np.flatnonzero(are_constant)
    verb, them = _is_and_it(indices)
    how = "constant about the model's mean" if about_a_mean else "constant"
    return NoMaximumError(
        f"there is no maximum: {column_list(columns, indices)} {verb} {how} (to rounding). "
        f"Leave {them} out"
    )


def never_observed(columns: Names, indices: np.ndarray) -> NoMaximumError:
    verb, them = _is_and_it(indices)
    return NoMaximumError(
        f"{column_list(columns, indices)} {verb} never observed. Leave {them} out; or, where "
        f"the columns' places matter, as for lags, choose a model that gives {them} neither a "
        "mean nor a variance of its own"
    )


def collinear_covariates(
    root: Matrix, finest: Vector, names: Names, intercept: bool
) -> NoMaximumError:
    """From the root of the covariates' moments."""
    root, finest = to_host((root, finest))
    involved = np.flatnonzero(linalg.row_norms(root) <= finest)
    verb, _ = _is_and_it(involved)
    if not len(involved):
        involved = dependent_columns(root / finest[:, None])
        cause = "are collinear (perhaps with the intercept)" if intercept else "are collinear"
    elif intercept:
        cause = f"{verb} constant, and so collinear with the intercept"
    else:
        cause = f"{verb} zero wherever there are data, which counts as collinear"
    covariates = column_list(names, involved).replace("column", "covariate", 1)
    return NoMaximumError(f"there is no single maximum: {covariates} {cause}. Leave one out")


def advising_shrinkage(error: ValueError) -> NoMaximumError:
    return NoMaximumError(f"{error}. With shrinkage, as in shrinkage=0.1, there is a maximum")


def dependent_columns(root: Matrix) -> np.ndarray:
    """Those that take part in a combination of next to no variance.

    `root` is in units of what rounding leaves of each column.
    """
    norms = linalg.row_norms(root)
    axes, spreads, _ = np.linalg.svd(root / norms[:, None])
    least = spreads[-1]
    null_space = axes[:, spreads <= max(1 / norms.max(), 2 * least)]
    # The other columns have a part in it by chance, which is smaller the narrower it is.
    by_chance = min(30 * max(least, 1e-13) ** 0.5, 0.03)
    return np.flatnonzero(linalg.row_norms(null_space) > by_chance)


def _is_and_it(indices: np.ndarray) -> tuple[str, str]:
    return ("is", "it") if len(indices) == 1 else ("are", "them")
