"""How a fit can end."""

import enum


class Status(enum.IntEnum):
    """Why a fit stopped. Under `jit` and `vmap` it is an integer array of these codes.

    >>> Status.OUT_OF_STEPS == "out of steps"
    True
    """

    CONVERGED = 0
    OUT_OF_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    NO_MAXIMUM = 4
    PRECISION_LIMIT = 5

    def __str__(self) -> str:
        return self.name.lower().replace("non_", "non-").replace("_", " ")

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other if isinstance(other, str) else int.__ne__(self, other)

    __hash__ = int.__hash__


class NoMaximumError(ValueError):
    """The likelihood of these data has no maximum."""


class ConvergenceError(ValueError):
    """The optimizer did not reach a maximum."""
