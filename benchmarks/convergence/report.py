"""The tables and plots."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.convergence.grid import DTYPES, STARTS, Run
from mvn_jax._display.plots import new_figure, plain


def grouped(runs: Sequence[Run], key: Callable[[Run], Any]) -> dict[Any, list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def markdown(records: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    rows = [
        list(records[0]),
        ["---"] * len(records[0]),
        *(map(cell, record.values()) for record in records),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def grid_table(runs: Sequence[Run]) -> str:
    """The median steps and milliseconds over the seeds, and every failure by its status."""

    def outcome(seeds: list[Run]) -> str:
        good = [run for run in seeds if run.status == "converged"]
        failures = collections.Counter(run.status for run in seeds if run.status != "converged")
        parts = [f"FAILED {count}/{len(seeds)}: {status}" for status, count in failures.items()]
        if good:
            steps, seconds = np.median([(run.steps, run.seconds) for run in good], axis=0)
            rate = "" if good[0].rate is None else f", rate {good[0].rate:g}"
            parts.insert(0, f"{steps:.0f} ({1e3 * seconds:.3g} ms{rate})")
        return "; ".join(parts)

    return markdown(
        [
            {
                "d": d,
                "dtype": dtype,
                "condition": "data" if condition is None else f"{condition:.0e}",
                "start": start,
            }
            | {
                method: outcome(seeds)
                for method, seeds in grouped(group, lambda run: run.method).items()
            }
            for (d, dtype, condition, start), group in grouped(
                runs, lambda run: run.cell[:-1]
            ).items()
        ]
    )


def compile_table(runs: Sequence[Run]) -> str:
    shapes = grouped([run for run in runs if run.compile_seconds], lambda run: run.cell[:2])
    return markdown(
        [
            {"d": d, "dtype": dtype} | {run.method: run.compile_seconds for run in group}
            for (d, dtype), group in shapes.items()
        ]
    )


def _middle(values: set[Any]) -> Any:
    return sorted(values)[len(values) // 2]


def plot_gaps(runs: Sequence[Run], path: Path) -> None:
    d, condition = (
        _middle({run.cell.d for run in runs}),
        _middle({run.cell.condition for run in runs}),
    )
    figure = new_figure(10, 4)
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for run in runs:
        if run.cell == (d, "float64", condition, "near", 0):
            gaps, steps = np.maximum(run.gaps, 1e-10), np.arange(len(run.gaps))
            label = plain(run.method) + (
                "" if run.status == "converged" else f" (failed: {run.status})"
            )
            style = {"marker": "o", "markersize": 3} if len(gaps) < 50 else {}
            by_steps.semilogy(steps, gaps, label=label, **style)
            by_time.loglog(run.seconds * (steps + 1) / len(steps), gaps, **style)
    by_steps.set_xscale("symlog", linthresh=1, linscale=0.3)
    by_steps.set(
        xlabel="step", ylabel="gap to the closed form, n KL (cut at 1e-10)", xlim=(0, None)
    )
    by_time.set(xlabel="seconds, warm (shared evenly among steps)")
    figure.legend(loc="outside lower center", ncols=4)
    figure.suptitle(
        f"d = {d}, float64" + ("" if condition is None else f", condition number {condition:.0e}")
    )
    _save(figure, path)


def plot_steps(runs: Sequence[Run], max_steps: int, path: Path) -> None:
    d = max(run.cell.d for run in runs)
    figure = new_figure(10, 6.5)
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for row, dtype in zip(panels, DTYPES, strict=True):
        for axes, start in zip(row, STARTS, strict=True):
            chosen = [
                run
                for run in runs
                if (run.cell.d, run.cell.dtype, run.cell.start) == (d, dtype, start)
            ]
            for index, (method, own) in enumerate(grouped(chosen, lambda run: run.method).items()):
                conditions = grouped(own, lambda run: run.cell.condition)
                steps = [
                    np.median([run.steps for run in seeds if run.status == "converged"] or [np.nan])
                    for seeds in conditions.values()
                ]
                axes.loglog(list(conditions), steps, "o-", color=f"C{index}", label=plain(method))
                failed = [run.cell.condition for run in own if run.status != "converged"]
                axes.plot(
                    failed, [max_steps * 1.3 ** (index + 1)] * len(failed), "x", color=f"C{index}"
                )
            axes.set(title=f"{dtype}, {start} start")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"Steps to the default tolerance at d = {d}; a cross marks a failure")
    figure.supxlabel("condition number")
    figure.supylabel("steps")
    _save(figure, path)


def plot_times(by_n: list[dict[str, float]], by_d: list[dict[str, float]], path: Path) -> None:
    figure = new_figure(10, 4)
    for axes, records, (varied, fixed) in zip(
        figure.subplots(1, 2, sharey=True), (by_n, by_d), ("nd", "dn"), strict=True
    ):
        axes.loglog(
            [r[varied] for r in records], [r["seconds"] for r in records], "o-", label="warm fit"
        )
        compiled = [r for r in records if r["compile seconds"] > 0.1]
        if compiled:
            axes.plot(
                [r[varied] for r in compiled],
                [r["compile seconds"] for r in compiled],
                "s",
                label="compilation, once per d",
            )
        axes.set(
            xlabel=varied, ylabel="seconds", title=f"Default fit, {fixed} = {records[0][fixed]:,}"
        )
        axes.legend()
    _save(figure, path)


def plot_errors(records: list[dict[str, float]], path: Path) -> None:
    figure = new_figure(6, 4)
    axes, sizes = figure.subplots(), [record["n"] for record in records]
    for index, name in enumerate(("mean", "cov")):
        axes.loglog(sizes, [record[name] for record in records], "o", color=f"C{index}", label=name)
        axes.loglog(
            sizes,
            [record[f"{name}, theory"] for record in records],
            color=f"C{index}",
            linewidth=1,
            label=f"{name}, theory: 1/sqrt(n)",
        )
    axes.set(
        xlabel="n",
        ylabel="root mean square error, whitened",
        title="Statistical error of the estimates",
    )
    axes.legend()
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path)
