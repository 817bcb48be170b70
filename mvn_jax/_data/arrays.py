"""Arrays, nested lists and frames as checked two-dimensional arrays."""

from typing import Any

import jax
import numpy as np

from mvn_jax._io.text import quoted
from mvn_jax._types import Array

MAX_COLUMNS = 10_000
_MATRICES_IN_A_FIT = 12  # of d x d float64, at the peak

Names = tuple[Any, ...] | None


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def as_table(data: Any) -> tuple[Array, Names]:
    """Real numbers of shape (n, d), with NaN in the gaps, and the column names if there are any."""
    if hasattr(data, "to_frame"):  # a series
        return _column(data), (data.name,) if data.name not in (None, "") else None
    if is_frame(data):
        check_width(data.shape)
        return _frame_values(data), tuple(data.columns)
    values = as_numbers(data, "data")
    if values.ndim not in (1, 2):
        raise ValueError(f"data must have shape (n, d) or (n,), not {values.shape}")
    values = values[:, None] if values.ndim == 1 else values
    check_width(values.shape)
    return values, None


def as_numbers(data: Any, name: str) -> Array:
    """A real array. Its dtype stays, because a float64 copy of large data would double it."""
    if np.ma.isMaskedArray(data) and data.dtype.kind in "biuf":
        return np.ma.filled(data.astype(np.result_type(data, np.float32)), np.nan)
    try:
        values = data if isinstance(data, jax.Array) else np.asarray(data)
    except ValueError:
        raise ValueError(f"{name} is ragged: its rows do not all have the same length") from None
    if values.dtype.kind == "c":
        raise ValueError(f"{name} must be real, not complex")
    if values.dtype.kind in "biuf" or isinstance(values, jax.Array):
        return values
    if values.dtype.kind not in "OUS" and values.dtype.name != "bfloat16":
        raise ValueError(f"{name} must be numbers, not {values.dtype}")
    try:
        return values.astype(np.float64)  # None becomes NaN
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None


def like(data: Any, values: np.ndarray, columns: Names) -> Any:
    """`data` with `values` in place of its `columns`, as the same kind of object."""
    if hasattr(data, "to_frame"):
        frame = data.to_frame()
        return like(frame, values, tuple(frame.columns))[frame.columns[0]].rename(data.name)
    if columns is None:
        values = values.reshape(np.shape(data))
        if not isinstance(data, jax.Array):
            return values
        return jax.device_put(values.astype(jax.numpy.result_type(data, float)), data.sharding)
    original = _frame_values(data[list(columns)])
    changed = np.flatnonzero((original != values).any(axis=0))  # the others keep their dtype
    if not hasattr(data, "iloc"):  # polars
        return data.with_columns(**{columns[index]: values[:, index] for index in changed})
    result = data.copy()
    for index in changed:
        result[columns[index]] = values[:, index]
    return result


def check_width(shape: tuple[Any, ...]) -> None:
    n, d = shape
    if d == 0:
        raise ValueError("the data are empty: they have no columns")
    if d > MAX_COLUMNS:
        gigabytes = _MATRICES_IN_A_FIT * 8 * d * d / 1e9
        raise ValueError(
            f"the data have {d:,} columns, over the limit of {MAX_COLUMNS:,}: a fit would "
            f"need about {gigabytes:,.0f} GB of memory. Each row must be one observation; "
            f"{'is the table' if n is None else f'with {n:,} rows, are the data'} transposed?"
        )


def column_label(columns: Names, index: int) -> str:
    return str(index) if columns is None else quoted(str(columns[index]))


def column_list(columns: Names, indices: Any, limit: int = 12) -> str:
    labels = [column_label(columns, index) for index in indices[:limit]]
    more = f" and {len(indices) - limit} more" if len(indices) > limit else ""
    return f"column{'s' * (len(indices) > 1)} {', '.join(labels)}{more}"


def _column(series: Any) -> np.ndarray:
    return _frame_values(series.to_frame())


def _frame_values(frame: Any) -> np.ndarray:
    dtypes = list(frame.dtypes)
    from_pandas = hasattr(frame, "iloc")
    numeric = [
        dtype.kind in "biuf"
        if from_pandas
        else dtype.is_numeric() or str(dtype) in ("Boolean", "Null")
        for dtype in dtypes
    ]
    for index in np.flatnonzero(np.logical_not(numeric)).tolist():
        if from_pandas and dtypes[index] == np.dtype(object):  # it may hold numbers and None
            kind = frame.iloc[:, index].dropna().infer_objects()
            numeric[index] = kind.empty or kind.dtype.kind in "biuf"
    if not all(numeric):
        others = np.flatnonzero(np.logical_not(numeric))
        raise ValueError(
            f"the frame has values that are not real numbers ({dtypes[others[0]]}) in "
            f"{column_list(tuple(frame.columns), others)}; select the numeric columns"
        )
    narrow = all(str(dtype).lower() == "float32" for dtype in dtypes)
    dtype = np.float32 if narrow else np.float64
    if from_pandas:
        plain = all(isinstance(kind, np.dtype) and kind.kind != "O" for kind in dtypes)
        return (
            frame.to_numpy(dtype)
            if plain
            else frame.astype("Float64").to_numpy(dtype, na_value=np.nan)
        )
    return frame.to_numpy().astype(dtype, copy=False)
