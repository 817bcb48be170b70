"""The results of a benchmark: its records, and the tables, figures and files made of them."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mvn_jax._benchmark import figures, text
from mvn_jax._benchmark.records import COSTS, Record, grouped, only
from mvn_jax._runtime.extras import require
from mvn_jax.files import atomic_write, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OUTLINE_FONTS = {"pdf.fonttype": 42}  # journals refuse the Type 3 fonts of matplotlib's default


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """What `benchmark` returns. It prints as a table.

    Each of `records` is a dict for one run, with these keys:

    - `optimizer`, `coordinates`, `problem`, `d`, `dtype`, `condition`, `start` and `seed` name it.
    - `status` says how it ended, and `error` holds the message if the optimizer raised one.
    - `steps`, `evaluations` of the likelihood, `rows_seen` and warm `seconds` are its costs, and
      `gap` the nats by which it ended below the maximum. `history` has these five along the way.
    - `steps_to_gap`, `evaluations_to_gap` and `seconds_to_gap` are the costs of first reaching
      `target_gap`. They are None if the run never did.
    - `learning_rate`, `rate_decays` and `rate_at_edge` describe a tuned rate.
    - `compile_seconds` is the time of a first call that takes no step.
    """

    records: list[Record]

    def __repr__(self) -> str:
        return text.as_table(self.records)

    def to_json(self) -> str:
        return to_json({"records": self.records})

    def select(self, **wanted: object) -> "Benchmark":
        """The runs with these values, as in `select(start="far", coordinates="local")`."""
        if not (records := only(self.records, **wanted)):
            raise ValueError(f"there is no run with {wanted}")
        return Benchmark(records)

    @property
    def panels(self) -> list[str]:
        """One for each problem; "conditioning" and "float32" for the complete one; "profile"."""
        return list(figures.panels_of(self.records))

    def plot(self, panel: str | None = None, against: str = "evaluations") -> "Figure":
        """A matplotlib figure of all `panels` or of one, against steps, evaluations or seconds."""
        _check_cost(against)
        panels, labels = figures.panels_of(self.records), list(grouped(self.records, "optimizer"))
        if not panels:
            raise ValueError("there is nothing to plot, as no optimizer ran")
        if panel is None:
            return figures.overview(list(panels.values()), labels, against)
        if panel not in panels:
            raise ValueError(f"there is no panel {panel!r}, only {', '.join(panels)}")
        return figures.side_by_side(panels[panel], labels, against)

    def save(
        self, folder: str | os.PathLike[str], plots: bool = True, against: str = "evaluations"
    ) -> None:
        """Write results.txt, .json and .csv, histories.csv, and each panel as PNG and as PDF."""
        _check_cost(against)
        pictures = {panel: self.plot(panel, against) for panel in self.panels if plots}
        contents = {
            "results.txt": f"{self}\n",
            "results.json": f"{self.to_json()}\n",
            "results.csv": text.runs_as_csv(self.records),
            "histories.csv": text.histories_as_csv(self.records),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with atomic_write(Path(folder, name)) as scratch:
                scratch.write_text(content, encoding="utf-8")
        for panel, figure in pictures.items():
            for name in (f"{panel}.png", f"{panel}.pdf"):
                fonts = require("matplotlib", "plot").rc_context(_OUTLINE_FONTS)
                with atomic_write(Path(folder, name)) as scratch, fonts:
                    figure.savefig(scratch)


def _check_cost(against: str) -> None:
    if against not in COSTS:
        raise ValueError(f"against must be one of {', '.join(COSTS)}; not {against!r}")
