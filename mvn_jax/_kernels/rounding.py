"""How far rounding limits what can be known about a Gaussian, and the thresholds that follow."""

import numpy as np
from jax.typing import DTypeLike

from mvn_jax._kernels.linalg import probes, row_norms, solve_lower
from mvn_jax._runtime.modes import namespace
from mvn_jax._runtime.types import Array, Matrix, Scalar, Vector
from mvn_jax._status import Status

BEST_TOLERANCE = 1e-10
WORST_TOLERANCE = 2e-3  # noise above this is the status "precision limit"


def epsilon(dtype: DTypeLike) -> float:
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


def resolution(eps: Scalar) -> Scalar:
    """Columns stored with this machine epsilon are collinear if they agree to this relative error.

    It is ten roundings, but no finer than the 15 digits that spreadsheets write. 16-bit numbers
    get two, as ten would take ordinary correlations for collinearity.
    """
    xp = namespace(eps)
    return xp.where(eps > 1e-5, eps, xp.maximum(5 * eps, 5e-14))


def above_zero(finest: Vector) -> Vector:
    """A column of zeros has no rounding to go by, so it gets far less than any other column has."""
    xp = namespace(finest)
    least = xp.where(finest > 0, finest, np.inf).min()
    stand_in = xp.where(least < np.inf, least, 1) * epsilon(finest.dtype)
    return xp.where(finest > 0, finest, stand_in)


def one_pass_limit(dtype: DTypeLike) -> float:
    """Up to this amplification, a raw scatter matrix keeps three quarters of the digits."""
    return epsilon(dtype) ** -0.125


def squaring_limit(dtype: DTypeLike) -> float:
    """Up to this amplification, conditioning through a covariance or its inverse loses little.

    That leaves ten digits of float64, and four of float32.
    """
    return max(30.0, epsilon(dtype) ** (-1 / 6))


def gradient_floor(noise: Scalar, dtype: DTypeLike) -> Scalar:
    """The least gradient norm that can be asked for, given the size of its rounding error."""
    return (8 * noise + 16 * epsilon(dtype)).clip(max=WORST_TOLERANCE)


def default_tolerance(noise: Scalar, dtype: DTypeLike) -> Scalar:
    return gradient_floor(noise, dtype).clip(BEST_TOLERANCE)


def singularity_limit(dtype: DTypeLike) -> float:
    """Once a covariance or its inverse is formed, columns that agree to this seem collinear."""
    return (epsilon(dtype) / 2 / WORST_TOLERANCE) ** 0.5


def rank_obstacle(
    mean: Vector, root: Matrix, freedom: Scalar, eps: Vector, spread: Vector
) -> Scalar:
    """The status that no free covariance can get past; CONVERGED if there is none.

    `root` is that of residuals with so many degrees of `freedom`. They come from columns with this
    mean and spread, which were stored with the machine epsilon `eps`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        finest = resolution(eps).astype(root.dtype)
        growth = amplification(root, magnitudes(mean, spread) * (finest / finest.max()))
    is_collinear = (freedom < len(root)) | (growth * finest.max() > 1)
    is_beyond_us = growth * epsilon(root.dtype) / 2 > WORST_TOLERANCE

    xp = namespace(root, mean)
    status = xp.where(is_beyond_us, Status.PRECISION_LIMIT.value, Status.CONVERGED.value)
    status = xp.where(is_collinear, Status.NO_MAXIMUM.value, status)
    return xp.where(out_of_range(mean, spread), Status.NON_FINITE.value, status)


def out_of_range(mean: Vector, spread: Vector) -> Scalar:
    """Whether a variance overflows, or is so small that its rounding errors underflow."""
    xp, limits = namespace(mean, spread), np.finfo(spread.dtype)
    underflows = (spread > limits.eps * xp.abs(mean)) & (spread < np.sqrt(limits.tiny / limits.eps))
    return (~xp.isfinite(spread + mean) | underflows).any()
