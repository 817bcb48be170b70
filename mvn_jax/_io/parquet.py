"""A Parquet file, or a folder of parts that make one table."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mvn_jax._io.arrow import ArrowSource, stored_as
from mvn_jax._io.notation import BLANK, NUMBERS
from mvn_jax._io.source import CellBlock, block_bytes, unique_names
from mvn_jax._io.text import listing, printable, quoted

_NUMERIC = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_null)
_OTHER_KINDS = {
    "booleans": pa.types.is_boolean,
    "dates": pa.types.is_temporal,
    "categories": pa.types.is_dictionary,
    "lists or records": pa.types.is_nested,
}


class ParquetSource(ArrowSource):
    def look(self) -> None:
        self._parts = self._find_parts() if self.path.is_dir() else [self.path]
        self.size = sum(part.stat().st_size for part in self._parts)
        schemas: list[pa.Schema] = []
        varying: set[str] = set()
        for part in self._parts:
            with self._open(part) as file:
                schemas.append(file.schema_arrow)
                self.least_rows += file.metadata.num_rows
                varying = varying or _varying_columns(file.metadata)
            names = set(schemas[-1].names)
            if len(names) < len(schemas[-1]):
                raise ValueError(
                    f"{self._name(part)} has two columns of the same name. Rename one."
                )
            if names != set(schemas[0].names):
                raise ValueError(f"{self._name(part)} has other columns than the parts before it.")
        try:
            self.schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(f"{self.label}: its parts differ. {printable(str(error))}") from None
        types = ([stored_as(s.field(name).type) for name in self.schema.names] for s in schemas)
        self._epsilon = np.max([[np.finfo(kind).eps for kind in part] for part in types], axis=0)
        index = (self.schema.pandas_metadata or {}).get("index_columns", [])
        self.names = unique_names(self.schema.names)
        self.kinds = [
            "a pandas index" if field.name in index else _kind(field.type, field.name in varying)
            for field in self.schema
        ]

    def _find_parts(self) -> list[Path]:
        import pyarrow.dataset  # It loads pandas, so a single file goes without.

        try:
            found = pyarrow.dataset.dataset(self.path, pa.schema([]), "parquet").files
        except OSError as error:
            raise ValueError(f"{self.label}: {printable(str(error))}") from None
        if not found:
            raise ValueError(f"{self.label} is a folder without Parquet parts. Name the files.")
        if len({Path(name).resolve() for name in found}) < len(found):
            raise ValueError(f"{self.label} has links that lead to a part twice. Remove them.")
        found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        folders = {folder for name in found for folder in Path(name).relative_to(self.path).parents}
        if any((self.path / folder / "_delta_log").is_dir() for folder in folders):
            cause = "holds a Delta table, which keeps the parts that it has replaced"
            raise ValueError(f"{self.label} {cause}. Export its current rows to Parquet.")
        if keys := {quoted(f.name.split("=")[0]) for f in folders if "=" in f.name}:
            names = listing(sorted(keys))
            self.notes.append(f"{self.label}: left out, as it is only in folder names: {names}")
        return list(map(Path, found))

    def _name(self, part: Path) -> str:
        inside = printable(str(part.relative_to(self.path)))
        return self.label if part == self.path else str(Path(self.label, inside))

    @contextmanager
    def _open(self, part: Path) -> Iterator[pq.ParquetFile]:
        try:
            with pa.OSFile(str(part)) as file:
                # By default Arrow holds whole row groups, or the whole file, in memory.
                yield pq.ParquetFile(
                    file, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
                )
        except (pa.ArrowException, OSError):
            problem = "is damaged or incomplete, or not a Parquet file. Write or copy it again."
            raise ValueError(f"{self._name(part)} {problem}") from None

    def blocks(self, columns: Sequence[int], verbatim: bool = False) -> Iterator[CellBlock]:
        schema, start = pa.schema([self.schema.field(column) for column in columns]), 0
        rows = max(1, block_bytes(len(columns)) // (8 * len(columns)))
        limit = self.reading.rows or self.least_rows
        for part in self._parts:
            with self._open(part) as file:
                for batch in file.iter_batches(rows, columns=schema.names):
                    cells = pa.Table.from_batches([batch]).select(schema.names)
                    cells = cells.cast(schema, safe=False) if verbatim else cells
                    yield CellBlock(cells[: limit - start], start, start / self.least_rows)
                    if (start := start + len(cells)) >= limit:
                        return

    def epsilon(self, columns: Sequence[int]) -> np.ndarray:
        return self._epsilon[list(columns)].astype(float)


def _varying_columns(metadata: pq.FileMetaData) -> set[str]:
    """Those whose statistics show two values, which spares looking for one in the rows."""
    if not metadata.num_row_groups:
        return set()
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns))
    ranges = ((chunk.path_in_schema, chunk.statistics) for chunk in chunks)
    return {name for name, seen in ranges if seen is not None and seen.min_raw != seen.max_raw}


def _kind(kind: pa.DataType, varies: bool) -> str:
    for name, is_kind in _OTHER_KINDS.items():
        if is_kind(kind):
            return name
    is_numeric = any(is_kind(kind) for is_kind in _NUMERIC)
    return "text" if not is_numeric else NUMBERS if varies else BLANK
