"""The entrance for all data: choose between the device, the host and the cluster."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._data import arrange, hosts, patterns
from mvn_jax._data.arrange import Centred, Counts
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.dataset import Dataset
from mvn_jax._data.devices import DeviceRows
from mvn_jax._data.marginals import describe
from mvn_jax._data.needs import Needs, always, never
from mvn_jax._data.reader import NO_ROWS, ONLY_A_SUMMARY, Reader
from mvn_jax._data.sources import Source, check_length
from mvn_jax._kernels.reduce import summarize_rows
from mvn_jax._kernels.weights import nan_if_invalid
from mvn_jax._runtime import placement
from mvn_jax._runtime.modes import is_traced
from mvn_jax._runtime.placement import Home, float_type, float_type_of, to_host
from mvn_jax._runtime.types import Array
from mvn_jax._summary import Summary

Tap = Callable[[Piece], None] | None


def summary_of(data: Any, weights: Any, local: bool = False) -> tuple[Summary, Home | None]:
    """The summary of complete rows, and where results about them belong."""
    if isinstance(data, Summary) and weights is None:
        data.check_single()
        return data, _home(data.mean)
    source, needs = Source(data, weights), Needs()
    if is_traced((data, weights)) and not isinstance(data, jax.Array):
        weighted = _Weighted.of(source, needs, float_type(), complete_only=True)
        summary, centre = weighted.centred_summary()
        return dataclasses.replace(summary, mean=summary.mean + centre), None
    home = None if is_traced(weights) else _home(data)
    if isinstance(data, jax.Array) and (local or not _is_share(source)):
        rows = DeviceRows.of(source)
        needs.check_width(*rows.values.shape[::-1])
        summary = rows.summarized()
        if is_traced(summary) or _is_finite(summary):
            return summary, home
        _check_readable(data)
    reader = _read(source, Reader(needs, complete_only=True), local)
    if reader.summary is None:
        raise ValueError(NO_ROWS)
    return dataclasses.replace(
        reader.summary, empty_rows=reader.empty_rows, columns=reader.columns
    ), home


def dataset_of(source: Source, needs: Needs, sample_values: int = 0, tap: Tap = None) -> Dataset:
    """For an eager call. `sample_values` asks for evenly spaced rows; `tap` sees each piece."""
    data = source.data
    home = _home(data.mean if isinstance(data, Summary) else data)
    if isinstance(data, jax.Array) and not _is_share(source):
        dataset = _from_devices(source, needs, sample_values)
        if dataset is not None:
            return dataset
    return dataclasses.replace(_from_host(source, needs, sample_values, tap, np.float64), home=home)


def traced_dataset_of(source: Source, needs: Needs) -> Dataset:
    """Under a transformation: shapes cannot depend on traced values, and the dtypes are JAX's."""
    data, needs = source.data, needs._replace(padded=never)
    if isinstance(data, Summary) and is_traced(data):
        (summary,) = source.pieces()
        assert isinstance(summary, Summary)
        if needs.own_rows(len(summary.mean)):
            raise ValueError(ONLY_A_SUMMARY)
        return _of_summary(summary, source, needs, float_type(summary.root))
    dtype = float_type_of(data)
    known = not is_traced((data, source.mask, source.design))
    if known and (not isinstance(data, jax.Array) or placement.is_in_host_memory(data)):
        if is_traced(source.weights):
            return _with_traced_weights(source, needs, dtype)
        with jax.core.eval_context():
            return _from_host(source, needs, 0, None, dtype)

    rows = DeviceRows.of(source)
    with jax.core.eval_context():
        has_gaps = not is_traced(rows.values) and bool(jnp.isnan(rows.values).any())
    rows = rows.with_gaps_masked() if has_gaps else rows
    n, d = rows.values.shape
    needs.check_width(d, n)
    if rows.mask is None and needs.takes_summary(n, d):
        return _of_summary(rows.summarized(), source, needs, dtype)
    centred, counts = arrange.from_device(*rows, dtype=dtype)
    patterns = 1 if rows.mask is None else None
    return _dataset(centred, source, needs, rows.epsilon(), counts, patterns=patterns, length=n)


