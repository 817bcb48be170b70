"""Read the files named on the command line, once, and say what was made of them."""

import argparse
import sys
from typing import NamedTuple

import numpy as np

import mvn_jax as mvn
from mvn_jax._cli.choices import factor_count, parse_model
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.prepare import prepare
from mvn_jax._data.sources import Chunk
from mvn_jax._io.profile import ColumnProfile


class Input(NamedTuple):
    dataset: Dataset
    left_out: dict[str, str]
    profile: ColumnProfile | None  # None if some rows came as stored summaries


def note(text: str) -> None:
    print(text, file=sys.stderr)


def open_table(arguments: argparse.Namespace) -> mvn.Table:
    columns = arguments.columns
    name, groups = parse_model(getattr(arguments, "model", ""))
    if columns is None and name == "factor" and groups and factor_count(groups) is None:
        columns = tuple(dict.fromkeys(column.strip() for group in groups for column in group))
    options = ("exclude", "missing", "weights", "encoding", "n")
    return mvn.read(arguments.files, columns=columns, **{k: vars(arguments)[k] for k in options})


def read(table: mvn.Table, sample_values: int = 0, complete_only: bool = False) -> Input:
    try:
        dataset = prepare(
            table,
            None,
            sample_values=sample_values,
            complete_only=complete_only,
            allow_empty=complete_only,
        )
    finally:
        for text in table.notes:
            note(mvn.as_flags(text))
    return Input(dataset, table.left_out, table.profile)


def seeded_sample(sample_values: int) -> Input:
    random = np.random.default_rng(0)
    rows = random.standard_normal((1000, 4)) @ random.standard_normal((4, 4)) + [1, -2, 30, 400]
    note("No file given: using a seeded sample of 1,000 rows and 4 columns.")
    chunk = Chunk(rows, None, ("a", "b", "c", "d"))
    return Input(prepare(chunk, None, sample_values=sample_values), {}, None)
