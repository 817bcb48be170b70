"""What every format provides, and which format a file is in."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from mvn_jax._io import scratch
from mvn_jax._io.notation import Notation
from mvn_jax._io.text import printable, quoted

CHUNK_BYTES = 8 << 20


class Source:
    """One file. A subclass names its columns on opening and reads it a block of rows at a time."""

    names: list[str]
    kinds: list[str]  # NUMBERS, BLANK, or why the column is left out

    def __init__(self, path: Path, label: str, notation: Notation) -> None:
        self.path, self.label, self.notation = path, label, notation
        self.notes: list[str] = []

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[tuple[Any, float]]:
        """These columns in blocks of rows, each with the share of the file read so far.

        Text may come converted to numbers already, unless `verbatim`.
        """
        raise NotImplementedError

    def numbers(self, block: Any, columns: Sequence[int], start: int) -> np.ndarray:
        """A block whose first row is `start` as a new float64 array, with NaN in the gaps."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def cell_error(self, row: int, column: int, problem: str) -> ValueError:
        name = quoted(self.names[column])
        return ValueError(f"{self.label}, {self.place(row)}, column {name}: {problem}")


def unique_names(header: Sequence[str]) -> list[str]:
    """Trim the names, and number those that are absent or repeated."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = cell.strip() or f"column {position}"
        while name in names:
            name = f"{name} (column {position})"
        names[name] = None
    return list(names)


def open_source(path: str | os.PathLike, notation: Notation) -> Source:
    name = os.fspath(path)
    label = "standard input" if name == "-" else printable(name)
    if name != "-" and os.path.isfile(name):
        return _open_by_content(Path(name).absolute(), label, notation)
    # A pipe can be read only once, so keep a copy for as long as the source lives.
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe:
        descriptor, copy_name = tempfile.mkstemp(prefix="mvn-jax-")
        copy = scratch.track(Path(copy_name))
        try:
            with open(descriptor, "wb") as file:
                shutil.copyfileobj(pipe, file)
            source = _open_by_content(copy, label, notation)
        except BaseException:
            scratch.remove(copy)
            raise
    weakref.finalize(source, scratch.remove, copy)
    return source


def _open_by_content(path: Path, label: str, notation: Notation) -> Source:
    with path.open("rb") as file:
        magic = file.read(8)
    if magic.startswith(b"\x93NUMPY"):
        from mvn_jax._io.npy import NpySource

        return NpySource(path, label, notation)
    if magic.startswith(b"PAR1\x15"):
        from mvn_jax._io.parquet import ParquetSource

        return ParquetSource(path, label, notation)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{label} is a spreadsheet or an archive. Save it as CSV.")
    from mvn_jax._io.delimited import DelimitedSource

    return DelimitedSource(path, label, notation, gzipped=magic.startswith(b"\x1f\x8b"))
