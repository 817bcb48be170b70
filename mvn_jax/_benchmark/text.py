"""Records as a table to read, and as CSV."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Sequence

from mvn_jax._benchmark.records import SETTING, OverSeeds, Record, describe, grouped, has_run
from mvn_jax._display.tables import table

_HEADING = (
    "Each figure is the median over the seeds, with the least and the most in brackets.\n"
    "The gap is in nats below the maximum."
)
_AT_EDGE = "* The best rate is at the edge of those that were tried. Try a wider range of rates."
_NAMES_OF_A_RUN = ("optimizer", "coordinates", *SETTING, "seed")


def as_table(records: Sequence[Record]) -> str:
    """A block for each setting, with a line for each optimizer in each of its coordinates."""
    blocks = [_block(of_setting) for of_setting in grouped(records, *SETTING).values()]
    notes = [f"{record['optimizer']}: {record['error']}" for record in records if record["error"]]
    if any(record["rate_at_edge"] for record in records):
        notes.insert(0, _AT_EDGE)
    return "\n\n".join([_HEADING, *blocks, *dict.fromkeys(notes)])


def runs_as_csv(records: Sequence[Record]) -> str:
    names = [name for name in records[0] if name != "history"]
    return _csv(names, ([record[name] for name in names] for record in records))


def histories_as_csv(records: Sequence[Record]) -> str:
    measures = ("steps", "evaluations", "rows_seen", "seconds", "gap")
    rows = []
    for record in filter(has_run, records):
        run = [record[name] for name in _NAMES_OF_A_RUN]
        points = zip(*(record["history"][name] for name in measures), strict=True)
        rows += [[*run, *point] for point in points]
    return _csv([*_NAMES_OF_A_RUN, *measures], rows)


def _block(records: list[Record]) -> str:
    to_gap = f"evaluations to gap {records[0]['target_gap']:g}"
    names = ["coordinates", "optimizer", "outcome", "rate", "steps", "evaluations", "ms"]
    lines = [[*names, "last gap", to_gap]]
    for entry, seeds in grouped(records, "coordinates", "optimizer").items():
        line = [*entry, _outcome(seeds), *(_figures(seeds) if has_run(seeds[0]) else [])]
        lines.append(line + [""] * (len(lines[0]) - len(line)))
    return f"{describe(records[0])}\n{table(lines, left=4)}"


def _outcome(seeds: list[Record]) -> str:
    by_status = grouped(seeds, "status")
    if len(by_status) == 1:
        return seeds[0]["status"]
    return ", ".join(f"{status} {len(runs)}/{len(seeds)}" for status, runs in by_status.items())


def _figures(seeds: list[Record]) -> list[str]:
    return [
        _rate(seeds[0]),
        _spread(seeds, "steps", _count),
        _spread(seeds, "evaluations", _count),
        _spread(seeds, "seconds", lambda seconds: _rounded(1e3 * seconds)),
        _spread(seeds, "gap", _rounded),
        _spread(seeds, "evaluations_to_gap", _count),
    ]


def _rate(record: Record) -> str:
    if record["learning_rate"] is None:
        return ""
    edge = "*" if record["rate_at_edge"] else ""
    decay = ", decaying" if record["rate_decays"] else ""
    return f"{record['learning_rate']:g}{edge}{decay}"


def _spread(seeds: list[Record], name: str, show: Callable[[float], str]) -> str:
    least, median, most = map(show, OverSeeds.of(seeds, name))
    return median if least == most else f"{median} [{least}, {most}]"


def _count(value: float) -> str:
    return f"{value:.0f}" if math.isfinite(value) else "never"


def _rounded(value: float) -> str:
    return f"{value:.0f}" if 10 <= value < 1e5 else f"{value:.2g}"


def _csv(names: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([names, *rows])
    return text.getvalue()
