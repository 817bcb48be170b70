"""The problems: seeded data of each kind, or the user's own."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import mvn_jax as mvn
from mvn_jax._runtime.types import Vector

PROBLEMS = ("complete", "gaps", "factor", "regression", "minibatch")
DTYPES, STARTS = ("float64", "float32"), ("near", "far")
BATCH_ROWS = 32

_CONDITION = 100.0  # of every problem but the complete one
_MISSING_SHARE, _FACTORS, _COVARIATES = 0.2, 2, 3
_FAR = 10  # times too wide, and standard deviations off


class Grid(NamedTuple):
    widths: Sequence[int]
    conditions: Sequence[float]
    seeds: int


class Setting(NamedTuple):
    """What a record says of its problem."""

    problem: str
    d: int
    dtype: str = "float64"
    condition: float | None = None
    start: str = "near"
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Case:
    setting: Setting
    data: Any
    model: "mvn.Model | None" = None
    weights: Any = None

    def init(self, mean: Vector, spread: Vector) -> "mvn.Gaussian | None":
        """From the columns' own means and spreads. The near start is that of `fit`."""
        if self.setting.start == "near":
            return None
        offset = np.random.default_rng(self.setting.seed).standard_normal(len(mean))
        return mvn.Gaussian(mean + _FAR * offset * spread, scale_tril=np.diag(_FAR * spread))


def seeded(problem: str, grid: Grid) -> Iterator[Case]:
    """Cases of the same shape follow each other, and the seeds come last."""
    if problem == "complete":
        axes = grid.widths, DTYPES, grid.conditions, STARTS, range(grid.seeds)
        for d, dtype, condition, start, seed in itertools.product(*axes):
            rows = sample(max(200, 8 * d), d, condition, seed).astype(dtype)
            yield Case(Setting(problem, d, dtype, condition, start, seed), rows)
        return
    d = max(*grid.widths, 3 * _FACTORS)
    for seed in range(grid.seeds):
        setting, random = Setting(problem, d, seed=seed), np.random.default_rng([seed, 1])
        n = 50_000 if problem == "minibatch" else max(500, 16 * d)
        if problem == "factor":
            common = random.standard_normal((n, _FACTORS)) @ random.standard_normal((_FACTORS, d))
            rows = common + random.uniform(0.5, 1.5, d) * random.standard_normal((n, d))
            yield Case(setting, rows, mvn.models.factor(_FACTORS))
            continue
        rows, model = sample(n, d, _CONDITION, seed), None
        if problem == "gaps":
            rows[random.random(rows.shape) < _MISSING_SHARE] = np.nan
        if problem == "regression":  # each column has covariates of its own, so no closed form
            design = random.standard_normal((n, d, _COVARIATES))
            rows += design @ random.standard_normal(_COVARIATES)
            model = mvn.models.unstructured(mean=mvn.Linear(design, intercept=True))
        yield Case(setting._replace(condition=_CONDITION), rows, model)


def of_data(problem: str, dataset: "mvn.Dataset") -> Iterator[Case]:
    """In float32 and in mini-batches, large data are thinned to evenly spaced rows."""
    setting, some = Setting(problem, dataset.shape[1]), dataset.sample
    if problem == "factor":
        yield Case(setting, dataset, mvn.models.factor(min(_FACTORS, (setting.d - 1) // 2 or 1)))
    elif problem == "regression":
        raise ValueError("the problem 'regression' has its own data; leave out one or the other")
    elif (problem == "gaps") != bool(dataset.counts.missing_cells):
        has = "have gaps" if dataset.counts.missing_cells else "are complete"
        raise ValueError(f"the data {has}, so they do not suit the problem '{problem}'")
    elif problem == "minibatch":
        if some is None:
            raise ValueError("mini-batches need the rows, not a summary of them")
        yield Case(setting, some.values, weights=some.counts)
    elif problem == "gaps":
        yield Case(setting, dataset)
    else:
        yield from (Case(setting._replace(start=start), dataset) for start in STARTS)
        if some is None:
            return
        for start in STARTS:
            rounded = setting._replace(dtype="float32", start=start)
            yield Case(rounded, some.values.astype(np.float32), weights=some.counts)


def scale_tril(d: int, condition: float, seed: int = 0) -> np.ndarray:
    """The Cholesky factor of a covariance with random axes and this condition number."""
    axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((d, d)))[0]
    upper: Any = np.linalg.qr(np.geomspace(1, condition**-0.5, d)[:, None] * axes, mode="r")
    return upper.T * np.sign(np.diag(upper))


def sample(n: int, d: int, condition: float = 10.0, seed: int = 0) -> np.ndarray:
    """Rows with mean 1 and the covariance of `scale_tril`."""
    noise = np.random.default_rng([seed, n]).standard_normal((n, d))
    return 1 + noise @ scale_tril(d, condition, seed).T