def _from_host(source: Source, needs: Needs, sample_values: int, tap: Tap, dtype: Any) -> Dataset:
    reader = _read(source, Reader(needs, source.leading, False, sample_values, tap), local=False)
    if not reader.used_rows:
        raise ValueError(NO_ROWS)
    counts = Counts(reader.used_rows, reader.empty_rows, reader.missing_cells)
    facts: dict[str, Any] = {
        "n": reader.total_weight,
        "columns": reader.columns,
        "sample": reader.sample(),
        "pieces": source.pieces if source.can_repeat and reader.has_all_rows else None,
        "is_shared": _is_share(source),
    }
    if not reader.kept:
        assert reader.summary is not None
        centred = arrange.from_summary(reader.summary, source.leading, dtype)
        return _dataset(centred, source, needs, reader.summary.epsilon, counts, **facts)

    rows = reader.all_rows()
    if reader.missing_cells and not reader.in_place and not facts["is_shared"]:
        rows = patterns.shorten(rows)
    facts["patterns"] = _pattern_count(rows, source.leading, facts["is_shared"]) if counts[2] else 1
    if facts["is_shared"]:
        values, design = rows.values[:, source.leading :], rows.values[:, : source.leading]
        parts = (values, ~np.isnan(values), rows.counts, design if source.leading else None)
        centred, _ = arrange.from_device(*jax.tree.map(hosts.spanning, parts), dtype=dtype)
    else:
        padded = needs.padded(reader.in_place)
        centred = arrange.from_host(rows, source.leading, dtype, padded, reader.in_place)
    length = reader.seen_rows if reader.in_place else None
    return _dataset(centred, source, needs, rows.epsilon, counts, length=length, **facts)


def _from_devices(source: Source, needs: Needs, sample_values: int) -> Dataset | None:
    """None if the host has to look at the rows, or has them in its memory anyway."""
    rows = DeviceRows.of(source)
    rows = jax.tree.map(
        lambda a: placement.with_auto_axes(a) if isinstance(a, jax.Array) else a, rows
    )
    (n, d), home = rows.values.shape, Home.of(source.data)
    needs.check_width(d, n)
    spans_hosts = not rows.values.is_fully_addressable
    facts: dict[str, Any] = {"home": home, "pieces": rows.chunks, "is_shared": spans_hosts}
    if rows.mask is None and needs.takes_summary(n, d):
        with jax.default_device(home.device):
            summary = rows.summarized()
        if _is_finite(summary):
            sample = rows.sample(sample_values)
            return _of_summary(to_host(summary), source, needs, np.float64, sample=sample, **facts)
    if placement.is_in_host_memory(rows.values):
        return None

    def in_precision(dtypes: list[Any]) -> Dataset:
        if not dtypes:  # the devices have no float64
            return dataclasses.replace(_from_host(source, needs, 0, None, np.float64), home=home)
        with placement.eagerly(home.device):
            masked = rows.with_gaps_masked()
            (data, anchor), counts = arrange.from_device(*masked, dtype=dtypes[0])
            anchor, counts = np.asarray(anchor), Counts(*map(int, counts))
            if not np.isfinite(anchor).all() or not counts.rows_used:
                _check_readable(rows.values)
                return in_precision([])  # which names the cause
            data = data if counts.missing_cells else dataclasses.replace(data, mask=None)
            finer = None if dtypes[0] == np.float64 else functools.partial(in_precision, dtypes[1:])
            more = {"n": float(data.n), "length": n, "finer": finer, "place": home.device}
            more["patterns"] = _distinct_everywhere(masked.patterns(), spans_hosts)
            return _dataset(
                Centred(data, anchor), source, needs, rows.epsilon(), counts, **facts | more
            )

    return in_precision(placement.precisions(rows.values))


class _Weighted(NamedTuple):
    """Known rows with traced weights. The rows are checked, centred and sorted on the host."""

    rows: Chunk
    weights: Array
    counts: Counts
    has_gaps: bool

    @classmethod
    def of(cls, source: Source, needs: Needs, dtype: Any, complete_only: bool = False) -> Any:
        reader = Reader(needs._replace(own_rows=always), source.leading, complete_only)
        with jax.core.eval_context():
            if not reader.read(source.without_weights().pieces()).used_rows:
                raise ValueError(NO_ROWS)
        rows, weights = reader.all_rows(), nan_if_invalid(jnp.asarray(source.weights, dtype))
        check_length("weights", len(weights), len(rows.values))
        gaps = np.isnan(rows.values[:, source.leading :])
        used, counted = np.flatnonzero(~gaps.all(axis=1)), weights > 0
        total, cells = counted[used].sum(dtype=dtype), gaps[used].sum(axis=1).astype(dtype)
        counts = Counts(total, counted.sum(dtype=dtype) - total, counted[used] @ cells)
        if len(used) < len(gaps) and not needs.own_rows(gaps.shape[1]):
            rows, weights = rows.rows(used), weights[used]
        return cls(rows, weights, counts, bool(reader.missing_cells))

    def centred_summary(self) -> tuple[Summary, np.ndarray]:
        """Of the rows less a centre, and that centre."""
        rows, dtype = self.rows, self.weights.dtype
        centre = rows.values.mean(axis=0).astype(dtype)
        n, mean, root, count = summarize_rows((rows.values - centre).astype(dtype), self.weights)
        return Summary(
            n, mean, root, count, self.counts.empty_rows, rows.epsilon, rows.columns
        ), centre


