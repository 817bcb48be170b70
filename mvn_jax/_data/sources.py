"""Every kind of host data as a stream of pieces: chunks of rows, and summaries."""

import functools
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mvn_jax._arrays import labels
from mvn_jax._arrays.numbers import Numbers, RowIndex, as_frame, as_numbers, is_foreign
from mvn_jax._arrays.wording import listing
from mvn_jax._data.chunks import Chunk, Piece, chunk_rows, concatenate
from mvn_jax._io.moments import FileMoments
from mvn_jax._io.table import Table, read
from mvn_jax._kernels.weights import check_weights
from mvn_jax._runtime.programs import in_place
from mvn_jax._runtime.types import Array, Names
from mvn_jax._summary import Summary

_NO_ROWS_IN_A_SUMMARY = "a Summary has no rows to give {}; pass the rows"


class Source:
    """Data with all that goes with their rows. Unless they are an iterator, it can be read again.

    `weights` has an entry for each row, or names a column. The `covariates` are named columns,
    which then come first, or else a `design` is put there. `columns` are the others, if their
    order is already settled.

    Nothing is opened or checked before it is used. In a cluster, every error then comes out of
    `pieces`, where the other processes learn of it.
    """

    def __init__(
        self,
        data: Any,
        weights: object = None,
        mask: object = None,
        covariates: Names = None,
        design: Array | None = None,
        columns: Names = None,
    ) -> None:
        self.data, self.given_weights, self.given_mask = data, weights, mask
        self.covariates, self.design, self.columns = covariates or (), design, columns
        self.weights_column = weights if isinstance(weights, str) else None
        self._has_told_notes = False

    @functools.cached_property
    def index(self) -> RowIndex | None:
        return labels.row_index(self.data)

    @functools.cached_property
    def weights(self) -> Array | None:
        given = self.given_weights
        return None if isinstance(given, str | None) else as_weights(given)

    @functools.cached_property
    def mask(self) -> Numbers | None:
        return None if self.given_mask is None else as_mask(self.given_mask)

    @functools.cached_property
    def _table(self) -> Table | None:
        """Of data that were given as paths."""
        return read(self.data, weights=self.weights_column) if _is_files(self.data) else None

    @property
    def can_repeat(self) -> bool:
        return not _is_stream(self.data) or isinstance(self.data, list | tuple)

    @property
    def has_means(self) -> bool:
        return not isinstance(self.data, Table) or self.data.has_means

    def check_indexes(self) -> None:
        weights, mask = labels.row_index(self.given_weights), labels.row_index(self.given_mask)
        labels.check_same_rows(data=self.index, weights=weights, mask=mask)

    def with_weights(self, weights: Array) -> "Source":
        return Source(
            self.data, weights, self.given_mask, self.covariates, self.design, self.columns
        )

    def pieces(self) -> Iterator[Piece]:
        self.check_indexes()
        table = self._table
        stream = _pieces(self.data, self.weights_column) if table is None else _table_pieces(table)
        stream = _aligned(stream)
        if self.mask is not None:
            stream = _beside(stream, self.mask.values, "mask", self._masked)
        if self.weights is not None:
            stream = _beside(stream, self.weights, "weights", _weighted)
        stream = map(self._ordered, stream)
        if table is not None or _is_stream(self.data) or isinstance(self.data, Table):
            stream = _joined(stream)
        if self.design is not None:
            stream = _beside(_split(stream), self.design, "design", _with_design)
        yield from stream
        if table is not None and not self._has_told_notes:  # the caller has no table to ask
            self._has_told_notes = True
            for note in table.notes:
                logging.getLogger("mvn_jax").warning("%s", note)

    def _masked(self, chunk: Chunk, mask: Array) -> Chunk:
        assert self.mask is not None
        mask = labels.in_order(np.asarray(mask), self.mask.columns, chunk.columns, "the mask")
        if mask.shape != chunk.values.shape:
            raise ValueError(
                f"mask has {mask.shape[1]} columns, but the data {chunk.values.shape[1]}"
            )
        return chunk._replace(values=np.where(mask, chunk.values, np.nan))

    def _ordered(self, piece: Piece) -> Piece:
        if not self.covariates and (self.columns is None or piece.columns is None):
            return piece
        there, count = piece.columns or (), len(piece.epsilon)
        if absent := [name for name in self.covariates if name not in there]:
            raise ValueError(
                f"the data lack the covariates {absent}; their columns are {listing(there)}"
            )
        first = [there.index(name) for name in self.covariates]
        rest = sorted(set(range(count)) - set(first))
        if not rest:
            raise ValueError("every column is a covariate, which leaves nothing to fit")
        try:
            names = tuple(there[place] for place in rest)
            order = labels.column_order(names, len(rest), self.columns, len(self.columns or rest))
        except ValueError as error:
            raise ValueError(f"the data do not match the estimates: {error}") from None
        places = first + [rest[place] for place in order or range(len(rest))]
        return piece if places == list(range(count)) else piece.select(places)


