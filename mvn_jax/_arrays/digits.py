"""Keep the digits of host values until they are centred, where JAX would round them first."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mvn_jax._arrays.numbers import is_foreign
from mvn_jax._runtime.types import Array, Scalar


def is_plain(value: object) -> bool:
    """Whether it is None, or an array of real numbers that carries neither labels nor a mask."""
    if type(value) is np.ndarray:
        is_real = value.dtype.kind in "biuf" or value.dtype == jnp.bfloat16
        return is_real and not is_foreign(value.dtype)
    return value is None or isinstance(value, jax.Array)


def are_safe(*values: object) -> bool:
    """Whether JAX takes these as they are. Each eager call asks, so it has to be quick."""
    for value in values:
        if type(value) is np.ndarray:
            is_float = value.dtype.kind == "f" or value.dtype == jnp.bfloat16
            most_bytes = 8 if jax.enable_x64.value else 4
            if not is_float or not value.dtype.isnative or value.itemsize > most_bytes:
                return False
        elif value is not None and not isinstance(value, jax.Array):
            return False
    return True


def common_float(values: list[Scalar]) -> np.dtype:
    """The dtype that JAX would compute in, but at least float32."""
    kinds: list[type | np.dtype] = [getattr(value, "dtype", type(value)) for value in values]
    weak = [getattr(value, "weak_type", type(value) in (int, float)) for value in values]
    return _common_float(tuple(zip(kinds, weak, strict=True)), jax.enable_x64.value)


@functools.cache
def _common_float(kinds: tuple[tuple[type | np.dtype, bool], ...], x64: bool) -> np.dtype:
    if any(np.dtype(kind).kind == "c" for kind, _ in kinds):
        raise ValueError("the data, mean and matrix must be real, not complex")
    strong = [jax.dtypes.canonicalize_dtype(kind) for kind, weak in kinds if not weak]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*strong, float)
        return jnp.promote_types(dtype, jnp.float32)


def centring(rows: Array, mean: Array, dtype: DTypeLike) -> tuple[Array, Array, Array | None]:
    """Arrays that `dtype` holds exactly, and whose (rows - mean) - fine is the residual."""
    if not (_is_finer(rows, dtype) or _is_finer(mean, dtype)):
        return rows, mean, None
    with np.errstate(over="ignore", invalid="ignore"):
        can_subtract_now = isinstance(rows, np.ndarray) and not isinstance(mean, jax.core.Tracer)
        if can_subtract_now and np.broadcast(rows, np.asarray(mean)).shape == rows.shape:
            residuals = np.empty(rows.shape, dtype)
            np.subtract(rows, np.asarray(mean), out=residuals, dtype=np.float64)
            return residuals, np.zeros(rows.shape[-1], dtype), None
        (rows, rows_rest), (mean, mean_rest) = split(rows, dtype), split(mean, dtype)
        if rows_rest is None:
            return rows, mean, mean_rest
        fine = -rows_rest if mean_rest is None else mean_rest - rows_rest
        return rows, mean, fine


def rounded(value: Any, dtype: DTypeLike) -> Any:
    """As `dtype`. JAX itself would wrap a host integer around to 32 bits first."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype == dtype:
        return value
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def _is_finer(values: Array, dtype: DTypeLike) -> bool:
    if isinstance(values, jax.Array) or dtype == np.float64:
        return False
    return not np.can_cast(values.dtype, dtype)


def split(values: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """The values as `dtype` holds them, and what is left over, if anything is."""
    if not _is_finer(values, dtype):
        return values, None
    coarse = values.astype(dtype)
    rest = np.subtract(values, coarse, dtype=np.float64).astype(dtype)
    rest = np.where(np.isfinite(rest), rest, 0)
    return coarse, rest if rest.any() else None
