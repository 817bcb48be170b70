"""What a job is, and how its sizes are drawn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import harness
from benchmarks.fitters import Fitter, timing

MOST_VALUES = 2e7  # in the largest array of either side


class Job(NamedTuple):
    call: str
    details: str
    ours: Fitter
    peers: dict[str, Fitter]
    # Whether a peer's result is as good as ours. It raises if ours is the one that is wrong.
    counts: Callable[[Any, Any], bool]


def formula(
    call: str,
    details: str,
    ours: harness.Call,
    peers: dict[str, harness.Call],
    dtype: Any,
    exact: harness.Call,
) -> Job:
    """A job with one right result. `exact` gives it in float64, and settles a disagreement."""
    tolerance = 5e-3 if np.dtype(dtype) == np.float32 else 1e-6
    exact = functools.cache(exact)

    def counts(found: Any, own: Any) -> bool:
        if harness.difference(found, own) <= tolerance:
            return True
        if (error := harness.difference(own, exact())) > tolerance:
            raise AssertionError(f"{call}, {details}: our result is off by {error:.1e}")
        return harness.difference(found, exact()) <= tolerance

    timed = {name: timing(peer) for name, peer in peers.items()}
    return Job(call, details, timing(ours), timed, counts)


def in_float64(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array if array.dtype == bool else array.astype(float), arrays)


class Draw:
    def __init__(self, seed: int, index: int, most_values: float) -> None:
        self.random, self.most_values = np.random.default_rng([seed, index]), most_values

    def one(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def size(self, low: float, high: float) -> int:
        """Uniform in the logarithm."""
        return int(np.exp(self.random.uniform(np.log(low), np.log(max(high, low) + 1))))

    def columns(self, low: int, high: int) -> int:
        return self.size(low, min(high, self.most_values**0.5))

    def rows(self, fewest: int, values_per_row: float) -> int:
        return self.size(fewest, self.most_values / values_per_row)

    def condition(self, dtype: Any) -> int:
        return self.size(1, 1e3 if np.dtype(dtype) == np.float32 else 1e8)


def described(n: int, d: int, parts: Sequence[Any]) -> str:
    return ", ".join([f"{n:,} x {d:,}", *(str(part) for part in parts if part)])
