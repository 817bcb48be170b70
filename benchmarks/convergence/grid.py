"""Run each method on each cell of a grid, and keep every outcome."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvn_jax as mvn
from benchmarks import data
from benchmarks.convergence.methods import Method
from benchmarks.harness import best_seconds, timed
from mvn_jax._core.gaussian import Point, separation

STARTS = ("near", "far")
DTYPES = ("float64", "float32")


class Cell(NamedTuple):
    d: int
    dtype: str
    condition: float | None  # None for the user's data
    start: str
    seed: int


@dataclasses.dataclass
class Run:
    method: str
    cell: Cell
    rate: float | None
    status: str
    steps: int
    gap: float  # n KL to the closed form of the same rows in float64
    seconds: float
    compile_seconds: float  # not zero for the first run of each shape
    gaps: list[float]  # step by step


def cells(widths: Sequence[int], conditions: Sequence[float | None], seeds: int) -> list[Cell]:
    return [
        Cell(*values)
        for values in itertools.product(widths, DTYPES, conditions, STARTS, range(seeds))
    ]


def run_grid(
    grid: Sequence[Cell], methods: Sequence[Method], max_steps: int, rows: np.ndarray | None = None
) -> Iterator[Run]:
    """Needs x64. The times are of the loop alone: all methods share the one pass over the rows."""
    for _, same_shape in itertools.groupby(grid, key=lambda cell: cell[:2]):
        programs: dict[str, Any] = {}
        rates: dict[Any, Sequence[float | None]] = {}
        for cell in same_shape:
            x = (
                data.sample(max(200, 8 * cell.d), cell.d, cell.condition or 1, cell.seed)
                if rows is None
                else rows
            )
            x = x.astype(cell.dtype)
            exact, summary = mvn.summarize(x.astype(float)), mvn.summarize(jnp.asarray(x))
            init = _start(exact, cell)
            for method in methods:
                compile_seconds = 0.0
                if method.label not in programs:
                    compiling = functools.partial(_compile, method, summary, init, max_steps)
                    compile_seconds, programs[method.label] = timed(compiling)
                # The rate is searched on the first seed and kept for the others.
                key = (method.label, cell[:-1])
                tried = [
                    _run(programs[method.label], summary, init, rate, exact)
                    for rate in rates.get(key, method.rates)
                ]
                best = min(
                    tried,
                    key=lambda run: (
                        run["status"] != "converged",
                        run["steps"] * (run["status"] == "converged"),
                        run["gap"],
                    ),
                )
                rates[key] = [best["rate"]]
                yield Run(method.label, cell, compile_seconds=compile_seconds, **best)
        jax.clear_caches()


def _start(exact: mvn.Summary, cell: Cell) -> mvn.Gaussian:
    """Near: the columns' own means and spreads. Far: about 10 sd off, and 10 times too wide."""
    spread = np.sqrt(np.diag(exact.cov))
    spread[spread == 0] = 1
    offset = np.random.default_rng(cell.seed).standard_normal(cell.d) * spread
    mean, spread = (
        (exact.mean, 1.5 * spread)
        if cell.start == "near"
        else (exact.mean + 10 * offset, 10 * spread)
    )
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, cell.dtype), mvn.Gaussian(mean, scale_tril=np.diag(spread))
    )


def _compile(method: Method, summary: mvn.Summary, init: mvn.Gaussian, max_steps: int) -> Any:
    """The rate is an argument of the program, so that a search over it compiles once."""

    def fit(summary: mvn.Summary, init: mvn.Gaussian, rate: Any) -> mvn.Fit:
        return mvn.fit(
            summary, optimizer=method.make(rate), init=init, max_steps=max_steps, history=True
        )

    return jax.jit(fit).lower(summary, init, 0.0).compile()


def _run(
    program: Any, summary: mvn.Summary, init: mvn.Gaussian, rate: float | None, exact: mvn.Summary
) -> dict[str, Any]:
    def call() -> mvn.Fit:
        return program(summary, init, rate or 0.0)

    seconds, fit = timed(call)
    if seconds < 0.003:
        seconds = best_seconds(call, 0.003)
    fit, d = jax.device_get(fit), len(exact.mean)
    last = Point(
        *(np.asarray(part, float) for part in fit.point)
    )  # the last iterate, even after a failure
    with np.errstate(all="ignore"):
        best = -exact.n * (d / 2 * np.log(2 * np.pi * np.e) + np.log(np.diag(exact.root)).sum())
    return {
        "rate": rate,
        "status": str(mvn.Status(int(fit.status))),
        "steps": int(fit.steps),
        "gap": float(
            np.nan_to_num(exact.n * separation(last, Point(exact.mean, exact.root))[1], nan=np.inf)
        ),
        "seconds": seconds,
        "gaps": (best - fit.history.log_likelihood[: fit.steps + 1]).tolist(),
    }
