"""Compare optimizers on the multivariate normal likelihood. Writes tables, JSON and plots."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import mvn_jax as mvn
from benchmarks import data, harness
from benchmarks.convergence import baseline, grid, methods, report, scaling
from mvn_jax._cli.arguments import names
from mvn_jax._cli.commands import to_json
from mvn_jax._extras import require


class Plan(NamedTuple):
    widths: tuple[int, ...]
    conditions: tuple[float, ...]
    seeds: int
    max_steps: int
    baseline_rows: int
    largest_n: int


PLANS = {
    "smoke": Plan((2,), (1, 1e12), 1, 50, 300, 1000),
    "quick": Plan((2, 32), (1, 1e4, 1e8, 1e12), 3, 2000, 10**6, 10**6),
    "full": Plan((2, 8, 64, 512), (1, 1e4, 1e8, 1e12), 3, 1000, 10**6, 10**7),
}


def main(argv: list[str] | None = None) -> None:
    parser = harness.options(__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="the large grid, to d = 512: hours on two cores")
    add("--data", metavar="FILE", help="your own rows instead of the grid; they must be complete")
    add("--exclude", type=names, default=(), metavar="A,B", help="columns of --data to leave out")
    add(
        "--optimizer",
        action="append",
        metavar="NAME[:KEY=VALUE,...]",
        help=f"repeat for several; default: {', '.join(methods.DEFAULT)}",
    )
    add("--widths", type=int, nargs="+", metavar="D", help="other numbers of columns for the grid")
    add("--output", type=Path, default=Path("benchmark-results"), metavar="FOLDER")
    options = parser.parse_args(argv)
    plan = PLANS["smoke" if options.smoke else "full" if options.full else "quick"]
    try:
        require("matplotlib", "plot")
        chosen = [methods.Method.named(text) for text in options.optimizer or methods.DEFAULT]
        rows = read_rows(options.data, options.exclude) if options.data else None
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    with jax.enable_x64(True):
        measure(
            plan._replace(widths=options.widths or plan.widths),
            chosen,
            rows,
            options.full,
            options.output,
        )


def read_rows(path: str, exclude: tuple[str, ...]) -> np.ndarray:
    table = mvn.read(path, exclude=exclude)
    rows = np.concatenate(
        [np.empty((0, len(table.columns))), *(chunk.values for chunk in table.pieces())]
    )
    mvn.closed_form(rows)  # the gap is measured against it, so it has to exist
    return rows[~np.isnan(rows).all(axis=1)]


def measure(
    plan: Plan, chosen: list[methods.Method], rows: np.ndarray | None, full: bool, folder: Path
) -> None:
    cells = (
        grid.cells(plan.widths, plan.conditions, plan.seeds)
        if rows is None
        else grid.cells(rows.shape[1:], [None], 1)
    )
    runs = list(
        tqdm(
            grid.run_grid(cells, chosen, plan.max_steps, rows),
            "grid",
            len(cells) * len(chosen),
            disable=None,
        )
    )
    report.plot_gaps(runs, folder / "gap.png")
    results: dict[str, Any] = {"machine": harness.machine()}
    results["runs"] = [dataclasses.asdict(run) for run in runs]

    if rows is None:
        sizes = [10**power for power in range(2, len(str(plan.largest_n)))]
        shapes = [(n, 16) for n in sizes] + [
            (max(100, plan.largest_n // 100), d)
            for d in (2, 8, 32, 128, 512)
            if 1000 * d <= plan.largest_n * 2
        ]
        times = [scaling.fit_time(*shape) for shape in tqdm(shapes, "sizes", disable=None)]
        results |= {"times": times, "errors": scaling.statistical_error(sizes[:4], 10 * plan.seeds)}
        report.plot_steps(runs, plan.max_steps, folder / "steps.png")
        report.plot_times(times[: len(sizes)], times[len(sizes) :], folder / "time.png")
        report.plot_errors(results["errors"], folder / "error.png")
        rows = data.sample(plan.baseline_rows, 16, 100)
    with tqdm(desc="baseline", total=1, disable=None) as bar:
        race = baseline.against_baseline(rows, with_adam=full)
        bar.update()
    results["baseline"] = [
        entry | {"times ours": entry["seconds"] / race[0]["seconds"]} for entry in race
    ]

    shape = f"{len(rows):,} x {rows.shape[1]}"
    sections = {
        "Steps to the default tolerance": report.grid_table(runs),
        "Seconds of compilation": report.compile_table(runs),
        f"To a gap of {baseline.GAP_PER_ROW} per row on {shape}": report.markdown(
            results["baseline"]
        ),
    }
    text = "\n\n".join(
        [harness.machine(), *(f"## {title}\n\n{table}" for title, table in sections.items())]
    )
    (folder / "results.md").write_text(text + "\n")
    (folder / "results.json").write_text(to_json(results))
    print(f"{text}\n\nTables, JSON and plots are in {folder}")


if __name__ == "__main__":
    main()
