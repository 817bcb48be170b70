"""One or many files as a single stream of checked numbers."""

import io
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from numbers import Real
from typing import NamedTuple

import numpy as np

from mvn_jax._io.formats import open_source
from mvn_jax._io.moments import (
    FileMoments,
    matrix_moments,
    refuse_matrix,
    stored_moments,
    take_matrix,
)
from mvn_jax._io.notation import DASHES, Notation
from mvn_jax._io.profile import ColumnProfile
from mvn_jax._io.progress import progress_bar
from mvn_jax._io.selection import NOT_SELECTED, choose_columns, locate, with_reasons
from mvn_jax._io.source import CellBlock, FileSource, Reading, RowError, ahead
from mvn_jax._io.storage import SummarySource
from mvn_jax._io.text import Message, option, quoted
from mvn_jax._io.totals import with_advice, without_totals

PathLike = str | os.PathLike


class FileChunk(NamedTuple):
    values: np.ndarray  # (m, d) float64, with NaN in the gaps
    weights: np.ndarray | None  # (m,) float64
    epsilon: np.ndarray  # (d,) of the type that each column was stored in


def read(
    paths: PathLike | Iterable[PathLike],
    *,
    columns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    missing: str | float | Iterable[str | float] = (),
    weights: str | None = None,
    encoding: str = "utf-8",
    n: int | None = None,
    skip: int | None = None,
    header: int | None = None,
    rows: int | None = None,
    decimal: str | None = None,
) -> "Table":
    """Files as data for `fit` and the others. The rows are read later, and never all at once.

    `columns` are used in that order; by default, all numeric ones but `exclude`. `missing` are
    numbers or words that mark a gap, and `weights` names a column of frequencies. With `n`, the
    file is the covariance or correlation matrix of n rows. The path "-" is standard input.

    Each file has `skip` lines to ignore, `header` lines of names and `rows` rows to read, with
    "." or "," as its `decimal` mark. What is not given is found, or asked for if it is in doubt.
    """
    _check_options(encoding, decimal, skip=skip, header=header, rows=rows, n=n)
    codes, weighted = _several(missing), [] if weights is None else [weights]
    notation = Notation.given([*codes, *DASHES] if n else codes, decimal)
    reading = Reading(notation, encoding, *(count and int(count) for count in (skip, header, rows)))
    sources = [open_source(os.fspath(path), reading) for path in _several(paths)]
    if not sources:
        raise ValueError("There is no file to read. Name at least one.")
    stored = any(isinstance(source, SummarySource) for source in sources)
    if stored and (weighted or codes or rows):
        unfit = option(**{"weights" if weighted else "missing" if codes else "rows": ...})
        raise ValueError(Message(unfit, " does not apply to a stored summary, but to its rows."))
    if n and (stored or weighted or sources[1:]):
        raise ValueError(Message(option(n=...), " takes one matrix, without weights."))
    chosen = None if columns is None else list(map(str, _several(columns)))
    return Table(sources, chosen, list(map(str, _several(exclude))), weighted, int(n or 0))


