"""How far rounding limits what can be known about a Gaussian, and the thresholds that follow."""

from typing import Any

import numpy as np

from mvn_jax._kernels.linalg import probes, row_norms, solve_lower
from mvn_jax._kernels.modes import namespace
from mvn_jax._types import Array

BEST_TOLERANCE = 1e-10
WORST_TOLERANCE = 2e-3  # noise above this is the status "precision limit"


def epsilon(dtype: Any) -> float:
    return float(np.finfo(dtype).eps)


def amplification(scale_tril: Array, magnitude: Array) -> Array:
    """By how much whitening magnifies a relative error in columns of the given magnitudes.

    With the standard deviations as magnitudes it is 1 / sqrt(1 - R^2) of the column that the
    earlier ones predict best: about the root of the correlation matrix's condition number.
    A singular factor gives infinity.
    """
    xp = namespace(scale_tril, magnitude)
    errors = magnitude[:, None] * probes(len(magnitude)).astype(magnitude.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        norms = row_norms(solve_lower(scale_tril, errors))
    return xp.where(xp.isnan(norms), xp.inf, norms).max()


def magnitudes(mean: Array, spread: Array) -> Array:
    """The size of the numbers that get rounded in each column.

    The mean counts at 0.4, the typical share of the largest rounding error.
    """
    xp = namespace(mean, spread)
    return xp.hypot(spread, 0.4 * xp.abs(mean).reshape(-1, len(spread)).max(axis=0))


def resolution(dtype: Any) -> float:
    """Columns that agree to this relative error are collinear.

    It is ten roundings, but no finer than the 15 digits that spreadsheets write.
    """
    return max(5 * epsilon(dtype), 5e-14)


def one_pass_limit(dtype: Any) -> float:
    """Up to this amplification, a raw scatter matrix keeps three quarters of the digits."""
    return epsilon(dtype) ** -0.125


def squaring_limit(dtype: Any) -> float:
    """Up to this amplification, conditioning through a covariance or its inverse loses little.

    That leaves ten digits of float64, and four of float32.
    """
    return max(30.0, epsilon(dtype) ** (-1 / 6))


def default_tolerance(noise: Array, dtype: Any) -> Array:
    """The gradient norm to stop at, given the size of its rounding error."""
    return (8 * noise + 16 * epsilon(dtype)).clip(BEST_TOLERANCE, WORST_TOLERANCE)
