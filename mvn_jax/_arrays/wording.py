"""How messages name columns and parameters."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from mvn_jax._runtime.types import Array, Names, PyTree

AxisLabels = Callable[[str, int, int], Sequence[object] | None]


def column_label(columns: Names, index: int) -> str:
    return str(index) if columns is None else repr(str(columns[index])[:60])


def column_list(columns: Names, indices: Sequence[int] | np.ndarray, limit: int = 12) -> str:
    labels = ", ".join(column_label(columns, index) for index in indices[:limit])
    noun = "columns" if len(indices) > 1 else "column"
    return f"{noun} {labels}{_and_more(len(indices) - limit)}"


def listing(names: Sequence[object], limit: int = 20) -> str:
    return f"{list(names[:limit])}{_and_more(len(names) - limit)}"


def _and_more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""


def entry_names(
    params: PyTree, label: AxisLabels | None = None, places: Sequence[int] | Array | None = None
) -> list[str]:
    """A name for each entry of a pytree, or for those at these `places` of its flat form.

    `label(key, axis, size)` may give the labels of an axis.
    """
    names, start = [], 0
    for path, leaf in jax.tree.leaves_with_path(params):
        stem = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        shape, count = np.shape(leaf), np.size(leaf)
        axes = [
            (label and label(stem, axis, size)) or range(size) for axis, size in enumerate(shape)
        ]
        own = np.arange(count) if places is None else np.asarray(places) - start
        for place in own[(own >= 0) & (own < count)]:
            index = zip(axes, np.unravel_index(place, shape), strict=True)
            subscripts = ", ".join(_index_text(axis[j], int(j)) for axis, j in index)
            names.append(f"{stem}[{subscripts}]" if shape else stem)
        start += count
    return names


def _index_text(label: object, index: int) -> str:
    """A bare number is the array's own index, so a name that looks like another is quoted."""
    text = str(index if label is None else label)
    return repr(text) if text.isdecimal() and text != str(index) else text
