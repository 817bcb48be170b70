"""The entrance for all data: choose between the device, the host and the cluster."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mvn_jax._core.summary import Summary
from mvn_jax._data import hosts
from mvn_jax._data.arrays import as_table
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.moments import summarize_array
from mvn_jax._data.placement import Home, to_host
from mvn_jax._data.reader import NO_ROWS, Reader, sample_rows, usable_rows
from mvn_jax._data.sources import Chunk, as_weights
from mvn_jax._kernels.modes import is_traced
from mvn_jax._kernels.reduce import summarize_rows

_BLAS_COLUMNS = 48


def prepare(
    data: Any,
    weights: Any,
    *,
    complete_only: bool = False,
    keep_rows: bool = False,
    sample_values: int = 0,
    local: bool = False,
    allow_empty: bool = False,
) -> Dataset:
    """Check and reduce `data`.

    `keep_rows` keeps every row in its place, for a mean per row. `sample_values` asks for a
    sample of about that many values. Unless `local`, all processes of a cluster join their data.
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Summary):
        data.check_single()
    if isinstance(data, Summary) and weights is None and not keep_rows:
        home = (
            Home.of(data.mean) if isinstance(data.mean, jax.Array) and not is_traced(data) else None
        )
        return Dataset(data, None, data.columns, data.rows, data.empty_rows, home=home)

    is_global = (
        isinstance(data, jax.Array) and not is_traced(data) and not data.is_fully_addressable
    )
    joined = jax.process_count() > 1 and not (local or is_global or is_traced((data, weights)))
    home = None
    if isinstance(data, jax.Array) or is_traced(weights):
        home = None if is_traced((data, weights)) else Home.of(data)
        dataset = None if joined else _on_device(data, weights, keep_rows, sample_values)
        if dataset is not None:
            return dataset
        if is_global:
            raise ValueError(
                "an array that spans hosts must be finite; for missing entries, "
                "give each process its own rows as a NumPy array"
            )

    reader = Reader(complete_only, keep_rows, sample_values)
    if joined:
        if keep_rows:
            raise ValueError("a mean per row needs all rows in one process")
        reader = hosts.read_everywhere(reader, data, weights)
    else:
        reader.read(data, weights)
    return dataclasses.replace(reader.dataset(allow_empty), home=home)


def _on_device(data: Any, weights: Any, keep_rows: bool, sample_values: int) -> Dataset | None:
    """The dataset of a complete JAX array; None if the host has to look at its rows."""
    rows, columns = as_table(data)
    if not len(rows):
        raise ValueError(NO_ROWS)
    if weights is not None:
        weights = as_weights(weights)
        if len(weights) != len(rows):
            raise ValueError(
                f"weights must have one entry per row: got {len(weights):,} for {len(rows):,} rows"
            )
    if keep_rows and not is_traced((rows, weights)):
        return None
    summary = _with_blas(rows, weights) or Summary(*summarize_rows(rows, weights))
    if is_traced(summary):
        if keep_rows:
            raise ValueError("a model with a mean per row cannot be fitted under jit or vmap")
        return Dataset(summary, None, columns, summary.rows, 0)
    if not np.isfinite(summary.mean).all() or not np.asarray(summary.n) > 0:
        return None
    sample = None
    if sample_values and rows.is_fully_addressable:
        some = slice(None, None, -(-len(rows) // sample_rows(sample_values, rows.shape[1])))
        sample = usable_rows(
            Chunk(
                to_host(_every(rows, some.step)),
                None if weights is None else np.asarray(weights, float)[some],
                None,
            )
        )
    return Dataset(summary, None, columns, summary.rows, 0, home=Home.of(rows), sample=sample)


def _with_blas(rows: Any, weights: Any) -> Summary | None:
    """Wide rows in CPU memory: BLAS has a product for half of r^T r, which XLA lacks."""
    if (
        is_traced((rows, weights))
        or rows.shape[1] < _BLAS_COLUMNS
        or rows.dtype.name not in ("float32", "float64")
    ):
        return None
    if [device.platform for device in rows.devices()] != ["cpu"]:
        return None
    summary = summarize_array(
        np.asarray(rows), None if weights is None else np.asarray(weights, float), rows.dtype
    )
    if summary is None:
        return None
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda leaf: np.asarray(leaf, rows.dtype), summary)


def _every(rows: Any, step: int) -> np.ndarray:
    """rows[::step], taken from each device's own shard."""
    sample = np.empty((-(-len(rows) // step), rows.shape[1]), rows.dtype)
    for shard in rows.addressable_shards:
        start = shard.index[0].start or 0
        with jax.set_mesh(None):
            part = shard.data[-start % step :: step]
        sample[-(-start // step) :][: len(part), shard.index[1]] = part
    return sample
