"""Join what the processes of a `jax.distributed` cluster have each read."""

import dataclasses
import functools
import hashlib
import io
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mvn_jax._arrays.labels import column_order
from mvn_jax._data.chunks import Chunk, Piece
from mvn_jax._data.patterns import distinct, shorten
from mvn_jax._data.reader import Reader, Tally
from mvn_jax._io.names import plain_names
from mvn_jax._runtime.placement import host_device
from mvn_jax._runtime.types import Array, Names
from mvn_jax._summary import Summary

Json = Any  # whatever `json` can write
Arrays = dict[str, Array]


def is_cluster() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


class _Share(NamedTuple):
    """What one process tells the others about its rows."""

    tally: Tally
    columns: Names
    digest: str  # of its numbers
    length: int  # of its kept rows, or of the stand-ins for its summary
    arrays: Arrays  # `epsilon`, and for complete rows `mean` and `root`


def read_everywhere(reader: Reader, pieces: Iterable[Piece]) -> Reader:
    """Read this process's share. If one fails, every process raises.

    Complete shares are merged into one summary. With gaps each process keeps its own rows, as many
    as any other, the last of them of weight zero.
    """
    shares = _read_and_tell(reader, pieces)
    filled = {process: share for process, share in enumerate(shares) if share.tally.used_rows}
    if not filled:
        return reader
    if len(filled) == len(shares) and len({share.digest for share in shares}) == 1:
        raise ValueError(
            "every process gave the same rows, which would count them more than once. Give each "
            "its own share, or fit summarize(data, local=True)"
        )
    first = next(iter(filled.values()))
    orders = {process: _order_of(process, share, first) for process, share in filled.items()}

    tally = functools.reduce(Tally.plus, (share.tally for share in shares))
    joined = dataclasses.replace(
        reader, tally=tally, columns=first.columns, samples=[], summary=None, kept=[]
    )
    if all("root" in share.arrays for share in filled.values()):
        joined.summary = functools.reduce(Summary.merge, map(_summary_of, filled.values()))
        return joined

    length = max(share.length for share in filled.values())
    epsilon = np.max(
        [filled[process].arrays["epsilon"][order] for process, order in orders.items()], axis=0
    )
    values, weights = np.full((length, len(epsilon)), np.nan), np.zeros(length)
    if (order := orders.get(jax.process_index())) is not None:
        own = reader.all_rows().select(order)
        values[: len(own.values)], weights[: len(own.values)] = own.values, own.counts
    joined.kept = [Chunk(values, weights, epsilon, first.columns)]
    return joined


def _read_and_tell(reader: Reader, pieces: Iterable[Piece]) -> list[_Share]:
    try:
        own = _own_share(reader.read(pieces))
    except Exception as error:  # whatever it is, the others must not wait for this process
        message = str(error) or type(error).__name__
        raise _first_error(exchange({"error": message})) from error
    facts = own._asdict()
    arrays = facts.pop("arrays")
    answers = exchange(facts, **arrays)
    if any("error" in facts for facts, _ in answers):
        raise _first_error(answers)
    return [_received(arrays=arrays, **facts) for facts, arrays in answers]


def _first_error(answers: list[tuple[Json, Arrays]]) -> ValueError:
    process = next(process for process, (facts, _) in enumerate(answers) if "error" in facts)
    return ValueError(f"process {process}: {answers[process][0]['error']}")


def _own_share(reader: Reader) -> _Share:
    columns = reader.columns and plain_names(reader.columns)
    if reader.in_place:
        raise ValueError("a mean or a covariance for each row needs all rows in one process")
    if not reader.tally.used_rows:
        return _Share(reader.tally, columns, "", 0, {})
    arrays: Arrays
    if reader.kept:
        rows = reader.kept[0] = shorten(reader.all_rows())
        arrays, numbers, length = {"epsilon": rows.epsilon}, rows.values, len(rows.values)
    else:
        summary = reader.whole_summary()
        arrays = {"mean": summary.mean, "root": summary.root, "epsilon": summary.epsilon}
        numbers, length = np.vstack([summary.mean, summary.root]), 2 * len(summary.mean)
    digest = hashlib.sha256(np.ascontiguousarray(numbers).data).hexdigest()
    return _Share(reader.tally, columns, digest, length, arrays)


def _received(tally: Json, columns: Json, digest: str, length: int, arrays: Arrays) -> _Share:
    return _Share(Tally(*tally), columns and plain_names(columns), digest, length, arrays)


def _order_of(process: int, share: _Share, first: _Share) -> list[int]:
    """Where the columns of the first share are in this one."""
    width, wanted_width = len(share.arrays["epsilon"]), len(first.arrays["epsilon"])
    try:
        order = column_order(share.columns, width, first.columns, wanted_width)
    except ValueError as error:
        raise ValueError(f"process {process} does not match the others: {error}") from None
    return order or list(range(width))


def _summary_of(share: _Share) -> Summary:
    mean, root, epsilon = (share.arrays[name] for name in ("mean", "root", "epsilon"))
    n, rows = share.tally.total_weight, share.tally.used_rows
    return Summary(n, mean, root, rows, 0, epsilon, share.columns)


def count_distinct(keys: np.ndarray, is_shared: bool) -> int:
    """How many different keys there are, in this process or in all together."""
    if is_shared:
        keys = np.concatenate([arrays["keys"] for _, arrays in exchange(None, keys=keys)])
    return len(distinct(keys))


def spanning(local: np.ndarray) -> jax.Array:
    """An array of every process's rows, each of which stays in its process."""
    devices = {
        device.process_index: device for device in reversed(jax.devices(host_device().platform))
    }
    mesh = Mesh([devices[process] for process in sorted(devices)], ("processes",))
    sharding = NamedSharding(mesh, PartitionSpec("processes"))
    return jax.make_array_from_process_local_data(sharding, np.ascontiguousarray(local))


def exchange(facts: Json, **arrays: Array) -> list[tuple[Json, Arrays]]:
    """What each process gave. It crosses as bytes, which nothing rounds."""
    from jax.experimental.multihost_utils import process_allgather

    buffer = io.BytesIO()
    for array in (np.array(json.dumps([facts, list(arrays)])), *arrays.values()):
        np.save(buffer, array)
    message = buffer.getvalue()
    length = np.array([len(message)], np.int64).view(np.uint8)
    lengths = np.array(process_allgather(length)).view(np.int64).ravel()
    padded = process_allgather(np.frombuffer(message.ljust(lengths.max(), b"\0"), np.uint8))
    return [_unpack(io.BytesIO(bytes(row))) for row in padded]


def _unpack(buffer: io.BytesIO) -> tuple[Json, Arrays]:
    facts, names = json.loads(str(np.load(buffer)))
    return facts, {name: np.load(buffer) for name in names}
