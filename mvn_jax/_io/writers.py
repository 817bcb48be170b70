"""The formats that a filled table is written in."""

import csv
import gzip
import json
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mvn_jax._io.arrow import as_utf8, from_numpy
from mvn_jax._io.delimited import DelimitedSource
from mvn_jax._io.notation import BLANK, NUMBERS, ROW_INDEX
from mvn_jax._io.parquet import ParquetSource
from mvn_jax._io.source import CellBlock, FileSource
from mvn_jax._io.text import printable, quoted


class FilledBlock(NamedTuple):
    original: CellBlock  # Every column, as the source stores it.
    values: np.ndarray  # The selected columns, filled.
    filled: np.ndarray  # Where `values` is new.

    def columns(self) -> list[pa.Array]:
        if isinstance(self.original.cells, np.ndarray):
            return [from_numpy(column) for column in self.original.cells.T]
        return [pa.concat_arrays(column.chunks) for column in self.original.cells.columns]


Writer = Callable[[Path, FileSource, list[int], Iterable[FilledBlock]], None]


def choose_writer(destination: str | os.PathLike) -> Writer:
    name = os.fspath(destination)
    if name.lower().endswith((".parquet", ".pq")):
        return _write_parquet
    if name.lower().endswith(".npy"):
        return _write_npy
    if text := re.search(r"\.(csv|tsv|txt|dat|data)(\.gz)?$", name.lower()):
        return partial(_write_text, suffix=text[1], gzipped=bool(text[2]))
    raise ValueError(
        f"{printable(name)} does not name a format to write."
        " End it in .csv, .tsv, .txt, .csv.gz, .tsv.gz, .parquet or .npy."
    )


def _write_text(
    path: Path,
    source: FileSource,
    selected: list[int],
    blocks: Iterable[FilledBlock],
    suffix: str,
    gzipped: bool,
) -> None:
    text = source if isinstance(source, DelimitedSource) else None
    separator = "\t" if suffix == "tsv" else ","
    if text and suffix != "tsv" and not re.search(r"\.tsv(\.gz)?$", source.label.lower()):
        separator = "," if text.layout.aligned and suffix == "csv" else text.layout.separator
    newline = "\r\n" if text and text.preamble.endswith("\r\n") else "\n"
    encoding = text.reading.encoding if text else "utf-8"
    opener: Callable = partial(gzip.open, compresslevel=4) if gzipped else open
    with opener(path, "wt", encoding=encoding, errors="surrogateescape", newline="") as file:
        if text and separator == text.layout.separator:
            file.write(text.preamble)
        elif header := text.layout.header if text else source.names:
            csv.writer(file, delimiter=separator, lineterminator=newline).writerow(header)
        for block in blocks:
            columns = [_as_text(cells, source, j) for j, cells in enumerate(block.columns())]
            for j, values, filled in zip(selected, block.values.T, block.filled.T, strict=True):
                new = from_numpy(values[filled]).cast(pa.string())
                new = pc.replace_substring(new, ".", source.notation.decimal or ".")
                columns[j] = pc.replace_with_mask(columns[j], from_numpy(filled), new)
            file.write(_lines(columns, separator, newline))


def _as_text(cells: pa.Array, source: FileSource, column: int) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        raise _unfit(source, column, "CSV") from None


def _lines(columns: list[pa.Array], separator: str, newline: str) -> str:
    """Rows as text. Arrow's CSV writer would put quotes around every cell."""
    needs_quotes = '[ \t"\r\n]|^$' if separator == " " else f'[{separator}"\r\n]'
    for j, cells in enumerate(columns):
        special = pc.match_substring_regex(cells.view(pa.binary()), needs_quotes)
        if special.true_count:
            escaped = pc.replace_substring(cells, '"', '""')
            columns[j] = pc.if_else(
                special, pc.binary_join_element_wise('"', escaped, '"', ""), cells
            )
    rows = pc.binary_join_element_wise(*columns, separator, null_handling="replace")
    lines = newline.encode().join([*rows.view(pa.binary()).to_pylist(), b""])
    return lines.decode(errors="surrogateescape")


def _write_parquet(
    path: Path, source: FileSource, selected: list[int], blocks: Iterable[FilledBlock]
) -> None:
    if isinstance(source, ParquetSource):
        schema = source.schema
    else:
        kind = pa.string() if isinstance(source, DelimitedSource) else pa.float64()
        schema = pa.schema(dict.fromkeys(source.names, kind))
    widened = [j for j in selected if not pa.types.is_floating(schema.field(j).type)]
    if widened and isinstance(source, ParquetSource):  # Integers stay so unless they have gaps.
        gaps = np.zeros(len(widened), bool)
        for cells in source.blocks(widened):
            gaps |= np.isnan(source.numbers(cells, widened)).any(axis=0)
        widened = list(compress(widened, gaps))
    names = {schema.field(j).name for j in widened}
    fields = [field.with_type(pa.float64()) if field.name in names else field for field in schema]
    schema = pa.schema(fields, schema.metadata)
    if described := schema.pandas_metadata:  # Or pandas would cast those columns back.
        for column in described["columns"]:
            if column.get("field_name") in names:
                column.update(pandas_type="float64", numpy_type="float64", metadata=None)
        schema = schema.with_metadata({**schema.metadata, b"pandas": json.dumps(described)})
    with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, schema) as writer:
        for block in blocks:
            columns = block.columns()
            if isinstance(source, DelimitedSource):
                columns = list(map(as_utf8, columns))
            for j, values in zip(selected, block.values.T, strict=True):
                if pa.types.is_floating(schema.field(j).type):
                    columns[j] = from_numpy(values)
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _write_npy(
    path: Path, source: FileSource, selected: list[int], blocks: Iterable[FilledBlock]
) -> None:
    everything, rows = range(len(source.names)), 0
    for j in set(everything) - set(selected):
        if source.kinds[j] not in (NUMBERS, BLANK, ROW_INDEX, "empty"):
            raise _unfit(source, j, ".npy")
    header = {"descr": "<f8", "fortran_order": False, "shape": (0, len(everything))}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            values = source.numbers(block.original, everything)
            values[:, selected] = block.values
            file.write(values.astype("<f8").tobytes())
            rows += len(values)
        file.seek(0)  # NumPy leaves room in the header for the number of rows to grow.
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, len(everything))})


def _unfit(source: FileSource, column: int, format_name: str) -> ValueError:
    return ValueError(
        f"{source.label}, column {quoted(source.names[column])}: {format_name} cannot hold"
        f" {source.kinds[column]}. Write a .parquet file, which keeps every column."
    )
