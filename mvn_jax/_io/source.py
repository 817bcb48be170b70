"""What every format provides."""

import functools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from mvn_jax._io.notation import Notation
from mvn_jax._io.text import Message, legible, quoted

if TYPE_CHECKING:
    import pyarrow as pa

Item = TypeVar("Item")

CHUNK_BYTES = 8 << 20
_WIDE = 8192  # From this many columns on, blocks grow: each column of a block has a fixed cost.


class Reading(NamedTuple):
    """What the user has said about the files. None is for the reader to find."""

    notation: Notation
    encoding: str
    skip: int | None
    header: int | None
    rows: int | None


class BadRow(NamedTuple):
    """A row that cannot be read, perhaps because the table has ended above it."""

    row: int
    column: int | None
    problem: str
    remedy: str


class RowError(ValueError):
    def __init__(self, source: "FileSource", bad: BadRow) -> None:
        self.source, self.bad = source, bad
        self.problem = f"{source.where(bad.row, bad.column)}: {bad.problem} "
        super().__init__(Message(self.problem, bad.remedy))


class CellBlock(NamedTuple):
    cells: "pa.Table"  # Or a NumPy array, from a file of one.
    start: int  # The rows before it.
    share: float  # Of the file, read so far.


@dataclass(eq=False)
class FileSource:
    """One file. A subclass names its columns in `look`, and reads a block of rows at a time."""

    path: Path
    label: str
    reading: Reading

    def __post_init__(self) -> None:
        self.notation = self.reading.notation
        self.names: list[str] = []
        self.kinds: list[str] = []  # NUMBERS, or why the column is left out
        self.notes: list[str] = []
        self.size = self.path.stat().st_size
        self.least_rows = 0  # That hold a value, as far as the start of the file tells.
        self.end = sys.maxsize  # The first row of totals, if a pass has found one.
        self.first_rows: list[list[str]] = []  # The cells of text,
        self.last_rows: dict[int, list[str]] = {}  # and after a pass those of its end.
        self.header_lines: range | None = None  # Of text.
        self.is_triangle = False  # Each row is a cell longer than the one before.
        self.look()

    def look(self) -> None:
        raise NotImplementedError

    def look_further(self, columns: Sequence[int]) -> None:
        """Read on until each of these BLANK columns shows its kind."""

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[CellBlock]:
        """These columns in blocks of rows. Text may come as numbers already, unless `verbatim`."""
        raise NotImplementedError

    def convert(self, block: CellBlock, columns: Sequence[int]) -> tuple[np.ndarray, list[BadRow]]:
        """The cells as a new float64 array, with NaN in the gaps and for what is no number."""
        raise NotImplementedError

    def numbers(self, block: CellBlock, columns: Sequence[int]) -> np.ndarray:
        values, bad = self.convert(block, columns)
        if bad:
            raise RowError(self, min(bad))
        return values

    def epsilon(self, columns: Sequence[int]) -> np.ndarray:
        """The machine epsilon of the type that each column is stored in."""
        return np.full(len(columns), np.finfo(float).eps)

    def line(self, row: int) -> int | None:
        return None

    def where(self, row: int, column: int | None = None) -> str:
        line = f" (line {found})" if (found := self.line(row)) else ""
        cell = "" if column is None else f", column {quoted(self.names[column])}"
        return f"{self.label}, row {row + 1}{line}{cell}"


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
