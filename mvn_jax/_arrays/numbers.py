"""Any array, nested list, series or frame as real numbers, with what else it carried."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._arrays.wording import column_list
from mvn_jax._runtime.modes import is_traced
from mvn_jax._runtime.types import Array, Names

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)


class Numbers(NamedTuple):
    values: Array  # NaN where an entry was null or masked
    index: Any = None  # a pandas index along the first axis
    columns: Names = None  # of a frame, or the name of a series
    epsilon: Any = FLOAT64_EPSILON  # of the type that each column was stored in
    observed: np.ndarray | None = None  # of a masked array


def as_numbers(data: Any, name: str) -> Numbers:
    """The dtype stays, because a float64 copy of large data would double them."""
    if isinstance(data, Numbers):
        return data
    if isinstance(data, jax.Array) or type(data) is np.ndarray:
        return _from_array(data, name)
    if (frame := as_frame(data)) is not None:
        numbers = _from_frame(frame)
        if hasattr(data, "columns"):
            return numbers
        label = getattr(data, "name", None)
        return numbers._replace(values=numbers.values[:, 0], columns=(label,) if label else None)
    if isinstance(data, list | tuple):
        kinds = set(map(type, data))
        if any(hasattr(kind, "iloc") for kind in kinds):
            return _from_frame(as_frame(_rows_as_frame(data)))
        data = _from_list(data, name, kinds)
    if not np.ma.isMaskedArray(data):
        return _from_array(data if isinstance(data, jax.Array) else np.asarray(data), name)
    observed = ~np.ma.getmaskarray(data)
    numbers = _from_array(np.ma.filled(data, 0), name)
    values = np.where(observed, numbers.values, np.result_type(numbers.values, "f4").type(np.nan))
    return numbers._replace(values=values, observed=None if observed.all() else observed)


def as_frame(data: Any) -> Any:
    """A narwhals frame for any library's frame or series, and None for anything else."""
    if isinstance(data, np.ndarray | jax.Array | list | tuple | int | float | np.generic):
        return None
    import narwhals

    if hasattr(data, "__arrow_c_array__") and hasattr(data, "columns"):  # a record batch
        import pyarrow

        data = pyarrow.table(data)
    found = narwhals.from_native(data, pass_through=True, allow_series=True, eager_only=True)
    if isinstance(found, narwhals.Series):
        return found.to_frame()
    return found if isinstance(found, narwhals.DataFrame) else None


def epsilon_of(dtype: Any) -> float:
    coarse = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8
    return float(jnp.finfo(dtype).eps) if coarse else FLOAT64_EPSILON


def _from_list(data: Any, name: str, kinds: set[type]) -> Any:
    if not kinds <= {float, int} and is_traced(data):
        return jnp.asarray(data)
    masked = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
    if kinds & {list, tuple} and type(np.ma.masked) in {
        type(x) for row in data for x in _cells(row)
    }:
        data, masked = [np.ma.stack(list(map(np.ma.asarray, row))) for row in data], True
    try:
        return np.ma.stack(list(map(np.ma.asarray, data))) if masked else np.asarray(data)
    except ValueError:
        raise ValueError(f"{name} is ragged: its rows do not all have the same length") from None


def _cells(row: Any) -> Any:
    return row if isinstance(row, list | tuple) else ()


def _rows_as_frame(rows: Any) -> Any:
    import pandas

    return pandas.DataFrame(rows).reset_index(drop=True)  # pandas matches their labels


def _from_array(values: Array, name: str) -> Numbers:
    dtype = values.dtype
    if dtype.kind == "c":
        raise ValueError(f"{name} must be real, not complex")
    if dtype.kind in "biuf" or isinstance(values, jax.Array):
        return Numbers(values, epsilon=epsilon_of(dtype))
    if dtype.kind not in "OUS" and dtype.name != "bfloat16":
        raise ValueError(f"{name} must be numbers, not {dtype}")
    try:
        return Numbers(values.astype(np.float64), epsilon=epsilon_of(dtype))  # None becomes NaN
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None


def _from_frame(frame: Any) -> Numbers:
    import narwhals as nw

    index, columns, kinds = nw.maybe_get_index(frame), tuple(frame.columns), frame.schema.dtypes()
    if index is not None and nw.Object in kinds:
        frame = nw.from_native(frame.to_native().convert_dtypes())  # it may hold numbers and None
        kinds = frame.schema.dtypes()
    others = [
        j
        for j, kind in enumerate(kinds)
        if not (kind.is_numeric() or kind == nw.Boolean)
        and not frame.get_column(columns[j]).is_null().all()
    ]
    if others:
        raise ValueError(
            f"the frame has values that are not real numbers ({kinds[others[0]]}) in "
            f"{column_list(columns, others)}; select the numeric columns"
        )
    coarse = {"Float32": 2.0**-23, "Float16": 2.0**-10}
    epsilon = np.array([coarse.get(type(kind).__name__, FLOAT64_EPSILON) for kind in kinds])
    values = frame.to_numpy() if columns else np.empty((len(frame), 0))
    if values.dtype.kind not in "biuf" or (values.dtype != float and len(set(kinds)) > 1):
        # Nulls, decimals, or types whose common one might round some of them.
        parts = [_as_float64(frame.get_column(name)) for name in columns]
        values = np.stack(parts).T
        if set(kinds) == {nw.Boolean} and not np.isnan(values).any():
            values = values.astype(bool)
    return Numbers(values, index, columns, epsilon)


def _as_float64(series: Any) -> np.ndarray:
    import narwhals as nw

    if series.is_null().all():
        return np.full(len(series), np.nan)
    return np.asarray(series.cast(nw.Float64).to_numpy(), np.float64)
