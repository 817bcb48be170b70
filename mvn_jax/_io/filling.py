"""A copy of a file with its gaps filled."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.formats import STANDARD_INPUT
from mvn_jax._io.progress import progress_bar
from mvn_jax._io.source import FileSource
from mvn_jax._io.text import printable
from mvn_jax._io.writers import FilledBlock, choose_writer


def write_filled(
    source: FileSource,
    columns: list[int],
    destination: str | os.PathLike,
    fill: Callable[[np.ndarray], np.ndarray],
) -> int:
    write, count = choose_writer(destination), 0
    if os.path.exists(destination):
        status = os.fstat(0) if source.label == STANDARD_INPUT else source.path.stat()
        if os.path.samestat(status, os.stat(destination)):
            name = printable(os.fspath(destination))
            raise ValueError(f"{name} is the input, which is never overwritten. Name another file.")

    def filled_blocks(show: Callable[[float], object]) -> Iterator[FilledBlock]:
        nonlocal count
        for block in source.blocks(range(len(source.names)), verbatim=True):
            cells = block.cells
            cells = cells[:, columns] if isinstance(cells, np.ndarray) else cells.select(columns)
            values, _ = source.convert(block._replace(cells=cells), columns)
            # Totals stay as they are, and so does a row that only its weight of zero let pass.
            kept = np.isinf(values).any(axis=1)
            kept |= block.start + np.arange(len(values)) >= source.end
            gaps = np.isnan(values) & ~kept[:, None]
            if gaps.any():
                values = np.where(gaps, fill(np.where(kept[:, None], np.nan, values)), values)
                gaps &= ~np.isnan(values)
            count += int(gaps.sum())
            yield FilledBlock(block, values, gaps)
            show(block.share * source.size)

    with atomic_write(destination) as temporary, progress_bar("Writing", source.size) as show:
        write(temporary, source, columns, filled_blocks(show))
    return count