def as_table(data: object, name: str = "data") -> Numbers:
    """Numbers of shape (n, d). A vector is one column."""
    numbers = as_numbers(data, name)
    if numbers.values.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n, d) or (n,), not {numbers.values.shape}")
    if numbers.values.shape[1:] == (0,):
        raise ValueError("the data are empty: they have no columns")
    values = _as_column(numbers.values) if numbers.values.ndim == 1 else numbers.values
    return numbers._replace(values=values, epsilon=numbers.epsilon + np.zeros(values.shape[1]))


@in_place
def _as_column(vector: Array) -> Array:
    """A program, as JAX would keep one of its own for every length."""
    return vector[:, None]


def as_weights(given: object) -> Array:
    weights = as_numbers(given, "weights").values
    if weights.ndim != 1:
        raise ValueError(f"weights must have shape (n,), one per row, not {weights.shape}")
    check_weights(weights)
    return weights


def as_mask(mask: object) -> Numbers:
    numbers = as_table(mask, "mask")
    if numbers.values.dtype.kind not in "biu":
        raise ValueError(f"mask must be boolean, True where observed; got {numbers.values.dtype}")
    return numbers._replace(values=numbers.values.astype(bool))


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_files(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(map(is_path, data))
    return is_path(data)


def _is_stream(data: object) -> bool:
    if isinstance(data, Chunk):
        return False
    if isinstance(data, list | tuple):
        first = data[0] if data else None
        return isinstance(first, Summary | Table) or len(getattr(first, "shape", ())) == 2
    return isinstance(data, Iterable) and not (hasattr(data, "__array__") or isinstance(data, dict))


def _pieces(data: Any, weights_column: str | None) -> Iterator[Piece]:
    if isinstance(data, Summary | Table) and weights_column is not None:
        raise ValueError(
            "name the column of weights in mvn.read"
            if isinstance(data, Table)
            else _NO_ROWS_IN_A_SUMMARY.format("weights")
        )
    if isinstance(data, Summary):
        data.check_single()
        yield data
    elif isinstance(data, Table):
        yield from _table_pieces(data)
    elif is_path(data):
        yield from Source(data, weights_column).pieces()
    elif _is_stream(data):
        yield from _stream_pieces(data, weights_column)
    elif isinstance(data, np.memmap) or (isinstance(data, np.ndarray) and is_foreign(data.dtype)):
        yield from _sliced_pieces(data, weights_column)
    else:
        yield _chunk(data, weights_column)


def _table_pieces(table: Table) -> Iterator[Piece]:
    if table.rows_only:  # so that the width is known, and can be refused, before any row is read
        yield _chunk(np.empty((0, len(table.columns))), None)._replace(columns=table.labels)
    for piece in table.pieces():
        kind: Any = Summary if isinstance(piece, FileMoments) else Chunk
        yield kind(*piece, table.labels)


def _stream_pieces(stream: Iterable[object], weights_column: str | None) -> Iterator[Piece]:
    count, shapes = 0, set()
    for item in stream:
        count += 1
        shapes.add(_shape_of(item))
        if isinstance(item, Summary | Table) or is_path(item):
            yield from _pieces(item, weights_column)
        else:
            yield _chunk(item, weights_column)
    shape = shapes.pop() if len(shapes) == 1 else None
    if shape and len(shape) == 1 and 1 < shape[0] < count:
        raise ValueError(
            f"the iterator gave {count:,} vectors of length {shape[0]}, which could be rows or "
            f"pieces of one column; yield arrays of shape (1, {shape[0]}) or ({shape[0]}, 1)"
        )


def _shape_of(item: object) -> tuple[int, ...] | None:
    if isinstance(item, list | tuple) and not isinstance(item, Chunk):
        return np.shape(item)
    return getattr(item, "shape", None)


def _sliced_pieces(data: np.ndarray, weights_column: str | None) -> Iterator[Chunk]:
    """Of an array that lies in a file, or that has to be converted: never all of it at once."""
    if data.ndim not in (1, 2) or not data.size:
        yield _chunk(data, weights_column)
        return
    size = 2 * chunk_rows(data[0].size)
    for start in range(0, len(data), size):
        yield _chunk(data[start : start + size], weights_column)
        _release_pages(data)


def _release_pages(data: np.ndarray) -> None:
    """Those that have been read would otherwise count as this process's memory."""
    if not isinstance(data, np.memmap) or data.mode != "r":
        return
    mapping: object = data
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _chunk(data: object, weights_column: str | None) -> Chunk:
    if isinstance(data, Chunk):
        return data
    values, index, columns, epsilon, _ = as_table(data)
    if index is not None and len(index) == len(columns or ()) > 1 and tuple(index) == columns:
        _refuse_matrix(np.asarray(values))
    chunk = Chunk(np.asarray(values), None, epsilon, columns)
    if weights_column is None:
        return chunk
    if as_frame(data) is None or columns is None or weights_column not in columns:
        raise ValueError(f"the data have no column {weights_column!r} to take the weights from")
    place = columns.index(weights_column)
    others = chunk.select([j for j in range(len(columns)) if j != place])
    return _weighted(others, as_weights(chunk.values[:, place]))


def _refuse_matrix(square: np.ndarray) -> None:
    if (square.diagonal() > 0).all() and np.allclose(square, square.T, 1e-6, 0, equal_nan=True):
        raise ValueError(
            "the frame is a covariance or correlation matrix, not rows. To fit it as that of n "
            "rows, pass mvn.Summary.from_moments(n, np.zeros(len(matrix)), matrix * (n - 1) / n)"
        )


def _weighted(chunk: Chunk, weights: Array) -> Chunk:
    if chunk.weights is not None:
        raise ValueError("the weights are given twice: to mvn.read, and again here")
    return chunk._replace(weights=np.asarray(weights, np.float64))


def _with_design(chunk: Chunk, design: Array) -> Chunk:
    values, _, _, epsilon, _ = as_table(np.asarray(design))
    joint = np.concatenate([values, chunk.values], axis=1, dtype=np.float64)
    covariates = tuple(("covariate", j) for j in range(len(epsilon)))
    names = None if chunk.columns is None else covariates + chunk.columns
    return Chunk(joint, chunk.weights, np.concatenate([epsilon, chunk.epsilon]), names)


def _beside(
    stream: Iterator[Piece], per_row: Array, name: str, join: Callable[[Chunk, Array], Chunk]
) -> Iterator[Chunk]:
    """Each chunk joined with its own rows of `per_row`."""
    seen = 0
    for piece in stream:
        if isinstance(piece, Summary):
            what = name if name == "weights" else f"a {name}"
            raise ValueError(_NO_ROWS_IN_A_SUMMARY.format(what))
        start, seen = seen, seen + len(piece.values)
        if seen <= len(per_row):
            yield join(piece, per_row[start:seen])
    check_length(name, len(per_row), seen)


def check_length(name: str, length: int, rows: int) -> None:
    if length != rows:
        raise ValueError(f"{name} must have one entry per row: got {length:,} for {rows:,} rows")


def _split(stream: Iterator[Piece]) -> Iterator[Piece]:
    for piece in stream:
        yield from [piece] if isinstance(piece, Summary) else piece.split()


def _aligned(stream: Iterator[Piece]) -> Iterator[Piece]:
    """Put the columns of every piece in the order of the first."""
    names: Names = None
    width = 0
    for number, piece in enumerate(stream, 1):
        if isinstance(piece, Chunk) and piece.values.shape == (0, 1) and piece.columns is None:
            continue  # an empty list says nothing about the width
        count = len(piece.epsilon)
        names, width = names or piece.columns, width or count
        try:
            order = labels.column_order(piece.columns, count, names, width)
        except ValueError as error:
            raise ValueError(f"chunk {number} does not match those before it: {error}") from None
        piece = piece if order is None else piece.select(order)
        yield piece if isinstance(piece, Summary) else piece._replace(columns=names)


def _joined(stream: Iterator[Piece]) -> Iterator[Piece]:
    """Join short chunks: each merge of summaries costs d^3, and adds its rounding."""
    waiting: list[Chunk] = []
    rows = 0
    for piece in stream:
        enough = chunk_rows(len(piece.epsilon))
        short = isinstance(piece, Chunk) and 0 < len(piece.values) < enough // 4
        if isinstance(piece, Chunk) and short:
            waiting.append(piece.copy())
            rows += len(piece.values)
        if waiting and (not short or rows >= enough):
            yield concatenate(waiting)
            waiting, rows = [], 0
        if not short:
            yield piece
    if waiting:
        yield concatenate(waiting)
