"""The array types of the signatures, and how a class becomes a pytree."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np
from jaxtyping import Float

Array = jax.Array | np.ndarray  # results are of the kind that went in
PyTree = Any
Names = tuple[Any, ...] | None

Scalar = Any  # a Python number, or an array without axes
Vector = Float[Array, " d"]
Matrix = Float[Array, "d d"]

Class = TypeVar("Class", bound=type)
_STATIC = {"static": True}


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure, and so of a compiled program."""
    return dataclasses.field(default=default, metadata=_STATIC)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Make a frozen dataclass whose fields, but for the `static` ones, are its leaves."""
    # JAX takes two dataclasses with as many leaves for the same structure, and then now and again
    # runs the program of one for the other. A static field tells them apart.
    cls.__annotations__ = cls.__annotations__ | {"_class": str}
    name = dataclasses.field(default=cls.__name__, kw_only=True, repr=False, metadata=_STATIC)
    setattr(cls, "_class", name)  # noqa: B010
    dataclasses.dataclass(frozen=True, eq=False, repr="__repr__" not in vars(cls))(cls)
    jax.tree_util.register_dataclass(cls)
    return cls
