"""A copy of a file with its gaps filled."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.notation import Notation
from mvn_jax._io.progress import progress_bar
from mvn_jax._io.selection import Selection, choose_columns, positions
from mvn_jax._io.source import open_source
from mvn_jax._io.table import read_chunk
from mvn_jax._io.text import printable


def write_filled(
    source: str | os.PathLike,
    destination: str | os.PathLike,
    selection: Selection,
    fill: Callable[[np.ndarray], np.ndarray],
) -> int:
    """Copy `source`, taking each gap in the selected columns from `fill(values)`; count them."""
    from mvn_jax._io.writers import FilledBlock, choose_writer

    write = choose_writer(destination)
    if os.path.exists(destination):
        status = os.fstat(0) if os.fspath(source) == "-" else os.stat(source)
        if os.path.samestat(status, os.stat(destination)):
            name = printable(os.fspath(destination))
            raise ValueError(
                f"{name} is the input, which is never overwritten. Choose another name."
            )
    file = open_source(source, Notation.with_codes(selection.missing))
    columns = positions(choose_columns([file], selection)[0], file.names, file.label)
    count, size = 0, file.path.stat().st_size

    def filled_blocks(show: Callable[[float], object]) -> Iterator[FilledBlock]:
        nonlocal count
        start = 0
        for block, share in file.blocks(range(len(file.names)), verbatim=True):
            selected: Any = (
                block[:, columns] if isinstance(block, np.ndarray) else block.select(columns)
            )
            values = read_chunk(file, selected, columns, start, weighted=False).values
            gaps = np.isnan(values)
            if gaps.any():
                values = np.where(gaps, fill(values), values)
                gaps &= ~np.isnan(values)
            count += int(gaps.sum())
            yield FilledBlock(block, start, values, gaps)
            start += len(block)
            show(share * size)

    with atomic_write(destination) as temporary, progress_bar("Writing", size) as show:
        write(temporary, file, columns, filled_blocks(show))
    return count
