"""Records as figures. A curve is the median over the seeds, and its band their range."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mvn_jax._benchmark.coordinates import COORDINATES
from mvn_jax._benchmark.problems import USUAL_CONDITION
from mvn_jax._benchmark.records import (
    CONVERGED,
    FINISHED,
    SETTING,
    OverSeeds,
    Record,
    describe,
    grouped,
    has_run,
    only,
)
from mvn_jax._display.plots import new_figure, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("black", *(f"C{place}" for place in range(10)), "navy", "gold", "lime", "magenta")
_LINES = dict(zip(COORDINATES, ("-", "--", ":", "-."), strict=True))
_SMALLEST_GAP = 1e-9  # that is drawn; below it the histories show rounding
_GAP_LABEL = "nats below the maximum"
_CROSS = "not all converged"
_HEADROOM = 100  # times the gap at the start, above which a run that diverges leaves the figure


class Pen(NamedTuple):
    color: str
    linestyle: str = "-"


class Panel(NamedTuple):
    title: str
    records: list[Record]
    # Draws one optimizer in one of the coordinates, against a cost.
    draw: Callable[["Axes", list[Record], str, Pen], None]


def panels_of(records: Sequence[Record]) -> dict[str, Panel]:
    ran, panels = list(filter(has_run, records)), {}
    for problem, own in grouped(ran, "problem").items():
        widest = _preferring(only(own, d=max(record["d"] for record in own)), start="near")
        conditions = grouped(widest, "condition")
        usual = min(conditions, key=lambda each: abs(math.log((each or 1) / USUAL_CONDITION)))
        shown = _preferring(conditions[usual], dtype="float64")
        panels[problem] = Panel(describe(shown[0]), shown, _draw_gaps)
        if len(conditions) > 1:
            title = "the cost of reaching the target gap, in float64"
            panels["conditioning"] = Panel(title, only(widest, dtype="float64"), _draw_costs)
            title = "where the runs end in float32"
            panels["float32"] = Panel(title, only(widest, dtype="float32"), _draw_last_gaps)
    title = "performance profile over all problems and seeds"
    panels["profile"] = Panel(title, ran, functools.partial(_draw_profile, ran))
    return {name: panel for name, panel in panels.items() if panel.records}


def overview(panels: Sequence[Panel], labels: Sequence[str], cost: str) -> "Figure":
    """All panels in one figure, where the kind of a line tells its coordinates."""
    across = min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    figure, colours = new_figure(5.2 * across + 2, 3.9 * down), _colours(labels)
    for place, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, place + 1)
        for (label, name), own in grouped(panel.records, "optimizer", "coordinates").items():
            panel.draw(axes, own, cost, Pen(colours[label], _LINES[name]))
        axes.set_title(panel.title, fontsize="medium")
    used = grouped((record for panel in panels for record in panel.records), "coordinates")
    keys = [(label, Pen(colour)) for label, colour in colours.items()]
    return _finished(figure, keys + [(name, Pen("grey", _LINES[name])) for name in used])


def side_by_side(panel: Panel, labels: Sequence[str], cost: str) -> "Figure":
    """One panel, drawn once for each of the coordinates, on the same scales."""
    by_coordinates, colours = grouped(panel.records, "coordinates"), _colours(labels)
    figure = new_figure(4.2 * len(by_coordinates) + 2.4, 4.2)
    (row,) = figure.subplots(1, len(by_coordinates), sharex=True, sharey=True, squeeze=False)
    for axes, (name, records) in zip(row, by_coordinates.items(), strict=True):
        for label, own in grouped(records, "optimizer").items():
            panel.draw(axes, own, cost, Pen(colours[label]))
        axes.set_title(f"{name} coordinates", fontsize="medium")
        axes.label_outer()
    figure.suptitle(panel.title, fontsize="medium")
    return _finished(figure, [(label, Pen(colour)) for label, colour in colours.items()])


def _preferring(records: list[Record], **wanted: object) -> list[Record]:
    return only(records, **wanted) or records


def _colours(labels: Sequence[str]) -> dict[str, str]:
    return dict(zip(labels, itertools.cycle(_COLOURS)))


def _finished(figure: "Figure", keys: list[tuple[str, Pen]]) -> "Figure":
    from matplotlib.lines import Line2D

    for axes in figure.axes:
        axes.grid(alpha=0.3)
    lines = [Line2D([], [], **pen._asdict()) for _, pen in keys]
    labels = [plain(label) for label, _ in keys]
    if any(mark.get_label() == _CROSS for axes in figure.axes for mark in axes.collections):
        lines.append(Line2D([], [], color="grey", linestyle="", marker="x"))
        labels.append(_CROSS)
    figure.legend(lines, labels, loc="outside right center")
    return figure


def _draw_band(
    axes: "Axes", places: Sequence[float], spreads: np.ndarray, pen: Pen, marker: str = ""
) -> None:
    """`spreads` has the least, the median and the most in its rows."""
    least, median, most = spreads
    axes.plot(places, median, color=pen.color, linestyle=pen.linestyle, marker=marker, markersize=4)
    axes.fill_between(places, least, most, color=pen.color, alpha=0.15, linewidth=0)


def _draw_gaps(axes: "Axes", seeds: list[Record], cost: str, pen: Pen) -> None:
    """A run that has ended keeps its last gap, so the curve ends at the median of the table."""
    histories = [record["history"] for record in seeds]
    places = np.unique(np.concatenate([history[cost] for history in histories]))
    ceiling = _HEADROOM * max(history["gap"][0] for history in histories)
    curves = []
    for history in histories:
        gaps = np.fmax(np.fmin(history["gap"], ceiling), _SMALLEST_GAP)
        curves.append(np.exp(np.interp(places, history[cost], np.log(gaps))))
    spreads = np.quantile(curves, [0, 0.5, 1], axis=0)
    _draw_band(axes, places.tolist(), spreads, pen)
    if any(record["status"] not in (CONVERGED, FINISHED) for record in seeds):
        axes.scatter(places[-1], spreads[1, -1], marker="x", color=pen.color, label=_CROSS)
    axes.set(xlabel=cost, ylabel=_GAP_LABEL, yscale="log")
    if cost == "steps":  # they start at zero
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xlim(left=0, auto=None)
    else:
        axes.set_xscale("log")


def _draw_costs(axes: "Axes", records: list[Record], cost: str, pen: Pen) -> None:
    conditions, spreads = _by_condition(records, f"{cost}_to_gap")
    _draw_band(axes, conditions, spreads, pen, marker="o")
    axes.set(xlabel="condition number", xscale="log", yscale="log")
    axes.set_ylabel(f"{cost} to a gap of {records[0]['target_gap']:g} nats")


def _draw_last_gaps(axes: "Axes", records: list[Record], cost: str, pen: Pen) -> None:
    conditions, spreads = _by_condition(records, "gap")
    _draw_band(axes, conditions, np.maximum(spreads, _SMALLEST_GAP), pen, marker="o")
    axes.set(xlabel="condition number", ylabel=_GAP_LABEL, xscale="log", yscale="log")


def _by_condition(records: list[Record], name: str) -> tuple[list[float], np.ndarray]:
    """What is infinite becomes NaN, which leaves a hole in a curve."""
    groups = grouped(records, "condition")
    conditions = sorted(groups)
    spreads = np.array([OverSeeds.of(groups[condition], name) for condition in conditions]).T
    return conditions, np.where(np.isfinite(spreads), spreads, np.nan)


def _draw_profile(
    everyone: list[Record], axes: "Axes", own: list[Record], cost: str, pen: Pen
) -> None:
    """The profile of Dolan and Moré: the share of its runs within each ratio of the cheapest."""
    ratios = _ratios_to_cheapest(everyone, cost)
    widest = 2 * max((ratio for ratio in ratios.values() if ratio < math.inf), default=1)
    solved = sorted(ratios[id(record)] for record in own if ratios[id(record)] < math.inf)
    shares = np.arange(len(solved) + 1) / len(own)
    places, heights = [1, *solved, widest], [*shares, shares[-1]]
    axes.step(places, heights, where="post", color=pen.color, linestyle=pen.linestyle)
    axes.set(xscale="log", xlim=(1, widest), ylim=(-0.02, 1.02))
    axes.set(xlabel=f"{cost}, as a multiple of the cheapest run's")
    axes.set(ylabel="share of the runs that reach the target gap")


def _ratios_to_cheapest(records: list[Record], cost: str) -> dict[int, float]:
    """By the id of each record. Its rivals had the same setting and the same seed."""
    ratios = {id(record): math.inf for record in records}
    name = f"{cost}_to_gap"
    reached = [record for record in records if record[name] is not None]
    for rivals in grouped(reached, *SETTING, "seed").values():
        # No steps at all means that the start was close enough, and so for every rival.
        cheapest = min(record[name] for record in rivals)
        ratios |= {id(record): record[name] / cheapest if cheapest else 1.0 for record in rivals}
    return ratios
