"""The entrance for all data: choose between the device, the host and the cluster."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mvn_jax._arrays import labels
from mvn_jax._data import builders, hosts, patterns
from mvn_jax._data.arrange import Counts
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.devices import DeviceRows, fetched_if_small
from mvn_jax._data.needs import Needs, never
from mvn_jax._data.reader import NO_ROWS, ONLY_A_SUMMARY, Reader
from mvn_jax._data.reweighted import Reweighted
from mvn_jax._data.sources import Source
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import is_traced
from mvn_jax._runtime.placement import Home, float_type, float_type_of, to_host
from mvn_jax._runtime.types import Array
from mvn_jax._summary import Summary

Tap = Callable[[Piece], None] | None


def summary_of(data: object, weights: object, local: bool = False) -> tuple[Summary, Home | None]:
    """The summary of complete rows, and where results about them belong."""
    if isinstance(data, Summary) and weights is None:
        data.check_single()
        return data, _home(data.mean)
    source, needs = Source(data, weights), Needs()
    if is_traced(weights) and not isinstance(data, jax.Array):
        return Reweighted.of(source, needs, float_type()).summary(), None
    home = None if is_traced(weights) else _home(data)
    is_share = not local and _is_share(source)
    if isinstance(data, jax.Array) and not is_share:
        rows = DeviceRows.of(source)
        n, d = rows.values.shape
        needs.check_width(d, n)
        summary = rows.summarized()
        if is_traced(summary) or _is_finite(summary):
            return summary, home
        _check_readable(data)
    reader = _read(source, Reader(needs, complete_only=True), is_share)
    return reader.whole_summary(), home


def dataset_of(source: Source, needs: Needs, sample_values: int = 0, tap: Tap = None) -> Dataset:
    """For an eager call. `sample_values` asks for evenly spaced rows; `tap` sees each piece."""
    data = source.data
    if isinstance(data, jax.Array) and not _is_share(source):
        dataset = _reduced_on_devices(source, needs, sample_values)
        if dataset is not None:
            return dataset
    dataset = _read_on_host(source, Reader(needs, sample_values=sample_values, tap=tap), np.float64)
    home = _home(data.mean if isinstance(data, Summary) else data)
    return dataclasses.replace(dataset, home=home)


def traced_dataset_of(source: Source, needs: Needs) -> Dataset:
    """Under a transformation: shapes cannot depend on traced values, and the dtypes are JAX's."""
    data, needs, dtype = source.data, needs._replace(padded=never), float_type_of(source.data)
    if isinstance(data, Summary) and is_traced(data):
        (summary,) = source.pieces()
        assert isinstance(summary, Summary)
        if needs.own_rows(len(summary.mean)):
            raise ValueError(ONLY_A_SUMMARY)
        return builders.of_summary(summary, needs, float_type(summary.root))
    is_known = not is_traced((data, source.given_mask, source.design))
    if not is_known or (isinstance(data, jax.Array) and not placement.is_in_host_memory(data)):
        dataset = _of_traced_rows(source, needs, dtype)
    elif is_traced(source.given_weights):
        dataset = Reweighted.of(source, needs, dtype).dataset()
    else:
        with jax.core.eval_context():
            dataset = _read_on_host(source, Reader(needs), dtype)
    return dataclasses.replace(dataset, index=source.index)


def _of_traced_rows(source: Source, needs: Needs, dtype: DTypeLike) -> Dataset:
    rows = DeviceRows.of(source)
    with jax.core.eval_context():
        has_gaps = not is_traced(rows.values) and bool(jnp.isnan(rows.values).any())
    rows = rows.with_gaps_masked() if has_gaps else rows
    n, d = rows.values.shape
    needs.check_width(d, n)
    if rows.mask is None and needs.takes_summary(n, d):
        dataset = builders.of_summary(rows.summarized(), needs, dtype)
    else:
        dataset = builders.of_device_rows(rows, needs, dtype, rows.epsilon())
    return dataclasses.replace(dataset, columns=labels.names_of(source.data))


def _read_on_host(source: Source, reader: Reader, dtype: DTypeLike) -> Dataset:
    is_share = _is_share(source)
    reader = _read(source, reader, is_share)
    if not reader.tally.used_rows:
        raise ValueError(NO_ROWS)
    if reader.kept:
        dataset = _of_kept_rows(reader, dtype, is_share)
    else:
        dataset = builders.of_summary(reader.whole_summary(), reader.needs, dtype)
    return dataclasses.replace(
        dataset,
        n=reader.tally.total_weight,
        index=source.index,
        sample=reader.sample(),
        pieces=source.pieces if source.can_repeat and reader.has_all_rows else None,
        has_means=source.has_means,
        is_shared=is_share,
    )


