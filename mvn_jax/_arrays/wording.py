"""How messages name columns."""

from collections.abc import Sequence
from typing import Any

from mvn_jax._types import Names


def column_label(columns: Names, index: int) -> str:
    return str(index) if columns is None else repr(str(columns[index])[:60])


def column_list(columns: Names, indices: Any, limit: int = 12) -> str:
    labels = [column_label(columns, index) for index in indices[:limit]]
    more = f" and {len(indices) - limit} more" if len(indices) > limit else ""
    return f"column{'s' * (len(indices) > 1)} {', '.join(labels)}{more}"


def listing(names: Sequence[Any], limit: int = 20) -> str:
    return str(list(names[:limit])) + (f" and {len(names) - limit} more" * (len(names) > limit))
