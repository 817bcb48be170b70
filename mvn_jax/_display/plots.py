"""Pictures of fits. They need the `plot` extra, and no display."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

import mvn_jax as mvn
from mvn_jax._display.tables import column_names
from mvn_jax._io.text import printable
from mvn_jax._results import Fit, Report
from mvn_jax._runtime.extras import require
from mvn_jax._solve.progress import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_POINTS = 3000
_MOST_COLUMNS = 1000  # among which the most correlated pair is drawn


def plot_convergence(fits: Mapping[str, Fit]) -> "Figure":
    """Draw fits of the same data, made with `history=True`, step by step.

    One panel has the log-likelihood's distance to the best value of any of them, and the other
    the gradient norm. Save the matplotlib figure with `.savefig(path)`.
    """
    if not fits:
        raise ValueError("there is nothing to plot: give a dict from labels to fits")
    histories = {}
    for label, fit in fits.items():
        if fit.history is None:
            raise ValueError(f"the fit {label!r} has no history: call fit(..., history=True)")
        histories[str(label) if fit.converged else f"{label} (not converged)"] = fit.history
    figure = new_figure(10, 4)
    gaps, gradients = figure.subplots(1, 2)
    best = np.nanmax(np.concatenate([history.log_likelihood for history in histories.values()]))
    for history in histories.values():
        values = np.asarray(history.log_likelihood)
        last_digit = np.spacing(np.abs(best)).astype(values.dtype)  # zero has no logarithm
        _draw_steps(gaps, np.maximum(best - values, last_digit))
    gaps.set(title="Log-likelihood below the best", ylabel="nats")
    _draw_gradients(gradients, histories)
    return figure


def plot_verification(fit: Fit, report: Report, data: object = None) -> "Figure":
    """Draw the convergence, the Hessian's spectrum, and the fitted ellipses over some of `data`."""
    rows = None if data is None else _some_rows(data, fit.width)
    figure = new_figure(14, 4.4)
    convergence, spectrum, scatter = figure.subplots(1, 3)
    histories = {} if fit.history is None else {"fit": fit.history}
    if report.literal is not None:
        histories["literal formula, on the rows"] = report.literal.history
    _draw_gradients(convergence, histories)
    _draw_spectrum(spectrum, report)
    names = [plain(name) for name in column_names(fit.columns, fit.width)]
    mean = np.atleast_2d(fit.mean).mean(axis=0)
    if len(names) == 1:
        _draw_density(scatter, rows, mean[0], float(np.mean(fit.sd)), names[0])
    else:
        _draw_ellipses(scatter, rows, mean, fit, names)
    figure.suptitle(f"Verdict: {report.verdict}")
    return figure


def _some_rows(data: object, d: int) -> np.ndarray | None:
    dataset = data if isinstance(data, mvn.Dataset) else mvn.prepare(data)
    if dataset.sample is None:
        return None
    return dataset.sample.values[:, -d:]  # any covariates come first


def new_figure(width: float, height: float) -> "Figure":
    return require("matplotlib.figure", "plot").Figure(
        (width, height), dpi=110, layout="constrained"
    )


def plain(text: str) -> str:
    """Text that matplotlib shows as it is, and not as mathematics."""
    return printable(text).replace("$", r"\$")


def _draw_steps(axes: "Axes", values: np.ndarray) -> "Line2D":
    (line,) = axes.semilogy(values, marker="o" if len(values) < 40 else None, markersize=3)
    axes.set(xlabel="step")
    axes.grid(alpha=0.3)
    if len(values) > 100:
        axes.set_xscale("symlog", linthresh=10)
    elif axes.get_xscale() == "linear":
        axes.locator_params(axis="x", integer=True)
    axes.set_xlim(left=0, auto=None)
    return line


def _draw_gradients(axes: "Axes", histories: Mapping[str, History]) -> None:
    lines = []
    for history in histories.values():
        norms = np.asarray(history.gradient_norm)
        lines.append(_draw_steps(axes, np.maximum(norms, np.finfo(norms.dtype).eps / 2)))
    axes.set(title="Gradient per row", ylabel="largest entry, in local coordinates")
    axes.legend(lines, [plain(label) for label in histories])


def _draw_spectrum(axes: "Axes", report: Report) -> None:
    values = report.hessian_eigenvalues
    if values is None:
        axes.plot(["lowest", "highest"], [report.hessian_min, report.hessian_max], "o")
    else:
        axes.plot(np.arange(1, len(values) + 1), values, "o", markersize=3)
        axes.set(xlabel="rank")
        axes.locator_params(axis="x", integer=True)
    axes.axhline(0, color="black", linewidth=1)
    axes.set(title="Hessian eigenvalues: all below 0 at a maximum", ylabel="per row")
    axes.grid(alpha=0.3)


def _draw_density(axes: "Axes", rows: np.ndarray | None, mean: float, sd: float, name: str) -> None:
    if rows is not None:
        axes.hist(rows[:, 0], bins=30, density=True, alpha=0.5)
    z = np.linspace(-4, 4, 200)
    axes.plot(mean + sd * z, np.exp(-(z**2) / 2) / (sd * np.sqrt(2 * np.pi)), color="C3")
    axes.set(title="Data and fitted density", xlabel=name)


def _draw_ellipses(
    axes: "Axes", rows: np.ndarray | None, mean: np.ndarray, fit: Fit, names: list[str]
) -> None:
    first = fit.gaussian.marginal(range(min(len(names), _MOST_COLUMNS)))
    cov = np.reshape(first.cov, (-1, first.width, first.width)).mean(axis=0)
    sd = np.sqrt(np.diag(cov))
    corr = cov / np.outer(sd, sd)
    strength = np.where(np.tri(len(corr), dtype=bool), -1, np.abs(corr))
    pair = np.array(np.unravel_index(strength.argmax(), strength.shape))
    if rows is not None:
        stride = 1 + len(rows) // _MOST_POINTS
        across, up = rows[::stride, pair].T
        axes.plot(across, up, ".", markersize=4, alpha=0.4)
    angle = np.linspace(0, 2 * np.pi, 200)
    spreads, directions = np.linalg.eigh(corr[np.ix_(pair, pair)])
    outline = (directions * np.sqrt(np.abs(spreads))) @ [np.cos(angle), np.sin(angle)]
    outline *= sd[pair, None]
    for share, style in [(0.5, "-"), (0.95, "--")]:
        radius = np.sqrt(-2 * np.log(1 - share))
        across, up = mean[pair, None] + radius * outline
        axes.plot(across, up, style, color="C3", label=f"{share:.0%}")
    axes.set(
        title="Most correlated pair, with fitted ellipses",
        xlabel=names[pair[0]],
        ylabel=names[pair[1]],
    )
    axes.legend()
