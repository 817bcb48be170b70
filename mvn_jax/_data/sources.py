"""Every kind of host data as a stream of pieces: chunks of rows, and stored summaries."""

import logging
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mvn_jax._core.summary import Summary, column_order
from mvn_jax._data.arrays import Names, as_numbers, as_table, check_width, is_frame
from mvn_jax._io.moments import Moments
from mvn_jax._io.table import Table, read
from mvn_jax._kernels.weights import check_weights

CHUNK_VALUES = 2**20


class Chunk(NamedTuple):
    values: np.ndarray
    weights: np.ndarray | None
    columns: Names


Piece = Chunk | Summary


def pieces(data: Any, weights: Any) -> Iterator[Piece]:
    """Read `data` once. `weights` has one entry for each of its rows, or names a column."""
    named = weights if isinstance(weights, str) else None
    stream = _unweighted_pieces(data, named)
    if weights is not None and named is None:
        _check_row_order(data, weights)
        stream = _with_weights(stream, as_weights(weights))
    return _joined(_aligned(stream))


def as_weights(weights: Any) -> Any:
    weights = as_numbers(weights, "weights")
    if weights.ndim != 1:
        raise ValueError(f"weights must have shape (n,), one per row, not {weights.shape}")
    check_weights(weights)
    return weights


def _check_row_order(data: Any, weights: Any) -> None:
    """Weights go by position, which is not what two shuffled pandas indexes suggest."""
    if hasattr(data, "iloc") and hasattr(weights, "iloc"):
        ours, theirs = data.index, weights.index
        if len(ours) == len(theirs) and not ours.equals(theirs) and ours.isin(theirs).all():
            raise ValueError(
                "the weights have the index of the data in another order. Pass "
                "weights.loc[data.index] to match by label, or weights.to_numpy() by position"
            )


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _table_pieces(table: Table) -> Iterator[Piece]:
    check_width((None, len(table.columns)))
    if table.rows_only:
        yield Chunk(np.empty((0, len(table.columns))), None, table.labels)
    for piece in table.pieces():
        if isinstance(piece, Moments):
            yield Summary(*piece[:5], table.labels)
        else:
            yield Chunk(piece.values, piece.weights, table.labels)


def _unweighted_pieces(data: Any, weights_column: str | None) -> Iterator[Piece]:
    if isinstance(data, Summary) and weights_column is not None:
        raise ValueError("a Summary has no rows to weight; give the weights to summarize")
    if isinstance(data, Table) and weights_column is not None:
        raise ValueError("name the column of weights in mvn.read")
    if isinstance(data, Summary | Chunk):
        yield data
    elif isinstance(data, Table):
        yield from _table_pieces(data)
    elif is_path(data) or (isinstance(data, list | tuple) and data and all(map(is_path, data))):
        table = read(data, weights=weights_column)
        yield from _table_pieces(table)
        for note in table.notes:  # the caller has no table to ask
            logging.getLogger("mvn_jax").warning("%s", note)
    elif _is_stream(data):
        yield from _stream_pieces(data, weights_column)
    elif isinstance(data, np.memmap):
        yield from _mapped_pieces(data, weights_column)
    else:
        yield _chunk(data, weights_column)


def _is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and (
            isinstance(data[0], Summary | Table) or len(getattr(data[0], "shape", ())) == 2
        )
    return isinstance(data, Iterable) and not (hasattr(data, "__array__") or isinstance(data, dict))


def _stream_pieces(stream: Iterable[Any], weights_column: str | None) -> Iterator[Piece]:
    count, shapes = 0, set()
    for count, item in enumerate(stream, 1):  # noqa: B007
        shapes.add(
            getattr(item, "shape", None)
            or (np.shape(item) if type(item) in (list, tuple) else None)
        )
        if isinstance(item, Summary | Chunk | Table) or is_path(item):
            yield from _unweighted_pieces(item, weights_column)
        else:
            yield _chunk(item, weights_column)
    shape = shapes.pop() if len(shapes) == 1 else None
    if shape and len(shape) == 1 and 1 < shape[0] < count:
        raise ValueError(
            f"the iterator gave {count:,} vectors of length {shape[0]}, which could be rows or "
            f"pieces of one column; yield arrays of shape (1, {shape[0]}) or ({shape[0]}, 1)"
        )