def _with_traced_weights(source: Source, needs: Needs, dtype: Any) -> Dataset:
    rows, weights, counts, has_gaps = weighted = _Weighted.of(source, needs, dtype)
    leading = source.leading
    n, d = rows.values[:, leading:].shape
    in_place, facts = needs.own_rows(d), {"columns": rows.columns}
    if not has_gaps and needs.takes_summary(n, d):
        summary, centre = weighted.centred_summary()
        mean = summary.mean + np.pad(centre[:leading], (0, d))  # covariates are not centred
        data, anchor = arrange.from_summary(dataclasses.replace(summary, mean=mean), leading, dtype)
        centred = Centred(data, anchor + centre[leading:])
        return _dataset(centred, source, needs, rows.epsilon, counts, **facts)
    facts |= {"patterns": _pattern_count(rows, leading, False), "length": n if in_place else None}
    if has_gaps and not in_place:
        rows, weights = patterns.lump(rows, weights)
    centred = arrange.from_host(rows, leading, dtype, False, in_place, weights)
    return _dataset(centred, source, needs, rows.epsilon, counts, **facts)


def _of_summary(
    summary: Summary, source: Source, needs: Needs, dtype: Any, **facts: Any
) -> Dataset:
    centred = arrange.from_summary(summary, source.leading, dtype)
    counts = Counts(summary.rows, summary.empty_rows, 0)
    return _dataset(
        centred, source, needs, summary.epsilon, counts, columns=summary.columns, **facts
    )


def _dataset(
    centred: Centred, source: Source, needs: Needs, epsilon: Any, counts: Counts, **facts: Any
) -> Dataset:
    (data, anchor), leading = centred, source.leading
    rows = (
        counts.rows_used
        if isinstance(counts.rows_used, jax.Array)
        else anchor.dtype.type(counts.rows_used)
    )
    marginals = describe(data, anchor, epsilon[leading:].astype(anchor.dtype), rows)
    names = facts.pop("columns", None)
    if names is None and (own := labels.names_of(source.data)):  # a frame with a traced mask
        names = (None,) * leading + own
    facts = {
        "n": data.n,
        "patterns": 1,
        "place": placement.host_device(),
        "index": source.index,
    } | facts
    return Dataset(
        data,
        marginals,
        needs,
        counts=counts,
        columns=names and names[leading:],
        design_epsilon=epsilon[:leading],
        **facts,
    )


def _read(source: Source, reader: Reader, local: bool) -> Reader:
    if local or not _is_share(source):
        return reader.read(source.pieces())
    return hosts.read_everywhere(reader, source.pieces())


def _is_share(source: Source) -> bool:
    """Whether these rows are one process's part of the data."""
    data = source.data
    if not hosts.is_cluster() or isinstance(data, Summary) or is_traced((data, source.weights)):
        return False
    return not isinstance(data, jax.Array) or data.is_fully_addressable


def _pattern_count(rows: Chunk, leading: int, is_shared: bool) -> int:
    missing = np.isnan(rows.values[:, leading:])
    keys = patterns.distinct(patterns.pattern_keys(missing))
    keys = keys[keys != patterns.pattern_keys(np.ones((1, missing.shape[1]), bool))]
    return _distinct_everywhere(keys, is_shared)


def _distinct_everywhere(keys: np.ndarray, is_shared: bool) -> int:
    if is_shared:
        keys = np.concatenate([arrays["keys"] for _, arrays in hosts.exchange(None, keys=keys)])
    return len(patterns.distinct(keys))


def _home(array: Any) -> Home | None:
    return Home.of(array) if isinstance(array, jax.Array) and not is_traced(array) else None


def _is_finite(summary: Summary) -> bool:
    return bool(np.isfinite(summary.mean).all() and np.asarray(summary.n) > 0)


def _check_readable(array: jax.Array) -> None:
    if not array.is_fully_addressable:
        raise ValueError("the array that spans hosts has no rows, or values that are not finite")
