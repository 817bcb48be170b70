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


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure, and so of a compiled program."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Make a frozen dataclass whose fields, but for the `static` ones, are its leaves."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