def _check_options(encoding: str, decimal: str | None, **counts: int | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        problem = f"There is no encoding {quoted(encoding)}. Name one as in "
        raise ValueError(Message(problem, option(encoding="cp1252"), ".")) from None
    if decimal not in (None, ".", ","):
        raise ValueError(Message(option(decimal=...), f" takes '.' or ',', and not {decimal!r}."))
    for name, count in counts.items():
        least = {"rows": 1, "n": 2}.get(name, 0)
        if count is not None and not (
            isinstance(count, Real) and count >= least and count % 1 == 0
        ):
            needs = f" takes a whole number, at least {least}, and not {count!r}."
            raise ValueError(Message(option(**{name: ...}), needs))


def _several(given: object) -> list:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


class Table:
    """What `read` returns: the `columns` in use, why the others are `left_out`, and `notes`.

    `labels` are the names for results: the columns, or those of stored summaries as they were
    saved, which may be None. After a pass over `rows_only`, `profile` has each column's `count`,
    `minimum` and `maximum`; otherwise it is None.
    """

    def __init__(
        self,
        sources: Sequence[FileSource],
        columns: list[str] | None,
        exclude: list[str],
        weights: list[str],
        n: int,
    ) -> None:
        stored = [source for source in sources if isinstance(source, SummarySource)]
        files = [source for source in sources if not isinstance(source, SummarySource)]
        named = [*files, *(source for source in stored if source.labels)] or list(sources)
        matrix = take_matrix(named[0], n) if n else None
        used, self.left_out = choose_columns(named, columns, exclude, weights)
        self.columns = tuple(used)
        self._where = {source: locate(used + weights, source, named) for source in named}
        for source in (source for source in stored if source not in self._where):
            if len(source.names) != len(used):  # Without names, columns go by position.
                counts = f"expected {len(used)} columns, found {len(source.names)}"
                raise ValueError(f"{source.label} does not match the other files: {counts}")
            self._where[source] = list(range(len(used)))
        first = named[0]
        self.labels: tuple[Hashable, ...] | None = self.columns
        if isinstance(first, SummarySource):
            self.labels = first.labels and tuple(first.labels[j] for j in self._where[first])
        self._files, self._stored = ([], stored) if n else (files, stored)
        self._matrices = [matrix_moments(first, matrix, self._where[first], n)] if matrix else []
        for file in self._files:
            refuse_matrix(file)
        self.rows_only = not (stored or n)
        self.has_means = not matrix or "mean" in matrix.extras  # If not, zeros stand in.
        self._weighted = bool(weights)
        self._profile: ColumnProfile | None = None

    @property
    def profile(self) -> ColumnProfile | None:
        return self._profile if self.rows_only else None

    @property
    def notes(self) -> list[str]:
        """How the files were read, and what was left out or looks suspect; whole after a pass."""
        notes = [note for source in self._where for note in source.notes]
        if told := {name: why for name, why in self.left_out.items() if why != NOT_SELECTED}:
            notes.append(f"Left out: {with_reasons(told)}.")
        return list(dict.fromkeys([*notes, *(self._profile.notes() if self._profile else ())]))

    def pieces(self) -> Iterator[FileChunk | FileMoments]:
        """One pass: the rows in order, and then the moments, all with these `columns`."""
        # Reading, converting and the caller's work all overlap.
        try:
            yield from ahead(self._chunks(ahead(self._blocks())))
        except RowError as error:
            raise with_advice(error, self._where[error.source]) from None
        yield from (stored_moments(source, self._where[source]) for source in self._stored)
        yield from self._matrices

    def _blocks(self) -> Iterator[tuple[FileSource, CellBlock]]:
        with progress_bar("Reading", sum(source.size for source in self._files)) as show:
            earlier = 0
            for source in self._files:
                for block in source.blocks(self._where[source]):
                    if len(block.cells):
                        yield source, block
                    show(earlier + block.share * source.size)
                earlier += source.size

    def _chunks(self, blocks: Iterator[tuple[FileSource, CellBlock]]) -> Iterator[FileChunk]:
        profile = None if self._profile else ColumnProfile(self.columns)
        for source, group in groupby(blocks, lambda pair: pair[0]):
            columns = self._where[source]
            epsilon = source.epsilon(columns[: len(self.columns)])
            for start, values, finite in without_totals(source, columns, (b for _, b in group)):
                values, weights = _checked(source, columns, start, values, finite, self._weighted)
                if profile:
                    profile.update(values, weights, new_file=not start, finite=finite)
                yield FileChunk(values, weights, epsilon)
        self._profile = self._profile or profile

    def write_filled(self, destination: PathLike, fill: Callable[[np.ndarray], np.ndarray]) -> int:
        """Copy the file, taking each gap in `columns` from `fill(values)`, and count those."""
        from mvn_jax._io.filling import write_filled

        if not self.rows_only or self._files[1:]:
            raise ValueError("Gaps are filled in one file of rows, and not in a summary or matrix.")
        for _ in [] if self._profile else self.pieces():
            pass  # Only a whole pass finds a row of totals.
        (source,) = self._files
        return write_filled(source, self._where[source][: len(self.columns)], destination, fill)


def _checked(
    source: FileSource,
    columns: list[int],
    start: int,
    values: np.ndarray,
    finite: bool,
    weighted: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values and their weights, which are the last column if there are any."""
    weights = None
    if weighted:
        values, weights = values[:, :-1], values[:, -1]
        gaps = np.flatnonzero(np.isnan(weights))
        weights[gaps[np.isnan(values[gaps]).all(axis=1)]] = 0  # An empty row needs no weight.
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            weight = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
            problem = f"the weight is {weight}. Weights must be finite and not negative."
            raise ValueError(f"{source.where(start + row, columns[-1])}: {problem}")
    if not finite and (infinite := np.isinf(values)).any():
        if weights is not None:  # A row of weight zero is as good as absent.
            values[infinite] = np.nan
            infinite[weights == 0] = False
        for row, j in np.argwhere(infinite)[:1]:
            where = source.where(start + row, columns[j])
            problem = f"{where}: the value is infinite. Correct it, or use "
            raise ValueError(Message(problem, option(missing=["inf", "-inf"]), "."))
    return values, weights
