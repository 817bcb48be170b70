"""How a fit can end, and what `verify` can find."""

import enum
from typing import Any

import numpy as np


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


class Verdict(enum.StrEnum):
    """What kind of point this is. Under `jit` and `vmap` it is an array of `code`s.

    >>> (np.array([0, 1]) == Verdict.LOCAL_MAXIMUM).tolist()
    [False, True]
    """

    GLOBAL_MAXIMUM = "global maximum"
    LOCAL_MAXIMUM = "local maximum"
    SADDLE = "saddle"
    FLAT = "flat"
    NOT_STATIONARY = "not stationary"
    NOT_VERIFIED = "not verified"  # a maximum that failed one of the other checks

    __array_ufunc__ = None  # so that NumPy leaves comparisons to these methods

    @property
    def code(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_maximum(self) -> bool:
        return self in (Verdict.GLOBAL_MAXIMUM, Verdict.LOCAL_MAXIMUM)

    def __eq__(self, other: Any) -> Any:
        return other == self.code if _is_codes(other) else str.__eq__(self, other)

    def __ne__(self, other: Any) -> Any:
        return other != self.code if _is_codes(other) else str.__ne__(self, other)

    __hash__ = str.__hash__


def _is_codes(value: Any) -> bool:
    return hasattr(value, "dtype") and np.issubdtype(value.dtype, np.integer)


class FitError(ValueError):
    """Raised by `fit` with the failed `Fit`, which `throw=False` would have returned."""

    fit: Any = None


class NoMaximumError(FitError):
    """The likelihood of these data has no maximum."""


class ConvergenceError(FitError):
    """The optimizer did not reach a maximum."""
