"""What is kept of a run, and the few ways in which tables and figures go through many."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]  # the docstring of `Benchmark` lists its keys

SETTING = ("problem", "d", "dtype", "condition", "start")
COSTS = ("steps", "evaluations", "seconds")
CONVERGED, FINISHED, ELSEWHERE = "converged", "finished", "other stationary point"
NOT_APPLICABLE, ERROR = "not applicable", "error"


class OverSeeds(NamedTuple):
    least: float
    median: float
    most: float

    @classmethod
    def of(cls, seeds: Sequence[Record], name: str) -> "OverSeeds":
        """A cost that is None was never enough, and so counts as infinite."""
        values = [math.inf if record[name] is None else record[name] for record in seeds]
        return cls(min(values), float(np.median(values)), max(values))


def grouped(records: Iterable[Record], *names: str) -> dict[Any, list[Record]]:
    """By the value of one name, or by the tuple of several, in the order of first appearance."""
    groups = collections.defaultdict(list)
    for record in records:
        key = tuple(record[name] for name in names)
        groups[key if len(names) > 1 else key[0]].append(record)
    return groups


def only(records: Iterable[Record], **wanted: object) -> list[Record]:
    return [record for record in records if wanted.items() <= record.items()]


def has_run(record: Record) -> bool:
    return record["history"] is not None


def describe(record: Record) -> str:
    """Its setting, in words."""
    parts = [record["problem"], f"d = {record['d']}", record["dtype"]]
    if record["condition"] is not None:
        parts.append(f"condition {record['condition']:g}")
    return ", ".join([*parts, f"{record['start']} start"])
