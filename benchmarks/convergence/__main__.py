"""Compare optimizers on complete rows, and `fit` with a plain loop. Writes tables, JSON and plots.

The comparison is `mvn.benchmark`; `mvn-jax benchmark` has its other problems and coordinates.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.convergence import baseline, scaling
from mvn_jax._cli.arguments import OPTIMIZERS, names
from mvn_jax._cli.choices import tunable_optimizer


class Plan(NamedTuple):
    widths: tuple[int, ...]
    conditions: tuple[float, ...]
    seeds: int
    max_steps: int
    baseline_rows: int
    largest_n: int


PLANS = {
    "smoke": Plan((2,), (1, 1e12), 1, 50, 300, 1000),
    "usual": Plan((2, 32), (1, 1e4, 1e8, 1e12), 3, 2000, 10**6, 10**6),
    "full": Plan((2, 8, 64, 512), (1, 1e4, 1e8, 1e12), 3, 1000, 10**6, 10**7),
}


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="the large grid, to d = 512: hours on two cores")
    add("--data", metavar="FILE", help="your own rows instead of the grid; they must be complete")
    add("--exclude", type=names, default=(), metavar="A,B", help="columns of --data to leave out")
    add("--optimizer", action="append", default=[], metavar="NAME", help=OPTIMIZERS)
    add("--widths", type=int, nargs="+", metavar="D", help="other numbers of columns for the grid")
    add("--output", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    options = parser.parse_args(argv)
    plan = PLANS["smoke" if options.smoke else "full" if options.full else "usual"]
    try:
        mvn.files.picture_formats()  # raises without matplotlib
        optimizers = {text: tunable_optimizer(text) for text in options.optimizer}
        rows = read_rows(options.data, options.exclude) if options.data else None
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    result = mvn.benchmark(
        optimizers or None,
        ["complete"],
        ["local"],
        rows,
        widths=options.widths or plan.widths,
        conditions=plan.conditions,
        seeds=plan.seeds,
        max_steps=plan.max_steps,
    )
    with jax.enable_x64(True):
        report(result, plan, rows, options.full, options.output)


def read_rows(path: str, exclude: tuple[str, ...]) -> np.ndarray:
    table = mvn.read(path, exclude=exclude)
    rows = np.concatenate(
        [np.empty((0, len(table.columns))), *(chunk.values for chunk in table.pieces())]
    )
    mvn.closed_form(rows)  # the gap is measured against it, so it has to exist
    return rows[~np.isnan(rows).all(axis=1)]


def report(
    result: mvn.Benchmark, plan: Plan, rows: np.ndarray | None, full: bool, folder: Path
) -> None:
    result.plot("complete").savefig(folder / "gap.png")
    facts: dict[str, Any] = {"machine": harness.machine(), "records": result.records}
    if rows is None:
        result.plot("conditioning", "steps").savefig(folder / "steps.png")
        facts |= scaling.measure(plan.largest_n, 10 * plan.seeds, folder)
        rows = data.sample(plan.baseline_rows, 16, 100)
    with tqdm(desc="baseline", total=1, disable=None) as bar:
        race = baseline.against_baseline(rows, with_adam=full)
        bar.update()
    facts["baseline"] = [run | {"times ours": run["seconds"] / race[0]["seconds"]} for run in race]

    title = f"To a gap of {baseline.GAP_PER_ROW} per row on {len(rows):,} x {rows.shape[1]}"
    parts = [harness.machine(), f"```text\n{result}\n```", title, _markdown(facts["baseline"])]
    (folder / "results.md").write_text("\n\n".join(parts) + "\n")
    (folder / "results.json").write_text(mvn.files.to_json(facts))
    print(*parts, f"Tables, JSON and plots are in {folder}", sep="\n\n")


def _markdown(records: list[dict[str, Any]]) -> str:
    cells = [
        [f"{value:.3g}" if isinstance(value, float) else str(value) for value in record.values()]
        for record in records
    ]
    rows = [list(records[0]), ["---"] * len(records[0]), *cells]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    main()
