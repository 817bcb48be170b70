"""Keep the digits of host values until they are centred, where JAX would round them first."""

from typing import Any

import jax
import numpy as np

from mvn_jax._kernels.modes import is_traced
from mvn_jax._types import Array


def centring(rows: Array, mean: Array, dtype: Any) -> tuple[Array, Array, Array | None]:
    """Arrays that `dtype` holds exactly, and whose (rows - mean) - fine is the residual."""
    if not (_is_finer(rows, dtype) or _is_finer(mean, dtype)):
        return rows, mean, None
    with np.errstate(over="ignore", invalid="ignore"):
        subtractable = isinstance(rows, np.ndarray) and not is_traced(mean)
        if subtractable and np.broadcast_shapes(rows.shape, mean.shape) == rows.shape:
            residuals = np.empty(rows.shape, dtype)
            np.subtract(rows, np.asarray(mean), out=residuals, dtype=np.float64)
            return residuals, np.zeros(rows.shape[-1], dtype), None
        (rows, rows_rest), (mean, mean_rest) = _split(rows, dtype), _split(mean, dtype)
        if rows_rest is None:
            return rows, mean, mean_rest
        return rows, mean, -rows_rest if mean_rest is None else mean_rest - rows_rest


def rounded(value: Any, dtype: Any) -> Any:
    """As `dtype`. JAX itself would wrap a host integer around to 32 bits first."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def _is_finer(values: Array, dtype: Any) -> bool:
    if isinstance(values, jax.Array) or dtype == np.float64:
        return False
    return not np.can_cast(values.dtype, dtype)


def _split(values: Array, dtype: Any) -> tuple[Array, Array | None]:
    if not _is_finer(values, dtype):
        return values, None
    coarse = values.astype(dtype)
    rest = np.subtract(values, coarse, dtype=np.float64).astype(dtype)
    rest = np.where(np.isfinite(rest), rest, 0)
    return coarse, rest if rest.any() else None
