"""How messages name columns and parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mvn_jax._runtime.types import Names, PyTree


def column_label(columns: Names, index: int) -> str:
    return str(index) if columns is None else repr(str(columns[index])[:60])


def column_list(columns: Names, indices: Any, limit: int = 12) -> str:
    labels = [column_label(columns, index) for index in indices[:limit]]
    more = f" and {len(indices) - limit} more" if len(indices) > limit else ""
    return f"column{'s' * (len(indices) > 1)} {', '.join(labels)}{more}"


def listing(names: Sequence[Any], limit: int = 20) -> str:
    return str(list(names[:limit])) + (f" and {len(names) - limit} more" * (len(names) > limit))


def entry_names(
    params: PyTree, label: Callable[[str, int, int], Any] | None = None, places: Any = None
) -> list[str]:
    """A name for each entry of a pytree, or for those at these `places` of its flat form.

    `label(key, axis, size)` may give the labels of an axis.
    """
    names, start = [], 0
    for path, leaf in jax.tree.leaves_with_path(params):
        stem, shape = (
            jax.tree_util.keystr(path, simple=True, separator=".") or "params",
            np.shape(leaf),
        )
        axes = [
            (label and label(stem, axis, size)) or range(size) for axis, size in enumerate(shape)
        ]
        own = np.arange(np.size(leaf)) if places is None else np.asarray(places) - start
        for place in own[(own >= 0) & (own < np.size(leaf))]:
            index = zip(axes, np.unravel_index(place, shape), strict=True)
            names.append(
                f"{stem}[{', '.join(_index_text(axis[j], j) for axis, j in index)}]"
                if shape
                else stem
            )
        start += np.size(leaf)
    return names


def _index_text(label: object, index: int) -> str:
    """A bare number is the array's own index, so a name that looks like another is quoted."""
    text = str(index if label is None else label)
    return repr(text) if text.isdecimal() and text != str(index) else text
