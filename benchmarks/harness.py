"""Time several ways of computing one result in the same run, and print the ratios."""

import argparse
import functools
import importlib
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

Call = Callable[[], Any]
HEADER = ("ours, ms", "fastest peer", "ms", "ratio")


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it runs")
    return parser


@functools.cache
def optional(module: str) -> ModuleType | None:
    """A peer's module, or None with a note if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"({module} is not installed, so it is left out)")
        return None


def in_own_process(module: str, arguments: Sequence[str], seconds: float) -> tuple[str, str | None]:
    """What `python -m module` prints, and why it failed, if it did. An abort ends only that one."""
    command = [sys.executable, "-m", module, *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(), f"no result within {seconds:.0f} s"
    if process.returncode < 0:
        return process.stdout, f"ended by {signal.Signals(-process.returncode).name}"
    errors = [line for line in process.stderr.splitlines() if re.match(r"[\w.]*Error\b", line)]
    cause = (errors or process.stderr.splitlines() or [""])[-1][:200]
    return process.stdout, f"status {process.returncode}: {cause}" if process.returncode else None


def machine() -> str:
    device = jax.devices()[0]
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, device {device.device_kind}; "
        f"Python {platform.python_version()}, jax {jax.__version__}, NumPy {np.__version__}"
    )


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def best_seconds(call: Call, budget: float = 0.4) -> float:
    """The best of as many warm calls as fit in `budget`, and at least one."""
    times = [timed(call)[0]]
    while sum(times) < budget and len(times) < 2000:
        times.append(timed(call)[0])
    return min(times)


class Race(NamedTuple):
    ours: float
    peer: str
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def cells(self) -> list[str]:
        return [milliseconds(self.ours), self.peer, milliseconds(self.theirs), f"{self.ratio:.2f}x"]


def race(ours: Call, peers: Mapping[str, Call], tolerance: float, budget: float = 0.3) -> Race:
    """Our best time and the best peer's, among peers whose result agrees to `tolerance`."""
    result = timed(ours)[1]
    times = {}
    for name, call in peers.items():
        if difference(timed(call)[1], result) <= tolerance:
            times[name] = best_seconds(call, budget / 3)
    if not times:
        raise AssertionError("no peer agrees with our result")
    # Alternate with the closest rivals, so that a slow spell of the machine hits both sides.
    rivals = [name for name in times if times[name] < 1.3 * min(times.values())]
    best = np.inf
    for _ in range(3):
        best = min(best, _after_a_rest(ours, budget / 2))
        for name in rivals:
            times[name] = min(times[name], _after_a_rest(peers[name], budget / 2))
    winner = min(times, key=times.__getitem__)
    return Race(best, winner, times[winner])


def _after_a_rest(call: Call, budget: float) -> float:
    time.sleep(0.15 if budget else 0)  # the other side's idle BLAS threads spin for about 0.1 s
    return best_seconds(call, budget)


def difference(found: Any, expected: Any) -> float:
    """The largest error in any array of the result, relative to that array's largest entry."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    arrays = ((to_numpy(a).ravel(), to_numpy(b).ravel()) for a, b in pairs)
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in arrays]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # torch
        array = array.detach().cpu()
    return np.asarray(
        array.get()
        if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get")
        else array
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[Any]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
