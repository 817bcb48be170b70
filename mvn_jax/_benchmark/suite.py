"""`benchmark`: every optimizer, in each of the coordinates, on each case."""

import dataclasses
import functools
import math
import numbers
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import optax

import mvn_jax as mvn
from mvn_jax._benchmark import problems as known
from mvn_jax._benchmark.arena import Arena, Rules, Yardstick
from mvn_jax._benchmark.coordinates import COORDINATES
from mvn_jax._benchmark.problems import PROBLEMS, Cases, Grid, Setting
from mvn_jax._benchmark.records import Record
from mvn_jax._benchmark.report import Benchmark
from mvn_jax._benchmark.runs import RATES, Contestant
from mvn_jax._benchmark.wrapper import MakeOptimizer
from mvn_jax._runtime.modes import plain_rules

Optimizers = Mapping[str, optax.GradientTransformation | MakeOptimizer]

_QUICK_GRID = Grid(widths=(6,), conditions=(1e2, 1e8), seeds=1)
_USUAL_GRID = Grid(widths=(16,), conditions=(1, 1e2, 1e4, 1e6, 1e8, 1e10, 1e12), seeds=3)
_QUICK_RULES = Rules(max_steps=1000, batch_size=32, rates=RATES, past_the_best=2.5, gap=None)
_USUAL_RULES = _QUICK_RULES._replace(max_steps=5000, past_the_best=5)
_QUICK_COORDINATES = ("local", "log-cholesky")
_MOST_STEPS = 10**7  # the history has an entry for each


@plain_rules
def benchmark(
    optimizers: Optimizers | None = None,
    problems: Sequence[str] | None = None,
    coordinates: Sequence[str] | None = None,
    data: object = None,
    quick: bool = False,
    *,
    model: "mvn.Model | None" = None,
    widths: Sequence[int] | None = None,
    conditions: Sequence[float] | None = None,
    seeds: int | None = None,
    max_steps: int | None = None,
    batch_size: int = 32,
    rates: Sequence[float] | None = None,
    gap: float | None = None,
) -> Benchmark:
    """Race optimizers to the maximum, from one start and to one stopping rule.

    Args:
        optimizers: From labels to optax transformations, or to functions from a learning rate to
            one, whose rate is tuned. By default the natural gradient, L-BFGS, Adam and gradient
            ascent.
        problems: Of "complete", "gaps", "factor", "regression" and "minibatch"; by default all.
        coordinates: Of "local", "log-cholesky", "softplus-cholesky" and "precision-cholesky"; by
            default all.
        data: Your own, as `fit` takes them. The problem is then "complete" or "gaps" by default.
        quick: A small grid. By default its only fixed coordinates are "log-cholesky", and they meet
            only complete rows in float64, from the near start.
        model: For your own data, as `fit` takes it.
        widths, conditions: The numbers of columns of the seeded data, and the condition numbers of
            the complete problem.
        seeds: How many to report; 3 by default, and 1 if `quick`. Rates are tuned on another.
        max_steps: For each run; 5,000 by default, and 1,000 if `quick`.
        batch_size: The rows in each step of the problem "minibatch".
        rates: The learning rates to try. By default a search among fourteen from 1e-6 to 10.
        gap: The nats below the maximum whose cost is reported. By default 0.01, and on
            mini-batches the expected gap of an exact fit to a tenth of the rows that a run sees.

    Returns:
        A `Benchmark`, which prints as a table. A run that fails is kept, with its status.
    """
    optimizers = _checked(_usual_optimizers() if optimizers is None else optimizers)
    grid = _grid(_QUICK_GRID if quick else _USUAL_GRID, widths, conditions, seeds)
    rules = _rules(_QUICK_RULES if quick else _USUAL_RULES, max_steps, batch_size, rates, gap)
    spares_fixed = quick and coordinates is None
    choices = _QUICK_COORDINATES if spares_fixed else COORDINATES
    contestants = [
        Contestant(label, optimizer, name)
        for name in _chosen("coordinates", coordinates, choices)
        for label, optimizer in optimizers.items()
    ]
    heats = [_arenas(cases, rules) for cases in _cases(problems, data, model, grid)]
    return Benchmark(_race(contestants, heats, spares_fixed))


