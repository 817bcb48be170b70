"""How the entries of a model's estimates are called, and which of them its flags stand for."""

import dataclasses

import numpy as np
from jaxtyping import Bool

from mvn_jax._arrays.wording import entry_names
from mvn_jax._runtime.types import Array, Names, PyTree
from mvn_jax._solve.local import unflatten

Flags = Bool[Array, " size"]


@dataclasses.dataclass(frozen=True)
class Naming:
    """For estimates that are the model's parameters themselves, entry for entry."""

    named: PyTree

    def axis_labels(self, name: str, axis: int, size: int) -> Names:
        return None

    def at_boundary(self, boundary: Flags) -> PyTree:
        """Which entries of the estimates those of `Local.boundary` stand for."""
        return unflatten(boundary, self.named)

    def boundary_names(self, places: np.ndarray) -> tuple[str, ...]:
        """For these entries of `Local.boundary`."""
        return tuple(entry_names(self.named, None, places))

    def unused(self, free: Flags) -> PyTree:
        """Which entries of the estimates move no cell; None if that cannot be."""
        return unflatten(~free, self.named)


@dataclasses.dataclass(frozen=True)
class NamingByColumn(Naming):
    """For the estimates of a built-in model."""

    columns: Names
    width: int
    labels: dict[str, tuple[Names, ...]]  # of the axes that do not simply run along the columns
    can_vanish: tuple[str, ...]  # see `Family`

    def axis_labels(self, name: str, axis: int, size: int) -> Names:
        if name in self.labels:
            return self.labels[name][axis]
        return self.columns if size == self.width else None

    def at_boundary(self, boundary: Flags) -> PyTree:
        flags: dict[str, PyTree] = dict.fromkeys(self.named, np.False_)
        start = 0
        for name in self.can_vanish:
            end = start + len(self._boundary_names_of(name))
            flags[name], start = boundary[start:end], end
        return flags

    def boundary_names(self, places: np.ndarray) -> tuple[str, ...]:
        names = [each for name in self.can_vanish for each in self._boundary_names_of(name)]
        return tuple(names[place] for place in places)

    def unused(self, free: Flags) -> None:
        return None

    def _boundary_names_of(self, name: str) -> list[str]:
        if np.ndim(self.named[name]) != 1:
            return [name]
        return [str(column) for column in self.columns or range(self.width)]
