"""A result is a value. JAX's arrays cannot be changed, and NumPy's are made read-only."""

import jax
import numpy as np

from mvn_jax._runtime.types import PyTree


def read_only(tree: PyTree) -> PyTree:
    """With read-only views in place of its NumPy arrays, which themselves stay as they are."""
    if not any(map(_is_writable, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: _view(leaf) if _is_writable(leaf) else leaf, tree)


class Value:
    """A base for a dataclass whose arrays are read-only, also after it is pickled or copied."""

    def __post_init__(self) -> None:
        self.__setstate__(vars(self))

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        vars(self).update({name: read_only(field) for name, field in state.items()})


def _is_writable(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable


def _view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
