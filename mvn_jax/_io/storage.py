"""The .npz format of a stored summary, which docs/scale.md describes."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from mvn_jax._io.atomic import atomic_write

FORMAT = "mvn_jax.Summary"
VERSION = 1
_COUNTS = ("n", "rows", "empty_rows")
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError)


def save(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {
        name: np.asarray(fields[name], np.float64) for name in (*_COUNTS, "mean", "root")
    }
    if not _consistent(arrays):
        raise ValueError("only one finite summary can be saved, not a batch or one that holds NaN")
    columns = json.dumps(fields["columns"], default=str)
    with atomic_write(path) as scratch, open(scratch, "wb") as file:
        np.savez(file, format=FORMAT, version=VERSION, columns=columns, **arrays)


def holds_summary(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):  # a pipe can be read only once
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return "format.npy" in archive.namelist()
    except _UNREADABLE:
        return False


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            stored = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except _UNREADABLE as error:
            raise ValueError(f"{path} is truncated, damaged or not a stored summary") from error
    if str(stored.get("format")) != FORMAT:
        raise ValueError(f"{path} is not a stored summary; save rows as .npy, CSV or Parquet")
    try:
        version = int(stored["version"])
        if version <= VERSION:
            return _fields(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its fields are missing or do not agree") from error
    raise ValueError(
        f"{path} has format version {version}, newer than the version {VERSION} that this "
        "release reads; upgrade mvn-jax"
    )


def _fields(stored: dict[str, np.ndarray]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: stored[name].astype(float) for name in (*_COUNTS, "mean", "root")
    }
    names = json.loads(str(stored["columns"]))
    if not _consistent(fields) or (names is not None and len(names) != len(fields["mean"])):
        raise ValueError("inconsistent fields")
    for name in _COUNTS:
        count = float(fields[name])
        fields[name] = int(count) if count.is_integer() else count
    # JSON turns the tuples that name a frame's nested columns into lists.
    columns = names and tuple(tuple(name) if isinstance(name, list) else name for name in names)
    return fields | {"columns": columns}


def _consistent(arrays: dict[str, np.ndarray]) -> bool:
    mean, root = arrays["mean"], arrays["root"]
    return (
        mean.ndim == 1
        and root.shape == 2 * mean.shape
        and all(np.isfinite(array).all() for array in arrays.values())
        and all(arrays[name].shape == () and arrays[name] >= 0 for name in _COUNTS)
        and not np.triu(root, 1).any()
    )
