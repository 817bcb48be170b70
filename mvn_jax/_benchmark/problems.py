"""The problems: seeded data of each kind, or the user's own."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import mvn_jax as mvn
from mvn_jax._runtime.types import Vector

PROBLEMS = ("complete", "gaps", "factor", "regression", "minibatch")
DTYPES, STARTS = ("float64", "float32"), ("near", "far")
TUNING_SEED = 2**31 - 1  # the reported seeds count from 0
USUAL_CONDITION = 100.0  # of every problem but the complete one

_MISSING_SHARE, _FACTORS, _COVARIATES = 0.2, 2, 3
_ROWS_TO_BATCH = 50_000
_FAR = 10  # times too wide, and standard deviations off


class Grid(NamedTuple):
    widths: Sequence[int]
    conditions: Sequence[float]
    seeds: int

    @property
    def all_seeds(self) -> list[int]:
        return [TUNING_SEED, *range(self.seeds)]


class Setting(NamedTuple):
    """What a record says of its problem, but for the seed."""

    problem: str
    d: int
    dtype: str = "float64"
    condition: float | None = None
    start: str = "near"


@dataclasses.dataclass(frozen=True)
class Case:
    setting: Setting
    seed: int
    data: "np.ndarray | mvn.Dataset"
    model: "mvn.Model | None" = None
    weights: np.ndarray | None = None

    def init(self, mean: Vector, spread: Vector) -> "mvn.Gaussian | None":
        """From the columns' own means and spreads. The near start is that of `fit`."""
        if self.setting.start == "near":
            return None
        offset = np.random.default_rng(self.seed).standard_normal(len(mean))
        return mvn.Gaussian(mean + _FAR * offset * spread, scale_tril=np.diag(_FAR * spread))


# The cases of one setting: that of the tuning seed, and then those that are reported. A setting
# in which nothing is random has a single case, which serves for both.
Cases = list[Case]


def seeded(problem: str, grid: Grid) -> Iterator[Cases]:
    if problem == "complete":
        for details in itertools.product(grid.widths, DTYPES, grid.conditions, STARTS):
            yield [_complete(Setting(problem, *details), seed) for seed in grid.all_seeds]
        return
    d = max(*grid.widths, 3 * _FACTORS)
    draw = {"gaps": _gaps, "factor": _factor, "regression": _regression, "minibatch": _minibatch}
    setting = Setting(problem, d, condition=None if problem == "factor" else USUAL_CONDITION)
    yield [draw[problem](setting, seed) for seed in grid.all_seeds]


def of_data(
    problem: str, dataset: "mvn.Dataset", model: "mvn.Model | None", grid: Grid
) -> Iterator[Cases]:
    """In float32 and in mini-batches, large data are thinned to evenly spaced rows."""
    _check_suits(problem, dataset, model)
    near, some = Setting(problem, dataset.shape[1]), dataset.sample
    if problem == "factor":
        most_identified = max((near.d - 1) // 2, 1)
        model = mvn.models.factor(min(_FACTORS, most_identified))
    cases = [Case(near, 0, dataset, model)]
    if problem == "minibatch":
        assert some is not None
        cases = [Case(near, 0, some.values, model, some.counts)]
    if problem == "complete" and model is None and some is not None:
        rounded = some.values.astype(np.float32)
        cases.append(Case(near._replace(dtype="float32"), 0, rounded, None, some.counts))

    # A Model of the user's own starts from its own parameters, and from no Gaussian.
    has_far_start = problem == "complete" and (model is None or model.name != "custom")
    for case in cases:
        yield _for_each_seed(case, grid) if problem == "minibatch" else [case]
        if has_far_start:
            far = dataclasses.replace(case, setting=case.setting._replace(start="far"))
            yield _for_each_seed(far, grid)


def scale_tril(d: int, condition: float, seed: int = 0) -> np.ndarray:
    """The Cholesky factor of a covariance with random axes and this condition number."""
    axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((d, d)))[0]
    spreads = np.geomspace(1, condition**-0.5, d)
    upper = np.asarray(np.linalg.qr(spreads[:, None] * axes, mode="r"))
    return upper.T * np.sign(np.diag(upper))


def sample(n: int, d: int, condition: float = 10.0, seed: int = 0) -> np.ndarray:
    """Rows with mean 1 and the covariance of `scale_tril`."""
    noise = np.random.default_rng([seed, n]).standard_normal((n, d))
    return 1 + noise @ scale_tril(d, condition, seed).T


def _complete(setting: Setting, seed: int) -> Case:
    assert setting.condition is not None
    rows = sample(max(200, 8 * setting.d), setting.d, setting.condition, seed)
    return Case(setting, seed, rows.astype(setting.dtype))


def _gaps(setting: Setting, seed: int) -> Case:
    rows, random = _usual_rows(setting.d, seed)
    rows[random.random(rows.shape) < _MISSING_SHARE] = np.nan
    return Case(setting, seed, rows)


def _factor(setting: Setting, seed: int) -> Case:
    rows, random = _usual_rows(setting.d, seed)
    n, d = rows.shape
    common = random.standard_normal((n, _FACTORS)) @ random.standard_normal((_FACTORS, d))
    own = random.uniform(0.5, 1.5, d) * random.standard_normal((n, d))
    return Case(setting, seed, common + own, mvn.models.factor(_FACTORS))


def _regression(setting: Setting, seed: int) -> Case:
    """Each column has covariates of its own, so there is no closed form."""
    rows, random = _usual_rows(setting.d, seed)
    design = random.standard_normal((*rows.shape, _COVARIATES))
    rows += design @ random.standard_normal(_COVARIATES)
    model = mvn.models.unstructured(mean=mvn.Linear(design, intercept=True))
    return Case(setting, seed, rows, model)


def _minibatch(setting: Setting, seed: int) -> Case:
    return Case(setting, seed, sample(_ROWS_TO_BATCH, setting.d, USUAL_CONDITION, seed))


def _usual_rows(d: int, seed: int) -> tuple[np.ndarray, np.random.Generator]:
    """And a source of further random numbers, independent of those in the rows."""
    return sample(max(500, 16 * d), d, USUAL_CONDITION, seed), np.random.default_rng([seed, 1])


def _for_each_seed(case: Case, grid: Grid) -> Cases:
    return [dataclasses.replace(case, seed=seed) for seed in grid.all_seeds]


def _check_suits(problem: str, dataset: "mvn.Dataset", model: "mvn.Model | None") -> None:
    has_gaps = bool(dataset.counts.missing_cells)
    if problem == "regression":
        raise ValueError(
            "the problem 'regression' has its own data. For yours, leave it out and give a model "
            "with a Linear mean"
        )
    if problem == "factor" and model is not None:
        raise ValueError("the problem 'factor' has its own model; leave out one or the other")
    if problem != "factor" and has_gaps != (problem == "gaps"):
        has = "have gaps" if has_gaps else "are complete"
        raise ValueError(f"the data {has}, so they do not suit the problem '{problem}'")
    if problem != "minibatch":
        return
    needs = dataset.needs
    if needs.covariates or needs.design is not None or needs.own_rows(dataset.shape[1]):
        raise ValueError("mini-batches need a model in which all rows share a mean and covariance")
    if dataset.sample is None:
        raise ValueError("mini-batches need the rows, not a summary of them")
