"""What a job is, and how its sizes are drawn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.fitters import Fitter, timing

MOST_VALUES = 2e7  # in the largest array of either side


class Job(NamedTuple):
    call: str
    details: str
    ours: Fitter
    peers: dict[str, Fitter]
    counts: Callable[[Any, Any], bool]  # whether a peer's result is as good as ours
    allowance: float  # seconds that we may lose where the peer takes under 5 ms


def formula(
    call: str, details: str, ours: harness.Call, peers: dict[str, harness.Call], dtype: Any
) -> Job:
    """A job with one right result."""
    tolerance = 5e-3 if np.dtype(dtype) == np.float32 else 1e-6

    def agree(found: Any, own: Any) -> bool:
        return harness.difference(found, own) <= tolerance

    timed = {name: timing(peer) for name, peer in peers.items()}
    return Job(call, details, timing(ours), timed, agree, 2e-4)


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
