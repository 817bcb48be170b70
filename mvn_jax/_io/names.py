"""Column names in the form in which they are stored, sent to other processes and compared."""

from collections.abc import Hashable, Iterable

import numpy as np


def plain_names(names: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """Text, numbers and tuples of those stay. Anything else, such as a date, becomes its text.

    It also reads names back from JSON, which turns the tuples of nested columns into lists.
    """
    return tuple(map(_plain, names))


def _plain(name: object) -> Hashable:
    if isinstance(name, tuple | list):
        return plain_names(name)
    if isinstance(name, np.integer | np.floating | np.bool_):
        return name.item()
    return name if isinstance(name, str | int | float | None) else str(name)
