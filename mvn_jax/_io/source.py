"""What every format provides."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mvn_jax._io.notation import Notation
from mvn_jax._io.text import Message, legible, quoted

Item = TypeVar("Item")

CHUNK_BYTES = 8 << 20
_WIDE = 8192  # From this many columns on, blocks grow: each column of a block has a fixed cost.


class Block(NamedTuple):
    cells: Any  # An Arrow table or a NumPy array.
    start: int  # The rows before it.
    share: float  # Of the file, read so far.


@dataclass(eq=False)
class Source:
    """One file. A subclass names its columns in `look`, and reads a block of rows at a time."""

    path: Path
    label: str
    notation: Notation
    encoding: str

    def __post_init__(self) -> None:
        self.names: list[str] = []
        self.kinds: list[str] = []  # NUMBERS, or why the column is left out
        self.notes: list[str] = []
        self.size = self.path.stat().st_size
        self.least_rows = 0  # That hold a value, as far as the start of the file tells.
        self.totals_row = -1  # Known after a pass, if there is one.
        self.is_triangle = False  # Each row is a cell longer than the one before.
        self.look()

    def look(self) -> None:
        raise NotImplementedError

    def look_further(self, columns: Sequence[int]) -> None:
        """Read on until each of these BLANK columns shows its kind."""

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[Block]:
        """These columns in blocks of rows. Text may come as numbers already, unless `verbatim`."""
        raise NotImplementedError

    def numbers(self, block: Block, columns: Sequence[int]) -> np.ndarray:
        """The cells as a new float64 array, with NaN in the gaps."""
        raise NotImplementedError

    def epsilon(self, columns: Sequence[int]) -> np.ndarray:
        """The machine epsilon of the type that each column is stored in."""
        return np.full(len(columns), np.finfo(float).eps)

    def last_digits(self, row: int, columns: Sequence[int]) -> np.ndarray:
        """What the last printed digit of each cell is worth; zero where nothing is printed."""
        return np.zeros(len(columns))

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def note_row(self, row: int, text: str) -> None:
        self.notes.append(f"{self.label}, {self.place(row)}: {text}")

    def cell_error(self, row: int, column: int, *problem: str) -> ValueError:
        where = f"{self.label}, {self.place(row)}, column {quoted(self.names[column])}: "
        return ValueError(Message(where, *problem))


def block_bytes(width: int) -> int:
    return CHUNK_BYTES * max(width, _WIDE) // _WIDE


def unique_names(header: Sequence[str]) -> list[str]:
    """Trim the names, and number those that are absent or repeated."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = legible(cell).strip() or f"column {position}"
        while name in names:
            name = f"{name} (column {position})"
        names[name] = None
    return list(names)


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, with the next one made by a thread in the meantime."""
    pool, step = ThreadPoolExecutor(1), functools.partial(next, items, None)
    try:
        coming = pool.submit(step)
        while (item := coming.result()) is not None:
            coming = pool.submit(step)
            yield item
    finally:
        # After an error the garbage collector runs this, in any thread: waiting could deadlock.
        pool.shutdown(wait=False)
