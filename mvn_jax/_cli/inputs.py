"""Read the files named on the command line, and say what was made of them."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import mvn_jax as mvn
from mvn_jax._cli.choices import make_model, named_columns

_READING = ("exclude", "missing", "weights", "encoding", "n", "skip", "header", "rows", "decimal")


class Input(NamedTuple):
    dataset: "mvn.Dataset"
    model: "mvn.Model"
    mean: "mvn.Linear | None"
    covariates: list[str]
    table: "mvn.Table | None"

    def profile(self) -> dict[str, np.ndarray]:
        """The count and the range of each fitted column, if all its rows were read."""
        if self.table is None or self.table.profile is None:
            return {}
        places = mvn.files.find_columns(self.dataset.columns or (), list(self.table.columns), "")
        return {
            name: getattr(self.table.profile, name)[places]
            for name in ("count", "minimum", "maximum")
        }


def note(text: str) -> None:
    print(text, file=sys.stderr)


def open_table(arguments: argparse.Namespace) -> "mvn.Table":
    columns = arguments.columns or named_columns(getattr(arguments, "model", ""))
    if columns is not None:
        chosen = {name.strip().casefold() for name in columns}
        covariates = getattr(arguments, "covariates", ())
        columns = (
            *columns,
            *(name for name in covariates if name.strip().casefold() not in chosen),
        )
    options = {name: getattr(arguments, name) for name in _READING}
    return mvn.read(arguments.files, columns=columns, **options)


@contextlib.contextmanager
def telling(table: "mvn.Table") -> Iterator[None]:
    """Print its notes after the block has read it, even if that fails."""
    try:
        yield
    finally:
        for text in table.notes:
            note(mvn.files.as_flags(text))


def read(arguments: argparse.Namespace, table: "mvn.Table | None") -> Input:
    """The table as the model wants it or, without one, a seeded sample."""
    columns = ["0", "1", "2", "3"] if table is None else list(table.columns)
    places = mvn.files.find_columns(arguments.covariates, columns, "--covariates: the selection")
    covariates = [columns[place] for place in places]
    labels: Sequence = (table and table.labels) or columns  # a summary's need not be text
    mean = mvn.Linear([labels[place] for place in places], intercept=True) if places else None
    fitted = [name for place, name in enumerate(columns) if place not in places]
    model = make_model(arguments.model, fitted, mean)
    if table is not None:
        with telling(table):
            return Input(mvn.prepare(table, model), model, mean, covariates, table)
    random = np.random.default_rng(0)
    rows = random.standard_normal((1000, 4)) @ random.standard_normal((4, 4)) + [1, -2, 30, 400]
    note("No file given: using a seeded sample of 1,000 rows and 4 columns.")
    return Input(mvn.prepare(rows, model), model, mean, covariates, None)
