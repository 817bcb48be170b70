"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mvn_jax._io.arrow import ArrowSource, is_numeric
from mvn_jax._io.notation import BLANK, NUMBERS, Notation
from mvn_jax._io.source import CHUNK_BYTES, unique_names


class ParquetSource(ArrowSource):
    def __init__(self, path: Path, label: str, notation: Notation) -> None:
        super().__init__(path, label, notation)
        with self._open() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
        if len(set(self.schema.names)) < len(self.schema):
            raise ValueError(f"{label} has two columns of the same name. Rename one.")
        index = (self.schema.pandas_metadata or {}).get("index_columns", [])
        self.names = unique_names(self.schema.names)
        self.kinds = [
            "a pandas index" if field.name in index else _kind(field.type) for field in self.schema
        ]

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pa.OSFile(str(self.path)) as file:
                # By default Arrow holds whole row groups, or the whole file, in memory.
                yield pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        except (pa.ArrowException, OSError):
            problem = "is a damaged or incomplete Parquet file. Write or copy it again."
            raise ValueError(f"{self.label} {problem}") from None

    def blocks(
        self, columns: Sequence[int], verbatim: bool = False
    ) -> Iterator[tuple[pa.Table, float]]:
        names, done = [self.schema.field(column).name for column in columns], 0
        with self._open() as file:
            for batch in file.iter_batches(max(1, CHUNK_BYTES // (8 * len(names))), columns=names):
                done += len(batch)
                yield pa.Table.from_batches([batch]).select(names), done / self.rows


def _kind(kind: pa.DataType) -> str:
    if is_numeric(kind):
        return NUMBERS
    if pa.types.is_null(kind):
        return BLANK
    if pa.types.is_boolean(kind):
        return "booleans"
    if pa.types.is_temporal(kind):
        return "dates"
    if pa.types.is_dictionary(kind):
        return "categories"
    return "lists or records" if pa.types.is_nested(kind) else "text"
