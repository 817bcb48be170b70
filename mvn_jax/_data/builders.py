"""The three ways to a `Dataset`: from a summary, from host rows, and from device rows."""

import dataclasses

import jax
from jax.typing import DTypeLike

from mvn_jax._data import arrange
from mvn_jax._data.arrange import Centred, Counts
from mvn_jax._data.chunks import Chunk
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.devices import DeviceRows
from mvn_jax._data.marginals import describe
from mvn_jax._data.needs import Needs
from mvn_jax._kernels.roots import Root
from mvn_jax._runtime import placement
from mvn_jax._runtime.types import Array, Names, Vector
from mvn_jax._summary import Summary


def of_summary(
    summary: Summary, needs: Needs, dtype: DTypeLike, origin: Vector | None = None
) -> Dataset:
    """Of complete rows. With an `origin`, the summary is that of the rows less this point."""

    def centred(root: Root) -> Centred:
        if origin is None:
            return arrange.from_summary(summary, root, needs.leading, dtype)
        return arrange.from_shifted_summary(summary, root, origin, needs.leading, dtype)

    counts, whole_root = Counts(summary.rows, summary.empty_rows, 0), summary.whole_root()
    dataset = _dataset(centred(summary.root), needs, counts, summary.epsilon, summary.columns)
    if whole_root is summary.root:
        return dataset
    return dataclasses.replace(dataset, fuller_data=centred(whole_root).data)


def of_host_rows(rows: Chunk, needs: Needs, dtype: DTypeLike, counts: Counts) -> Dataset:
    """Of rows that a `Reader` has checked and counted."""
    in_place = needs.own_rows(rows.values.shape[1] - needs.leading)
    centred = arrange.from_host(rows, needs.leading, dtype, needs.padded(in_place), in_place)
    dataset = _dataset(centred, needs, counts, rows.epsilon, rows.columns)
    return dataclasses.replace(dataset, length=len(rows.values) if in_place else None)


def of_device_rows(
    rows: DeviceRows, needs: Needs, dtype: DTypeLike, epsilon: Vector, columns: Names = None
) -> Dataset:
    """Of rows that may be traced or sharded. Nothing checks them, and each keeps its place."""
    centred, counts = arrange.from_device(rows, dtype=dtype)
    dataset = _dataset(centred, needs, counts, epsilon, columns)
    patterns = 1 if rows.mask is None else None
    return dataclasses.replace(dataset, length=len(rows.values), patterns=patterns)


def _dataset(
    centred: Centred, needs: Needs, counts: Counts, epsilon: Array, columns: Names
) -> Dataset:
    """`epsilon` and `columns` begin with those of the covariates."""
    (data, anchor), leading = centred, needs.leading
    rows_used = counts.rows_used
    if not isinstance(rows_used, jax.Array):
        rows_used = anchor.dtype.type(rows_used)
    return Dataset(
        data=data,
        marginals=describe(data, anchor, epsilon[leading:].astype(anchor.dtype), rows_used),
        needs=needs,
        n=data.n,
        counts=counts,
        patterns=1,
        columns=None if columns is None else columns[leading:],
        design_epsilon=epsilon[:leading],
        place=placement.host_device(),
    )