def _race(
    contestants: list[Contestant], heats: list[list[Arena]], spares_fixed: bool
) -> list[Record]:
    """A heat has the arenas of one setting. The records are in the order of the heats."""
    from tqdm import tqdm  # not loaded before it is needed

    def takes_part(contestant: Contestant, setting: Setting) -> bool:
        is_main = (setting.problem, setting.dtype, setting.start) == ("complete", "float64", "near")
        return is_main or contestant.coordinates == "local" or not spares_fixed

    # Each contestant runs all its heats in a row, as only so many compiled programs are kept.
    entries = [
        (contestant, place)
        for contestant in contestants
        for place, heat in enumerate(heats)
        if takes_part(contestant, heat[0].case.setting)
    ]
    results: list[list[Record]] = [[] for _ in heats]
    pause = 0.2 if sys.stderr.isatty() else 10
    for contestant, place in tqdm(entries, "benchmark", unit="race", mininterval=pause):
        tuning, *others = heats[place]
        results[place] += contestant.race(tuning, reported=others or [tuning])
    return [record for of_heat in results for record in of_heat]


def _cases(
    problems: Sequence[str] | None, data: object, model: "mvn.Model | None", grid: Grid
) -> list[Cases]:
    names = _chosen("problems", problems, PROBLEMS)
    if data is None:
        if model is not None:
            raise ValueError("a model needs data of your own; the seeded problems bring theirs")
        return [cases for name in names for cases in known.seeded(name, grid)]
    # Whatever the type of a JAX array, a setting says in which precision it is raced.
    dataset = dataclasses.replace(mvn.prepare(data, model).finest(), home=None)
    if problems is None:
        names = ["gaps" if dataset.counts.missing_cells else "complete"]
    if model is None and ("complete" in names or "minibatch" in names):
        mvn.fit(dataset)  # for its error, if there is no maximum to race to
    return [cases for name in names for cases in known.of_data(name, dataset, model, grid)]


def _arenas(cases: Cases, rules: Rules) -> list[Arena]:
    arenas: list[Arena] = []
    for case in cases:
        has_same_data = arenas and case.data is arenas[0].case.data
        yardstick = arenas[0].yardstick if has_same_data else Yardstick.of(case)
        arenas.append(Arena.of(case, rules, yardstick))
    return arenas


def _usual_optimizers() -> Optimizers:
    return {
        "natural": mvn.natural_gradient,
        "lbfgs": optax.lbfgs(),
        "adam": functools.partial(optax.adam, eps=0.05),  # or its steps never shrink
        "sgd": optax.sgd,
    }


def _checked(optimizers: Optimizers) -> Optimizers:
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError('optimizers must be a dict such as {"adam": optax.adam}')
    for label, given in optimizers.items():
        made = given(0.1) if callable(given) else given
        if not hasattr(made, "update"):
            raise TypeError(
                f"the optimizer {label!r} must be an optax transformation, or a function from a "
                f"learning rate to one, but it gives {type(made).__name__}"
            )
    return {str(label): given for label, given in optimizers.items()}


def _grid(
    usual: Grid, widths: Sequence[int] | None, conditions: Sequence[float] | None, seeds: int | None
) -> Grid:
    columns = usual.widths if widths is None else _several("widths", widths)
    conditions = usual.conditions if conditions is None else _several("conditions", conditions)
    if min(conditions) < 1:
        raise ValueError(f"conditions must be at least 1, not {min(conditions)}")
    seeds = usual.seeds if seeds is None else _count("seeds", seeds)
    return Grid([_count("each of widths", d) for d in columns], conditions, seeds)


def _rules(
    usual: Rules,
    max_steps: int | None,
    batch_size: int,
    rates: Sequence[float] | None,
    gap: float | None,
) -> Rules:
    max_steps = usual.max_steps if max_steps is None else _count("max_steps", max_steps)
    batch_size = _count("batch_size", batch_size)
    if max_steps > _MOST_STEPS:
        raise ValueError(f"max_steps is limited to {_MOST_STEPS:,}, and is {max_steps:,}")
    if gap is not None and not _is_positive(gap):
        raise ValueError(f"gap must be a positive number of nats, not {gap!r}")
    rules = usual._replace(max_steps=max_steps, batch_size=batch_size, gap=gap and float(gap))
    if rates is None:
        return rules
    return rules._replace(rates=tuple(map(float, _several("rates", rates))), past_the_best=math.inf)


def _count(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _several(name: str, given: Sequence[float]) -> list[float]:
    """Positive numbers, each of them once."""
    values = np.ravel(given).tolist()
    if not values or not all(map(_is_positive, values)):
        raise ValueError(f"{name} must be a list of positive numbers, not {given!r}")
    return list(dict.fromkeys(values))


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _chosen(kind: str, given: Sequence[str] | None, choices: Sequence[str]) -> Sequence[str]:
    if given is None:
        return choices
    names = [given] if isinstance(given, str) else list(given)
    if not names or not set(names) <= set(choices):
        raise ValueError(f"{kind} must be some of {', '.join(choices)}; not {given!r}")
    return list(dict.fromkeys(names))
