"""How the default fit's time and statistical error change with the size of the data."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

import mvn_jax as mvn
from benchmarks import data
from benchmarks.harness import best_seconds, timed
from mvn_jax._display.plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ERROR_COLUMNS = 4


def measure(largest_n: int, repeats: int, folder: Path) -> dict[str, list[dict[str, float]]]:
    sizes = [10**power for power in range(2, len(str(largest_n)))]
    widths = [d for d in (2, 8, 32, 128, 512) if 1000 * d <= 2 * largest_n]
    by_n = [fit_time(n, 16) for n in tqdm(sizes, "rows", disable=None)]
    by_d = [fit_time(max(100, largest_n // 100), d) for d in tqdm(widths, "columns", disable=None)]
    errors = statistical_error(sizes[:4], repeats)
    plot_times(by_n, by_d, folder / "time.png")
    plot_errors(errors, folder / "error.png")
    return {"times": by_n + by_d, "errors": errors}


def fit_time(n: int, d: int) -> dict[str, float]:
    call = functools.partial(mvn.fit, data.sample(n, d, 100))
    first = timed(call)[0]
    warm = best_seconds(call, 0.1)
    return {"n": n, "d": d, "seconds": warm, "compile seconds": max(0.0, first - warm)}


def statistical_error(sizes: Sequence[int], repeats: int) -> list[dict[str, float]]:
    """Root mean square errors in whitened units, beside their large-sample values."""
    d, results = ERROR_COLUMNS, []
    for n in sizes:
        errors = []
        for seed in range(repeats):
            fit = mvn.fit(data.sample(n, d, 100, seed))
            whitener = np.linalg.inv(data.scale_tril(d, 100, seed))
            errors.append(
                [
                    np.mean((whitener @ (fit.mean - 1)) ** 2),
                    np.mean((whitener @ fit.cov @ whitener.T - np.eye(d)) ** 2),
                ]
            )
        mean, cov = np.sqrt(np.mean(errors, axis=0))
        results.append(
            {
                "n": n,
                "mean": mean,
                "mean, theory": n**-0.5,
                "cov": cov,
                "cov, theory": np.sqrt((1 + 1 / d) / n),
            }
        )
    return results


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


def _save(figure: "Figure", path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path)
