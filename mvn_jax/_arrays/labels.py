"""The one place where labels meet. Columns are matched by name; a row index has to agree."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from mvn_jax._arrays.numbers import Numbers, RowIndex, as_frame, as_numbers, without_index
from mvn_jax._arrays.wording import listing
from mvn_jax._io.names import plain_names
from mvn_jax._runtime.types import Array, Names


class Index:
    """A pandas index or None, fit to be a static field: it is compared by identity."""

    def __init__(self, labels: RowIndex | None) -> None:
        self.labels = labels


def column_order(names: Names, count: int, wanted: Names, wanted_count: int) -> list[int] | None:
    """Where each wanted column is among `names`; None if they go by position."""
    if names is not None and wanted is not None and names != wanted:
        names, wanted = plain_names(names), plain_names(wanted)
    if names is None or wanted is None or names == wanted or only_numbered(names, wanted):
        if count != wanted_count:
            raise ValueError(f"expected {wanted_count} columns, found {count}")
        return None
    places = {name: place for place, name in enumerate(names)}
    if len(names) != len(wanted) or places.keys() != set(wanted) or len(places) < len(names):
        raise ValueError(f"expected the columns {listing(wanted)}, found {listing(names)}")
    return [places[name] for name in wanted]


def in_order(values: Array, names: Names, wanted: Names, what: str, axis: int = -1) -> Array:
    """`values`, with the columns along `axis` in the wanted order."""
    if names is None or wanted is None:
        return values
    try:
        order = column_order(names, len(names), wanted, len(wanted))
    except ValueError as error:
        raise ValueError(f"the labels of {what} do not match: {error}") from None
    return values if order is None else values.take(np.array(order), axis=axis)


def check_same_rows(**indexes: RowIndex | None) -> None:
    """Rows go by position, so pandas indexes that say otherwise are refused."""
    given = [(name, index) for name, index in indexes.items() if index is not None]
    for name, theirs in given[1:]:
        first, ours = given[0]
        if len(ours) != len(theirs) or ours.equals(theirs):
            continue  # another length is an error of shape, which is reported elsewhere
        if ours.isin(theirs).all():
            raise ValueError(
                f"the row index of the {name} is that of the {first} in another order. Use "
                f".loc[{first}.index] to match them by label, or .to_numpy() to go by position"
            )
        raise ValueError(
            f"the row index of the {name} is not that of the {first}. "
            "Use .to_numpy() to go by position"
        )


def last_labels(numbers: Numbers) -> Names:
    """Those along the last axis: the columns of a frame, or the index of a series."""
    return numbers.columns if numbers.values.ndim == 2 else _index_labels(numbers)


def _index_labels(numbers: Numbers) -> Names:
    return None if numbers.index is None else tuple(numbers.index)


def square_matrix(matrix: object, what: str) -> tuple[Array, Names]:
    """A matrix with its rows in the order of its columns, and the labels of those."""
    values, index, columns, *_ = as_numbers(matrix, what)
    if values.ndim != 2:
        return values, None
    if index is not None and len(index) == len(columns or ()):
        if columns == tuple(range(len(index))) and set(index).isdisjoint(columns):
            return values, tuple(index)
        values = in_order(values, tuple(index), columns, f"the rows and columns of {what}", 0)
    return values, columns


def mean_like(mean: Numbers, names: Names) -> tuple[Array, Names]:
    """A mean in the order of its matrix's `names`, and the labels that they share."""
    own = last_labels(mean)
    return in_order(mean.values, own, names, "the mean and the matrix"), names or own


def strip_labels(structure: Any, **axes: int | None) -> None:
    """Turn a structure's lists and frames into arrays, and keep their labels as its `columns`.

    Each field has its columns along the given axis. JAX also fills the fields with placeholders,
    which must stay as they are.
    """
    for field, axis in axes.items():
        value = getattr(structure, field)
        if not isinstance(value, list | tuple) and not hasattr(value, "to_numpy"):
            continue
        if axis is None:
            object.__setattr__(structure, field, square_matrix(value, field)[0])
            continue
        numbers = as_numbers(value, field)
        names = last_labels(numbers) if axis else _index_labels(numbers)
        values = in_order(numbers.values, names or None, structure.columns, field, axis)
        object.__setattr__(structure, field, values)
        object.__setattr__(structure, "columns", structure.columns or names or None)


def names_of(data: object) -> Names:
    frame = as_frame(data) if hasattr(data, "columns") else None
    return None if frame is None else tuple(without_index(frame).columns)


def row_index(data: Any) -> RowIndex | None:
    return data.index if hasattr(data, "iloc") and as_frame(data) is not None else None


def only_numbered(names: tuple[Hashable, ...], wanted: tuple[Hashable, ...]) -> bool:
    """pandas numbers what has no names, and that says nothing against real ones."""
    numbered = tuple(range(len(names)))
    return numbered in (names, wanted) and set(names).isdisjoint(wanted)
