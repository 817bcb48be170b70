"""Which format a file is in. Each format imports its library only when it is met."""

import os
import shutil
import sys
import tempfile
import weakref
from contextlib import nullcontext
from pathlib import Path

from mvn_jax._io.npy import NpySource
from mvn_jax._io.scratch import remove, track
from mvn_jax._io.source import FileSource, Reading
from mvn_jax._io.storage import SummarySource, holds_summary
from mvn_jax._io.text import printable

STANDARD_INPUT = "standard input"


def open_source(name: str, reading: Reading) -> FileSource:
    label = STANDARD_INPUT if name == "-" else printable(name)
    if name != "-" and (os.path.isfile(name) or os.path.isdir(name)):
        path = Path(name).absolute()
        return _format_of(path, label)(path, label, reading)
    # A pipe can be read only once, so keep a copy for as long as the source lives.
    with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe:
        descriptor, copy_name = tempfile.mkstemp(prefix="mvn-jax-")
        copy = track(Path(copy_name))
        try:
            with open(descriptor, "wb") as file:
                shutil.copyfileobj(pipe, file)
            source = _format_of(copy, label)(copy, label, reading)
        except BaseException:
            remove(copy)
            raise
    weakref.finalize(source, remove, copy)
    return source


def _format_of(path: Path, label: str) -> type[FileSource]:
    magic = b""
    if path.is_file():
        with path.open("rb") as file:
            magic = file.read(8)
    if path.is_dir() or magic.startswith(b"PAR1\x15"):
        from mvn_jax._io.parquet import ParquetSource

        return ParquetSource
    if magic.startswith(b"\x93NUMPY"):
        return NpySource
    # By its name too: then a damaged summary gets the right error.
    if path.suffix.lower() == ".npz" or holds_summary(path):
        return SummarySource
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ")):
        raise ValueError(f"{label} is a spreadsheet or an archive. Save it as CSV.")
    from mvn_jax._io.delimited import DelimitedSource

    return DelimitedSource
