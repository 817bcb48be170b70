"""The .npz format of a stored summary, which docs/scale.md describes."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from mvn_jax._io.atomic import atomic_write
from mvn_jax._io.names import plain_names
from mvn_jax._io.notation import NUMBERS
from mvn_jax._io.source import FileSource, unique_names

Fields = dict[str, Any]  # those of a `Summary`, by name

FORMAT = "mvn_jax.Summary"
VERSION = 2
_COUNTS = ("n", "rows", "empty_rows")
_ARRAYS = (*_COUNTS, "mean", "root", "epsilon")
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError)


class SummarySource(FileSource):
    """It has `labels`, which may be None or other than text, and no rows."""

    def look(self) -> None:
        fields = load(self.path, self.label)  # Not kept: there may be thousands of them.
        self.labels = fields["columns"]
        self.names = unique_names(list(map(str, self.labels or range(len(fields["mean"])))))
        self.kinds = [NUMBERS] * len(self.names)


def save(path: str | os.PathLike[str], fields: Fields) -> None:
    arrays: Fields = {name: np.asarray(fields[name], np.float64) for name in _ARRAYS}
    if not _consistent(arrays):
        raise ValueError("only one finite summary can be saved, not a batch or one that holds NaN")
    columns = json.dumps(fields["columns"] and plain_names(fields["columns"]))
    with atomic_write(path) as scratch, open(scratch, "wb") as file:
        np.savez(file, format=FORMAT, version=VERSION, columns=columns, **arrays)


def holds_summary(path: str | os.PathLike[str]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "format.npy" in archive.namelist()
    except _UNREADABLE:
        return False


def load(path: str | os.PathLike[str], label: str = "") -> Fields:
    label = label or os.fspath(path)
    with open(path, "rb") as file:
        try:
            stored = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except _UNREADABLE as error:
            raise ValueError(f"{label} is truncated, damaged or not a stored summary") from error
    if str(stored.get("format")) != FORMAT:
        raise ValueError(f"{label} is not a stored summary; save rows as .npy, CSV or Parquet")
    try:
        version = int(stored["version"])
        if version <= VERSION:
            return _fields(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{label} is damaged: its fields are missing or do not agree") from error
    raise ValueError(
        f"{label} has format version {version}, newer than the version {VERSION} that this "
        "release reads; upgrade mvn-jax"
    )


def _fields(stored: dict[str, np.ndarray]) -> Fields:
    if stored["version"] == 1:
        stored["epsilon"] = np.full(stored["mean"].shape, np.finfo(float).eps)
    fields: Fields = {name: stored[name].astype(float) for name in _ARRAYS}
    names = json.loads(str(stored["columns"]))
    if not _consistent(fields) or (names is not None and len(names) != len(fields["mean"])):
        raise ValueError("inconsistent fields")
    for name in _COUNTS:
        count = float(fields[name])
        fields[name] = int(count) if count.is_integer() else count
    return fields | {"columns": names and plain_names(names)}


def _consistent(arrays: dict[str, np.ndarray]) -> bool:
    mean, root, epsilon = arrays["mean"], arrays["root"], arrays["epsilon"]
    return (
        mean.ndim == 1
        and root.shape == 2 * mean.shape
        and epsilon.shape == mean.shape
        and all((epsilon > 0) & (epsilon < 1))
        and all(np.isfinite(array).all() for array in arrays.values())
        and all(arrays[name].shape == () and arrays[name] >= 0 for name in _COUNTS)
        and not np.triu(root, 1).any()
    )
