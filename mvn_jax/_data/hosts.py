"""Join what the processes of a `jax.distributed` cluster have each read."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mvn_jax._arrays.labels import column_order
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.patterns import shorten
from mvn_jax._data.reader import Reader
from mvn_jax._runtime.placement import host_device
from mvn_jax._summary import Summary

_COUNTS = ("used_rows", "empty_rows", "missing_cells", "total_weight")


def is_cluster() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def read_everywhere(reader: Reader, pieces: Iterable[Piece]) -> Reader:
    """Read this process's share. If one fails, every process raises.

    Complete shares are merged into one summary. With gaps each process keeps its own rows, as many
    as any other, the last of them of weight zero.
    """
    try:
        facts, arrays = _describe(reader.read(pieces))
    except Exception as error:  # whatever it is, the others must not wait for this process
        facts, arrays = {"error": str(error) or type(error).__name__}, {}
    shares = exchange(facts, **arrays)
    for process, (facts, _) in enumerate(shares):
        if "error" in facts:
            raise ValueError(f"process {process}: {facts['error']}")
    filled = {process: share for process, share in enumerate(shares) if share[0]["used_rows"]}
    if len(filled) == len(shares) and len({facts["digest"] for facts, _ in shares}) == 1:
        raise ValueError(
            "every process gave the same rows, which would count them more than once. Give each "
            "its own share, or fit summarize(data, local=True)"
        )
    if not filled:
        return reader
    names = [facts["columns"] and tuple(map(_name, facts["columns"])) for facts, _ in shares]
    first = next(iter(filled))
    width, orders = len(filled[first][1]["epsilon"]), {}
    for process, (_, arrays) in filled.items():
        try:
            orders[process] = column_order(
                names[process], len(arrays["epsilon"]), names[first], width
            )
        except ValueError as error:
            raise ValueError(f"process {process} does not match the others: {error}") from None

    totals: dict[str, Any] = {name: sum(facts[name] for facts, _ in shares) for name in _COUNTS}
    joined = dataclasses.replace(
        reader, **totals, columns=names[first], samples=[], summary=None, kept=[]
    )
    if all("root" in arrays for _, arrays in filled.values()):
        for process, (facts, arrays) in filled.items():
            parts = (arrays["mean"], arrays["root"], facts["used_rows"], 0, arrays["epsilon"])
            summary = Summary(facts["total_weight"], *parts, names[process])
            joined.summary = summary if joined.summary is None else joined.summary.merge(summary)
        return joined

    size = max(facts["stand_ins"] for facts, _ in filled.values())
    epsilon = np.max(
        [arrays["epsilon"][orders[j] or slice(None)] for j, (_, arrays) in filled.items()], axis=0
    )
    rows = Chunk(np.full((size, width), np.nan), np.zeros(size), epsilon, names[first])
    if (me := jax.process_index()) in filled:
        own = reader.all_rows().select(orders[me] or range(width))
        rows.values[: len(own.values)], rows.counts[: len(own.values)] = own.values, own.counts
    joined.kept = [rows]
    return joined


def spanning(local: np.ndarray) -> jax.Array:
    """An array of every process's rows, each of which stays in its process."""
    devices = {
        device.process_index: device for device in reversed(jax.devices(host_device().platform))
    }
    mesh = Mesh([devices[process] for process in sorted(devices)], ("processes",))
    sharding = NamedSharding(mesh, PartitionSpec("processes"))
    return jax.make_array_from_process_local_data(sharding, np.ascontiguousarray(local))


def exchange(facts: Any, **arrays: Any) -> list[tuple[Any, dict[str, np.ndarray]]]:
    """What each process gave. It crosses as bytes, which nothing rounds."""
    from jax.experimental.multihost_utils import process_allgather

    buffer = io.BytesIO()
    for array in (np.array(json.dumps([facts, list(arrays)], default=str)), *arrays.values()):
        np.save(buffer, array)
    message = buffer.getvalue()
    length = np.array([len(message)], np.int64).view(np.uint8)
    lengths = np.array(process_allgather(length)).view(np.int64).ravel()
    padded = process_allgather(np.frombuffer(message.ljust(lengths.max(), b"\0"), np.uint8))
    return [_unpack(io.BytesIO(bytes(row))) for row in padded]


def _unpack(buffer: io.BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    facts, names = json.loads(str(np.load(buffer)))
    return facts, {name: np.load(buffer) for name in names}


def _describe(reader: Reader) -> tuple[dict[str, Any], dict[str, Any]]:
    facts = {name: getattr(reader, name) for name in (*_COUNTS, "columns")}
    if reader.in_place:
        raise ValueError("a mean or a covariance for each row needs all rows in one process")
    if not reader.used_rows:
        return facts, {}
    if reader.kept:
        rows = reader.kept[0] = shorten(reader.all_rows())
        arrays, content, count = {"epsilon": rows.epsilon}, rows.values, len(rows.values)
    else:
        assert reader.summary is not None
        arrays = {name: getattr(reader.summary, name) for name in ("mean", "root", "epsilon")}
        content, count = np.vstack([arrays["mean"], arrays["root"]]), 2 * len(arrays["mean"])
    digest = hashlib.sha256(np.ascontiguousarray(content).data).hexdigest()
    return facts | {"digest": digest, "stand_ins": count}, arrays


def _name(name: Any) -> Any:
    return tuple(name) if isinstance(name, list) else name  # JSON has no tuples
