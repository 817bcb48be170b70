"""What a valid frequency weight is."""

import numpy as np

from mvn_jax._runtime.modes import constant, namespace, where_known
from mvn_jax._runtime.programs import numpy_or_program
from mvn_jax._runtime.types import Array

_HEADROOM = 16  # for the derivatives of a square, which may be larger than it


def check_weights(weights: Array) -> None:
    """Raise unless all weights are finite and not negative. Traced weights cannot be checked."""
    if namespace(weights).iscomplexobj(weights):
        raise ValueError("weights must be real, not complex")
    _check_values(weights)


@where_known
def _check_values(weights: Array) -> None:
    if not _all_valid(weights):
        row = int(np.argmin(_valid(np.asarray(weights))))
        raise ValueError(
            f"weights must be finite and not negative, but the weight at row index {row} is "
            f"{np.ravel(weights)[row]}"
        )


@numpy_or_program
def _all_valid(weights: Array) -> Array:
    return namespace(weights).all(_valid(weights))


def validity(weights: Array) -> Array:
    """One, or NaN unless all weights are valid. As a factor of a result, it spares them a copy."""
    weights = constant(weights)
    valid = (_valid(weights.min(initial=0)) & _valid(weights.sum())).astype(weights.dtype)
    return valid / valid  # a literal NaN would stop `debug_nans` on clean data


def nan_if_invalid(weights: Array) -> Array:
    return weights * validity(weights)


def _valid(weights: Array) -> Array:
    return (weights >= 0) & (weights < np.inf)


def without_void_rows(values: Array, weights: Array) -> Array:
    """Zero what is not finite, or all but overflows when squared, in rows of weight zero.

    Ordinary values stay, because the derivative in a weight at zero depends on them.
    """
    xp = namespace(values, weights)
    weights = weights[:, None] if weights.ndim == 1 else weights
    largest = float(np.finfo(values.dtype).max) ** 0.5 / _HEADROOM
    return xp.where((weights == 0) & ~(xp.abs(values) < largest), 0, values)