def _of_kept_rows(reader: Reader, dtype: DTypeLike, is_share: bool) -> Dataset:
    needs, tally, rows = reader.needs, reader.tally, reader.all_rows()
    counts = Counts(tally.used_rows, tally.empty_rows, tally.missing_cells)
    if is_share:
        dataset = _of_shares(rows, needs, dtype, counts)
    else:
        rows = patterns.shorten(rows) if tally.missing_cells and not reader.in_place else rows
        dataset = builders.of_host_rows(rows, needs, dtype, counts)
    if not tally.missing_cells:
        return dataset
    keys = patterns.distinct_patterns(np.isnan(rows.values[:, needs.leading :]))
    return dataclasses.replace(dataset, patterns=hosts.count_distinct(keys, is_share))


def _of_shares(own: Chunk, needs: Needs, dtype: DTypeLike, counts: Counts) -> Dataset:
    """The rows of all processes as one array, in which each keeps its own."""
    design, values = np.hsplit(own.values, [needs.leading])
    rows = DeviceRows(values, ~np.isnan(values), own.counts, design if needs.leading else None)
    spanning = jax.tree.map(hosts.spanning, rows)
    dataset = builders.of_device_rows(spanning, needs, dtype, own.epsilon, own.columns)
    return dataclasses.replace(dataset.counted(counts), length=None, patterns=1)


def _reduced_on_devices(source: Source, needs: Needs, sample_values: int) -> Dataset | None:
    """None if the host has to look at the rows, or has them in its memory anyway."""
    rows, home = DeviceRows.of(source).with_auto_axes(), Home.of(source.data)
    n, d = rows.values.shape
    needs.check_width(d, n)
    if rows.mask is None and needs.takes_summary(n, d):
        with jax.default_device(home.device):
            summary = rows.summarized()
        if _is_finite(summary):
            return dataclasses.replace(
                builders.of_summary(to_host(summary), needs, np.float64),
                home=home,
                sample=rows.sample(sample_values),
                pieces=rows.chunks,
                is_shared=rows.spans_hosts,
            )
    if placement.is_in_host_memory(rows.values):
        return None
    return _kept_on_devices(source, rows, needs, home, placement.precisions(source.data))


def _kept_on_devices(
    source: Source, rows: DeviceRows, needs: Needs, home: Home, dtypes: Sequence[DTypeLike]
) -> Dataset:
    """In the first of `dtypes`. The result is made `finer` by the others, and then by the host."""
    if not dtypes:
        return dataclasses.replace(_read_on_host(source, Reader(needs), np.float64), home=home)
    with placement.eagerly(home.device):
        masked = rows.with_gaps_masked()
        dataset = builders.of_device_rows(masked, needs, dtypes[0], rows.epsilon())
        counts = Counts(*map(int, dataset.counts))
        dataset = dataset.counted(counts)
        if not np.isfinite(dataset.marginals.anchor).all() or not counts.rows_used:
            _check_readable(rows.values)
            return _kept_on_devices(source, rows, needs, home, ())  # the host names the cause
        finer = functools.partial(_kept_on_devices, source, rows, needs, home, dtypes[1:])
        mask = dataset.data.mask if counts.missing_cells else None
        return dataclasses.replace(
            dataset,
            data=dataclasses.replace(dataset.data, mask=mask),
            n=float(dataset.n),
            patterns=hosts.count_distinct(masked.patterns(), rows.spans_hosts),
            home=home,
            place=home.device,
            pieces=rows.chunks,
            is_shared=rows.spans_hosts,
            finer=None if dtypes[0] == np.float64 else finer,
        )


def _read(source: Source, reader: Reader, is_share: bool) -> Reader:
    pieces = source.pieces()
    return hosts.read_everywhere(reader, pieces) if is_share else reader.read(pieces)


def _is_share(source: Source) -> bool:
    """Whether these rows are one process's part of the data."""
    data = source.data
    if not hosts.is_cluster() or isinstance(data, Summary):
        return False
    if is_traced((data, source.given_weights)):
        return False
    return not isinstance(data, jax.Array) or data.is_fully_addressable


def _home(array: object) -> Home | None:
    return Home.of(array) if isinstance(array, jax.Array) and not is_traced(array) else None


def _is_finite(summary: Summary) -> bool:
    summary = fetched_if_small(summary)
    return bool(np.isfinite(summary.mean).all() and np.asarray(summary.n) > 0)


def _check_readable(array: Array) -> None:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        raise ValueError("the array that spans hosts has no rows, or values that are not finite")