def _mapped_pieces(data: np.memmap, weights_column: str | None) -> Iterator[Chunk]:
    whole = _chunk(data, weights_column)
    mapping: Any = data
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    for chunk in split(whole):
        yield chunk
        # Pages that have been read would otherwise count as this process's memory.
        if data.mode == "r" and mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def split(chunk: Chunk, most_values: int | None = None) -> Iterator[Chunk]:
    values, weights, columns = chunk
    d = values.shape[1]
    size = 2 * _chunk_rows(d) if most_values is None else -(-most_values // d)
    for start in range(0, max(1, len(values)), size):
        rows = slice(start, start + size)
        yield Chunk(values[rows], None if weights is None else weights[rows], columns)


def _chunk(data: Any, weights_column: str | None) -> Chunk:
    values, columns = as_table(data)
    values = np.asarray(values)
    if weights_column is None:
        return Chunk(values, None, columns)
    if not is_frame(data) or columns is None or weights_column not in columns:
        raise ValueError(f"the data have no column {weights_column!r} to take the weights from")
    index = columns.index(weights_column)
    weights = as_weights(values[:, index]).astype(np.float64)
    return Chunk(np.delete(values, index, axis=1), weights, columns[:index] + columns[index + 1 :])


def _with_weights(stream: Iterator[Piece], weights: Any) -> Iterator[Chunk]:
    seen = 0
    for piece in stream:
        if isinstance(piece, Summary):
            raise ValueError("a Summary has no rows to weight; give the weights to summarize")
        start, seen = seen, seen + len(piece.values)
        if seen <= len(weights):
            yield piece._replace(weights=np.asarray(weights[start:seen], np.float64))
    if seen != len(weights):
        raise ValueError(
            f"weights must have one entry per row: got {len(weights):,} for {seen:,} rows"
        )


def _aligned(stream: Iterator[Piece]) -> Iterator[Piece]:
    """Put the columns of every piece in the order of the first."""
    names: Names = None
    width = 0
    for number, piece in enumerate(stream, 1):
        count = len(piece.mean) if isinstance(piece, Summary) else piece.values.shape[1]
        if isinstance(piece, Chunk) and piece.values.shape == (0, 1) and piece.columns is None:
            continue  # an empty list says nothing about the width
        names, width = names or piece.columns, width or count
        try:
            order = column_order(piece.columns, count, names, width)
        except ValueError as error:
            raise ValueError(f"chunk {number} does not match those before it: {error}") from None
        if isinstance(piece, Summary):
            yield piece if order is None else piece.select(order)
        else:
            yield Chunk(
                piece.values if order is None else piece.values[:, order], piece.weights, names
            )


def _joined(stream: Iterator[Piece]) -> Iterator[Piece]:
    """Join short chunks: each merge of summaries costs d^3, and adds its rounding."""
    waiting: list[Chunk] = []
    rows = 0
    for piece in stream:
        short = (
            isinstance(piece, Chunk) and len(piece.values) < _chunk_rows(piece.values.shape[1]) // 4
        )
        if isinstance(piece, Chunk) and short:
            # An iterator may reuse its buffer for the next chunk.
            waiting.append(piece._replace(values=piece.values.copy(order="K")))
            rows += len(piece.values)
        if waiting and (not short or rows >= _chunk_rows(waiting[0].values.shape[1])):
            yield concatenate(waiting)
            waiting, rows = [], 0
        if not short:
            yield piece
    if waiting:
        yield concatenate(waiting)


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    chunks = [chunk for chunk in chunks if len(chunk.values)] or chunks[-1:]
    if len(chunks) == 1:
        return chunks[0]
    weights = None
    if any(chunk.weights is not None for chunk in chunks):
        weights = np.concatenate([weights_of(chunk) for chunk in chunks])
    return Chunk(np.concatenate([chunk.values for chunk in chunks]), weights, chunks[-1].columns)


def weights_of(chunk: Chunk) -> np.ndarray:
    return np.ones(len(chunk.values)) if chunk.weights is None else chunk.weights


def _chunk_rows(d: int) -> int:
    return max(CHUNK_VALUES // d, 8 * d)
