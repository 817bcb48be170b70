"""One or many files as a single stream of checked numbers."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mvn_jax._io.notation import Notation
from mvn_jax._io.progress import progress_bar
from mvn_jax._io.selection import Selection, choose_columns, positions
from mvn_jax._io.source import Source, open_source

Item = TypeVar("Item")


class Chunk(NamedTuple):
    values: np.ndarray  # (m, d) float64, with NaN in the gaps
    weights: np.ndarray | None  # (m,) float64


class Table:
    """The `columns` in use, why the others are `left_out`, and `notes` on how files were read."""

    def __init__(self, sources: Sequence[Source], selection: Selection) -> None:
        used, self.left_out = choose_columns(sources, selection)
        self.columns = tuple(used)
        self.notes = [note for source in sources for note in source.notes]
        self._weighted = selection.weights is not None
        wanted = used if selection.weights is None else [*used, selection.weights]
        self._parts = []
        for source in sources:
            try:
                columns = positions(wanted, source.names, source.label)
            except ValueError as error:
                lacking = set(wanted) - set(source.names)
                other = max(sources, key=lambda other: len(lacking.intersection(other.names)))
                raise ValueError(
                    f"{error} It does not match {other.label}. Give the files the same columns,"
                    " or choose those they share with --columns."
                ) from None
            self._parts.append((source, columns))

    def chunks(self) -> Iterator[Chunk]:
        """The rows in order. Reading, converting and the caller's work all overlap."""
        return _ahead(read_chunk(*block, self._weighted) for block in _ahead(self._blocks()))

    def _blocks(self) -> Iterator[tuple[Source, Any, list[int], int]]:
        sizes = [source.path.stat().st_size for source, _ in self._parts]
        with progress_bar("Reading", sum(sizes)) as show:
            earlier = 0
            for (source, columns), size in zip(self._parts, sizes, strict=True):
                start = 0
                for block, share in source.blocks(columns):
                    if len(block):
                        yield source, block, columns, start
                    show(earlier + share * size)
                    start += len(block)
                earlier += size


def open_table(paths: Sequence[str | os.PathLike], selection: Selection = Selection()) -> Table:  # noqa: B008
    """Look at the start of each file and choose the columns. The path "-" is standard input."""
    if not paths:
        raise ValueError("There is no file to read. Name at least one.")
    notation = Notation.with_codes(selection.missing)
    return Table([open_source(path, notation) for path in paths], selection)


def read_chunk(source: Source, block: Any, columns: list[int], start: int, weighted: bool) -> Chunk:
    """Convert and check a block. Its last column holds the weights, if there are any."""
    values, weights = source.numbers(block, columns, start), None
    if weighted:
        values, weights = values[:, :-1], values[:, -1]
        gaps = np.flatnonzero(np.isnan(weights))
        weights[gaps[np.isnan(values[gaps]).all(axis=1)]] = 0  # An empty row needs no weight.
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            weight = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
            problem = f"the weight is {weight}. Weights must be finite and not negative."
            raise source.cell_error(start + int(row), columns[-1], problem)
    infinite = np.isinf(values)
    if infinite.any():
        if weights is not None:  # A row of weight zero is as good as absent.
            values[infinite] = np.nan
            infinite[weights == 0] = False
        for row, j in np.argwhere(infinite)[:1]:
            problem = "the value is infinite. Correct it, or pass --missing=inf,-inf."
            raise source.cell_error(start + int(row), columns[j], problem)
    return Chunk(values, weights)


def _ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, with the next one made by a thread in the meantime."""
    with ThreadPoolExecutor(1) as pool:
        step = functools.partial(next, items, None)
        coming = pool.submit(step)
        while (item := coming.result()) is not None:
            coming = pool.submit(step)
            yield item
