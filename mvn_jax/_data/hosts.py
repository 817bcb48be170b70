"""Join what the processes of a `jax.distributed` cluster have each read."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from mvn_jax._core.summary import Summary, column_order
from mvn_jax._data.reader import Reader
from mvn_jax._data.sources import Chunk, Piece, weights_of

_COUNTS = ("used_rows", "empty_rows", "missing_cells")


def read_everywhere(reader: Reader, data: Any, weights: Any) -> Reader:
    """Read this process's share, and return all shares. If one fails, every process raises."""
    try:
        message = _encode(reader.read(data, weights))
    except Exception as error:  # whatever it is, the others must not wait for this process
        message = _pack({"error": str(error) or type(error).__name__})
    messages = _all_gather(message)
    shares = [_unpack(message) for message in messages]
    for process, (facts, _) in enumerate(shares):
        if "error" in facts:
            raise ValueError(f"process {process}: {facts['error']}")
    if len(set(messages)) == 1 and shares[0][0]["used_rows"]:
        raise ValueError(
            "every process gave the same rows, which would count them more than once. Give each "
            "its own share, or fit summarize(data, local=True)"
        )

    parts: list[Piece] = []
    first = None
    for process, (facts, arrays) in enumerate(shares):
        if not facts["used_rows"]:
            continue
        columns = facts["columns"] and tuple(facts["columns"])
        width = arrays["values" if "values" in arrays else "root"].shape[1]
        first = first or (columns, width)
        try:
            column_order(columns, width, *first)
        except ValueError as error:
            raise ValueError(f"process {process} does not match the others: {error}") from None
        if "values" in arrays:
            parts.append(Chunk(arrays["values"], arrays["weights"], columns))
        else:
            parts.append(
                Summary(facts["n"], arrays["mean"], arrays["root"], facts["used_rows"], 0, columns)
            )
    joined = Reader(reader.complete_only, keep_rows=False, sample_values=0).read(iter(parts), None)
    totals: dict[str, Any] = {name: sum(facts[name] for facts, _ in shares) for name in _COUNTS}
    return dataclasses.replace(joined, **totals)


def _encode(reader: Reader) -> bytes:
    facts = {name: getattr(reader, name) for name in (*_COUNTS, "columns")}
    if reader.kept:
        rows = reader.all_rows()
        return _pack(facts, values=rows.values, weights=weights_of(rows))
    if reader.summary is None:
        return _pack(facts)
    n = np.asarray(reader.summary.n).item()
    return _pack(facts | {"n": n}, mean=reader.summary.mean, root=reader.summary.root)


def _pack(facts: dict[str, Any], **arrays: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    for array in (np.array(json.dumps([facts, list(arrays)], default=str)), *arrays.values()):
        np.save(buffer, array)
    return buffer.getvalue()


def _unpack(message: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    buffer = io.BytesIO(message)
    facts, names = json.loads(str(np.load(buffer)))
    return facts, {name: np.load(buffer) for name in names}


def _all_gather(message: bytes) -> list[bytes]:
    """Bytes, because they cross unrounded whether or not x64 is on."""
    from jax.experimental.multihost_utils import process_allgather

    length = np.array([len(message)], np.int64).view(np.uint8)
    lengths = np.array(process_allgather(length)).view(np.int64).ravel()
    padded = process_allgather(np.frombuffer(message.ljust(lengths.max(), b"\0"), np.uint8))
    return [bytes(row[:length]) for row, length in zip(padded, lengths, strict=True)]
