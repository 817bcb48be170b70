"""Any array, nested list, series or frame as real numbers, with what else it carried."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._arrays.wording import column_list
from mvn_jax._runtime.modes import is_traced
from mvn_jax._runtime.types import Array, Names

if TYPE_CHECKING:
    import narwhals as nw

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
_COLLECTING_METHODS = ("collect", "to_table", "to_arrow_table")  # polars, Arrow and DuckDB

RowIndex = Any  # a pandas index; pandas is optional


class Numbers(NamedTuple):
    values: Array  # NaN where an entry was null or masked
    index: RowIndex = None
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
    _refuse_lazy_table(data, name)
    if not np.ma.isMaskedArray(data):
        return _from_array(data if isinstance(data, jax.Array) else np.asarray(data), name)
    observed = ~np.ma.getmaskarray(data)
    numbers = _from_array(np.ma.filled(data, 0), name)
    nan = np.result_type(numbers.values, np.float32).type(np.nan)  # float32 stays float32
    values = np.where(observed, numbers.values, nan)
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


def without_index(frame: "nw.DataFrame") -> "nw.DataFrame":
    """An Arrow table keeps pandas' index in columns, which are no variables."""
    described = getattr(getattr(frame.to_native(), "schema", None), "pandas_metadata", None)
    if not isinstance(described, dict):
        return frame
    return frame.drop([name for name in frame.columns if name in described["index_columns"]])


def epsilon_of(dtype: np.dtype) -> float:
    coarse = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8
    return float(jnp.finfo(dtype).eps) if coarse else FLOAT64_EPSILON


def is_foreign(dtype: np.dtype) -> bool:
    """Whether JAX lacks this type of number: it has the other byte order, or is a long double."""
    return dtype.kind in "iuf" and (not dtype.isnative or dtype.itemsize > 8)


def _from_list(data: Sequence[Any], name: str, kinds: set[type]) -> Array:
    if not kinds <= {float, int} and is_traced(data):
        return jnp.asarray(data)
    has_masked_rows = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
    if kinds & {list, tuple} and _has_masked_cell(data):
        data, has_masked_rows = [_stack_masked(row) for row in data], True
    try:
        return _stack_masked(data) if has_masked_rows else np.asarray(data)
    except ValueError:
        raise ValueError(f"{name} is ragged: its rows do not all have the same length") from None


def _has_masked_cell(rows: Sequence[object]) -> bool:
    lists = (row for row in rows if isinstance(row, list | tuple))
    return type(np.ma.masked) in {type(cell) for row in lists for cell in row}


def _stack_masked(items: Sequence[object]) -> np.ndarray:
    return np.ma.stack([np.ma.asarray(item) for item in items])


def _rows_as_frame(rows: Sequence[object]) -> object:
    import pandas

    return pandas.DataFrame(rows).reset_index(drop=True)  # pandas matches their labels


def _from_array(values: Array, name: str) -> Numbers:
    dtype = values.dtype
    if dtype.kind == "c":
        raise ValueError(f"{name} must be real, not complex")
    if not isinstance(values, jax.Array) and is_foreign(dtype):
        native = np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("=")
        return _from_array(values.astype(native), name)
    if dtype.kind in "biuf" or isinstance(values, jax.Array):
        return Numbers(values, epsilon=epsilon_of(dtype))
    if dtype.kind not in "OUS" and dtype.name != "bfloat16":
        raise ValueError(f"{name} must be numbers, not {dtype}")
    try:
        return Numbers(values.astype(np.float64), epsilon=epsilon_of(dtype))  # None becomes NaN
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None


def _refuse_lazy_table(data: object, name: str) -> None:
    if any(hasattr(type(data), method) for method in _COLLECTING_METHODS):
        raise ValueError(
            f"{name} must be in memory, but a {type(data).__name__} is lazy. Collect it first, or "
            "give fit its files or an iterator of its batches"
        )


def _from_frame(frame: "nw.DataFrame") -> Numbers:
    import narwhals as nw

    frame = without_index(frame)
    index, columns, kinds = nw.maybe_get_index(frame), tuple(frame.columns), frame.schema.dtypes()
    if not columns:
        return Numbers(np.empty((len(frame), 0)), index, columns, np.empty(0))
    first = kinds[0]
    if set(kinds) == {first} and (first.is_float() or first.is_integer() or first == nw.Boolean):
        values = frame.to_numpy()  # often without a copy
        if values.dtype.kind in "biuf":
            epsilon = np.full(len(columns), _stored_epsilon(first))
            return Numbers(_from_array(values, "the frame").values, index, columns, epsilon)

    parts = [_from_column(frame.get_column(name)) for name in columns]
    if others := [place for place, part in enumerate(parts) if part is None]:
        raise ValueError(
            f"the frame has values that are not real numbers ({kinds[others[0]]}) in "
            f"{column_list(columns, others)}; select the numeric columns"
        )
    numbers = [part for part in parts if part is not None]
    is_boolean = all(part.values.dtype == bool for part in numbers)
    values = np.stack([part.values for part in numbers], dtype=bool if is_boolean else np.float64)
    return Numbers(values.T, index, columns, np.array([part.epsilon for part in numbers]))


def _from_column(series: "nw.Series") -> Numbers | None:
    """None unless it holds real numbers. NumPy converts them, as it rounds correctly."""
    import narwhals as nw

    kind = series.dtype
    if not (kind.is_numeric() or kind in (nw.Boolean, nw.Object, nw.Unknown)):
        return Numbers(np.full(len(series), np.nan)) if series.is_null().all() else None
    is_null = np.asarray(series.is_null().to_numpy(), bool)
    values = np.asarray((series.drop_nulls() if is_null.any() else series).to_numpy())
    if values.dtype == object:
        types = set(map(type, values))
        if not all(issubclass(each, Real | Decimal | np.bool_) for each in types):
            return None
        values = values.astype(bool if types <= {bool, np.bool_} else np.float64)
    if values.dtype.kind not in "biuf":
        return None
    epsilon = max(_stored_epsilon(kind), epsilon_of(values.dtype.newbyteorder("=")))
    if not is_null.any():
        return Numbers(values, epsilon=epsilon)
    with_gaps = np.full(len(series), np.nan)
    with_gaps[~is_null] = values
    return Numbers(with_gaps, epsilon=epsilon)


def _stored_epsilon(kind: "nw.dtypes.DType") -> float:
    """By name, as older releases of narwhals have no Float16."""
    return {"Float32": 2.0**-23, "Float16": 2.0**-10}.get(type(kind).__name__, FLOAT64_EPSILON)
