"""Read the files named on the command line, once, and say what was made of them."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mvn_jax._cli.choices import factor_count, parse_model
from mvn_jax._core.summary import Summary
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.prepare import prepare
from mvn_jax._data.sources import Chunk, Piece, is_stored_summary, matched, table_pieces
from mvn_jax._display.tables import column_names
from mvn_jax._io import ColumnProfile, Selection, open_table
from mvn_jax._io.selection import positions
from mvn_jax._io.text import printable, quoted


class Input(NamedTuple):
    dataset: Dataset
    left_out: dict[str, str]
    profile: ColumnProfile | None  # None if some rows came as stored summaries


def note(text: str) -> None:
    print(text, file=sys.stderr)


def selection_of(arguments: argparse.Namespace) -> Selection:
    columns = arguments.columns
    name, groups = parse_model(getattr(arguments, "model", ""))
    if columns is None and name == "factor" and groups and factor_count(groups) is None:
        columns = tuple(dict.fromkeys(column.strip() for group in groups for column in group))
    return Selection(columns, arguments.exclude, arguments.missing, arguments.weights)


def read(
    arguments: argparse.Namespace, sample_values: int = 0, complete_only: bool = False
) -> Input:
    selection = selection_of(arguments)
    stored = [path for path in arguments.files if is_stored_summary(path)]
    paths = [path for path in arguments.files if path not in stored]
    if stored and (selection.weights or selection.missing):
        raise ValueError(
            "--weights and --missing do not apply to a stored summary; give them to summarize"
        )
    table = open_table(paths, selection) if paths else None
    profile = None if table is None or stored else ColumnProfile(table.columns)
    left_out = {} if table is None else table.left_out

    for text in [] if table is None else table.notes:
        note(text)
    if reasons := [
        f"{quoted(name)} ({why})" for name, why in left_out.items() if why != "not selected"
    ]:
        note(f"Left out: {', '.join(reasons)}.")

    def pieces() -> Iterator[Piece]:
        for chunk in [] if table is None else table_pieces(table):
            if profile is not None and len(chunk.values):
                profile.update(
                    chunk.values if chunk.weights is None else chunk.values[chunk.weights > 0]
                )
            yield chunk
        first: object = table
        for path in stored:
            summary = _selected(Summary.load(path), selection, path)
            first = first or summary
            yield matched(summary, first, path)

    dataset = prepare(
        pieces(),
        None,
        sample_values=sample_values,
        complete_only=complete_only,
        allow_empty=complete_only,
    )
    for name, value, times in [] if profile is None else profile.suspected_codes():
        note(
            f"Column {quoted(name)} has the far-out value {value:g} in {times:,} rows, "
            f"and it was used as a number. If it marks a gap, pass --missing={value:g}."
        )
    return Input(dataset, left_out, profile)


def seeded_sample(sample_values: int) -> Input:
    random = np.random.default_rng(0)
    rows = random.standard_normal((1000, 4)) @ random.standard_normal((4, 4)) + [1, -2, 30, 400]
    note("No file given: using a seeded sample of 1,000 rows and 4 columns.")
    chunk = Chunk(rows, None, ("a", "b", "c", "d"))
    return Input(prepare(chunk, None, sample_values=sample_values), {}, None)


def _selected(summary: Summary, selection: Selection, path: str) -> Summary:
    there = column_names(summary.columns, len(summary.mean))
    if summary.columns is not None:
        summary = dataclasses.replace(summary, columns=tuple(there))
    if selection.columns is None and not selection.exclude:
        return summary
    label = printable(path)
    excluded = positions(selection.exclude, there, label)
    chosen = [
        index
        for index in positions(selection.columns or there, there, label)
        if index not in excluded
    ]
    if not chosen:
        raise ValueError(f"{label} has no column left to use")
    return summary.select(chosen)
