"""`benchmark`: every optimizer, in each of the coordinates, on each case."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import optax

import mvn_jax as mvn
from mvn_jax._benchmark import problems as known
from mvn_jax._benchmark.coordinates import COORDINATES
from mvn_jax._benchmark.problems import PROBLEMS, Case, Grid
from mvn_jax._benchmark.report import Benchmark
from mvn_jax._benchmark.runs import Arena, Contestant
from mvn_jax._runtime.modes import plain_rules

_QUICK, _QUICK_STEPS = Grid((6,), (1e2, 1e8), 1), 1000
_USUAL, _USUAL_STEPS = Grid((16,), (1, 1e2, 1e4, 1e6, 1e8, 1e10, 1e12), 3), 5000


@plain_rules
def benchmark(
    optimizers: Mapping[str, Any] | None = None,
    problems: Sequence[str] | None = None,
    coordinates: Sequence[str] | None = None,
    data: Any = None,
    quick: bool = False,
    *,
    widths: Sequence[int] | None = None,
    conditions: Sequence[float] | None = None,
    seeds: int | None = None,
    max_steps: int | None = None,
) -> Benchmark:
    """Race optimizers to the maximum, from one start and to one stopping rule.

    Args:
        optimizers: From labels to optax transformations, or to functions from a learning rate to
            one, for which the best of twelve rates from 1e-6 to 1 is kept. By default the natural
            gradient, L-BFGS, Adam and gradient ascent.
        problems: Of "complete", "gaps", "factor", "regression" and "minibatch"; by default all.
        coordinates: Of "local", "log-cholesky", "softplus-cholesky" and "precision-cholesky"; by
            default all.
        data: Your own, as `fit` takes them. The problem is then "complete" or "gaps" by default.
        quick: A small grid, on which the fixed coordinates by default meet only complete rows in
            float64.
        widths, conditions, seeds: The numbers of columns, the condition numbers of the complete
            problem, and how many data sets to draw of each kind.
        max_steps: For each run; 5,000 by default, and 1,000 if `quick`.

    Returns:
        A `Benchmark`, which prints as a table. A run that fails is kept, with its status.
    """
    from tqdm import tqdm  # not loaded before it is needed

    optimizers = _checked(_usual_optimizers() if optimizers is None else optimizers)
    usual, usual_steps = (_QUICK, _QUICK_STEPS) if quick else (_USUAL, _USUAL_STEPS)
    grid = Grid(widths or usual.widths, conditions or usual.conditions, seeds or usual.seeds)
    max_steps = usual_steps if max_steps is None else max_steps
    if min(*grid.widths, *grid.conditions, grid.seeds, max_steps) < 1:
        raise ValueError("widths, conditions, seeds and max_steps must be at least 1")
    contestants = {
        (label, name): Contestant(optimizer, name)
        for name in _chosen("coordinates", coordinates, COORDINATES)
        for label, optimizer in optimizers.items()
    }

    def entries(case: Case) -> list[tuple[str, str]]:
        is_main = case.setting.dtype == "float64" and case.setting.problem == "complete"
        everywhere = not quick or coordinates is not None or is_main
        return [entry for entry in contestants if everywhere or entry[1] == "local"]

    cases, records = _cases(problems, data, grid), []
    total, pause = sum(len(entries(case)) for case in cases), 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=total, desc="benchmark", unit="run", mininterval=pause) as progress:
        for case in cases:
            arena = Arena.of(case, max_steps)
            for label, name in entries(case):
                names = {"optimizer": label, "coordinates": name, **case.setting._asdict()}
                records.append(names | contestants[label, name].run(arena))
                progress.update()
    return Benchmark(records)


def _usual_optimizers() -> dict[str, Any]:
    return {
        "natural": mvn.natural_gradient,
        "lbfgs": optax.lbfgs(),
        "adam": functools.partial(optax.adam, eps=0.05),  # or its steps never shrink
        "sgd": optax.sgd,
    }


def _checked(optimizers: Any) -> dict[str, Any]:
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


def _chosen(kind: str, given: Sequence[str] | None, choices: Sequence[str]) -> Sequence[str]:
    names = choices if given is None else [given] if isinstance(given, str) else list(given)
    if not names or not set(names) <= set(choices):
        raise ValueError(f"{kind} must be some of {', '.join(choices)}; not {given!r}")
    return list(dict.fromkeys(names))


def _cases(problems: Sequence[str] | None, data: Any, grid: Grid) -> list[Case]:
    names = _chosen("problems", problems, PROBLEMS)
    if data is None:
        return [case for name in names for case in known.seeded(name, grid)]
    dataset = mvn.prepare(data)
    if problems is None:
        names = ["gaps" if dataset.counts.missing_cells else "complete"]
    if "complete" in names or "minibatch" in names:
        mvn.fit(dataset)  # for its error, if there is no maximum to race to
    return [case for name in names for case in known.of_data(name, dataset)]
