"""The results of a benchmark: records, a table, JSON and plots."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mvn_jax._benchmark.coordinates import COORDINATES
from mvn_jax._benchmark.runs import FINISHED, NOT_APPLICABLE
from mvn_jax._display.plots import new_figure, plain
from mvn_jax._display.tables import table
from mvn_jax.files import atomic_write, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]

_ROW = ("problem", "d", "dtype", "condition", "start", "coordinates")
_STYLES = dict(zip(COORDINATES, ("-", "--", ":", "-."), strict=True))
_SMALLEST_GAP = 1e-9  # that is drawn; below it the histories show rounding
_USUAL_CONDITION = 100


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """What `benchmark` returns. It prints as a table.

    Each of `records` is a dict for one run. It names the run by `optimizer`, `coordinates`,
    `problem`, `d`, `dtype`, `condition`, `start` and `seed`, and has its `status`, `steps`,
    `rows_seen`, warm `seconds`, `compile_seconds`, `learning_rate`, `history`, any `error`, and
    its `gap`: the nats by which its last log-likelihood is below the maximum.
    """

    records: list[Record]

    def __repr__(self) -> str:
        labels = list(_grouped(self.records, "optimizer"))
        lines = [[*_ROW, *labels]]
        for (problem, d, dtype, condition, *rest), row in _grouped(self.records, *_ROW).items():
            cells = [_outcome(seeds) for seeds in _grouped(row, "optimizer").values()]
            lines.append(
                [problem, d, dtype, f"{condition:.0e}" if condition else "", *rest, *cells]
            )
        errors = {f"{r['optimizer']}: {r['error']}": 0 for r in self.records if r["error"]}
        heading = "Steps to the default tolerance (time, learning rate), as medians over the seeds"
        return "\n\n".join([heading, table(lines, left=len(lines[0])), *errors])

    def to_json(self) -> str:
        return to_json({"records": self.records})

    def plot(self, panel: str | None = None) -> "Figure":
        """A matplotlib figure of all `panels`, or of one."""
        panels = self._panels()
        if panel is not None and panel not in panels:
            raise ValueError(f"there is no panel {panel!r}, only {', '.join(panels)}")
        names = [panel] if panel else list(panels)
        across = min(len(names), 3)
        down = -(-len(names) // across)
        figure = new_figure(5.2 * across + 2, 3.9 * down)
        labels = list(_grouped(self.records, "optimizer"))
        colours = {label: f"C{index}" for index, label in enumerate(labels)}
        for place, name in enumerate(names):
            axes = figure.add_subplot(down, across, place + 1)
            records, draw = panels[name]
            for (label, coordinates), own in _grouped(records, "optimizer", "coordinates").items():
                draw(axes, own, color=colours[label], linestyle=_STYLES[coordinates])
            axes.grid(alpha=0.3)
        used = _grouped([r for name in names for r in panels[name][0]], "coordinates")
        keys: list[Any] = [{"color": colour} for colour in colours.values()]
        keys += [{"color": "black", "linestyle": _STYLES[name]} for name in used]
        lines = [axes.plot([], [], **key)[0] for key in keys]
        figure.legend(lines, [*map(plain, labels), *used], loc="outside right center")
        return figure

    @property
    def panels(self) -> list[str]:
        """One for each problem, and for the complete one also "conditioning" and "float32"."""
        return list(self._panels())

    def save(self, folder: str | os.PathLike[str], plots: bool = True) -> None:
        """Write results.txt, results.json and a PNG file for each panel."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in [("results.txt", str(self)), ("results.json", self.to_json())]:
            with atomic_write(Path(folder, name)) as scratch:
                Path(scratch).write_text(text + "\n", encoding="utf-8")
        for panel in self.panels if plots else ():
            with atomic_write(Path(folder, f"{panel}.png")) as scratch:
                self.plot(panel).savefig(scratch)

    def _panels(self) -> dict[str, tuple[list[Record], Callable[..., None]]]:
        panels: dict[str, Any] = {}
        for problem, records in _grouped(self.records, "problem").items():
            records = _only(records, d=max(r["d"] for r in records), start="near")
            records = [r for r in records if r["history"]]
            conditions = {r["condition"] for r in records}
            usual = min(
                conditions, key=lambda c: abs(np.log((c or 1) / _USUAL_CONDITION)), default=0
            )
            panels[problem] = _only(records, dtype="float64", condition=usual, seed=0), _draw_gaps
            if len(conditions) > 1:
                panels["conditioning"] = _only(records, dtype="float64"), _draw_steps
                panels["float32"] = _only(records, dtype="float32"), _draw_last_gaps
        return panels


def _grouped(records: Iterable[Record], *names: str) -> dict[Any, list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        key = tuple(record[name] for name in names)
        groups[key if len(key) > 1 else key[0]].append(record)
    return groups


def _only(records: Iterable[Record], **wanted: Any) -> list[Record]:
    return [record for record in records if wanted.items() <= record.items()]


def _median(records: Sequence[Record], name: str) -> float:
    return float(np.median([record[name] for record in records] or [np.nan]))


def _outcome(seeds: list[Record]) -> str:
    parts = []
    for status, runs in _grouped(seeds, "status").items():
        rate = "" if runs[0]["learning_rate"] is None else f", {runs[0]['learning_rate']:g}"
        cost, gap = f"({1e3 * _median(runs, 'seconds'):.3g} ms{rate})", _median(runs, "gap")
        if status == "converged":
            text = f"{_median(runs, 'steps'):.0f} {cost}"
        elif status == FINISHED:
            text = f"gap {gap:.3g} after {_median(runs, 'rows_seen'):,.0f} rows {cost}"
        else:
            text = status if status in (NOT_APPLICABLE, "error") else f"{status}, gap {gap:.1e}"
        parts.append(text + f" [{len(runs)}/{len(seeds)}]" * (len(runs) < len(seeds)))
    return "; ".join(parts)


def _draw_gaps(axes: Any, records: list[Record], **style: Any) -> None:
    (record,) = records
    across = "rows_seen" if record["problem"] == "minibatch" else "steps"
    places, gaps = record["history"][across], np.maximum(record["history"]["gap"], _SMALLEST_GAP)
    axes.semilogy(places, gaps, **style)
    if record["status"] not in ("converged", FINISHED):
        axes.plot(places[-1], gaps[-1], "x", color=style["color"])
    axes.set_xscale("symlog", linthresh=1 if across == "steps" else 100, linscale=0.3)
    axes.set(xlabel=across.replace("_", " "), ylabel="nats below the maximum")
    axes.set_xlim(left=0, auto=None)
    axes.set_title(f"{record['problem']}, d = {record['d']} (x: not converged)")


def _draw_steps(axes: Any, records: list[Record], **style: Any) -> None:
    conditions = _grouped(records, "condition")
    steps = [_median(_only(seeds, status="converged"), "steps") for seeds in conditions.values()]
    axes.loglog(list(conditions), steps, marker="o", markersize=4, **style)
    axes.set(xlabel="condition number", ylabel="steps", title="float64: runs that converged")


def _draw_last_gaps(axes: Any, records: list[Record], **style: Any) -> None:
    conditions = _grouped(records, "condition")
    gaps = [max(_median(seeds, "gap"), _SMALLEST_GAP) for seeds in conditions.values()]
    axes.loglog(list(conditions), gaps, marker="o", markersize=4, **style)
    axes.set(xlabel="condition number", ylabel="nats below the maximum")
    axes.set_title("float32: where the runs end")
