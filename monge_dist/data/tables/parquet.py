"""Parquet: columns of numbers, or of lists of numbers, as embeddings are usually stored."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.table import Table, chunk_rows, find_columns


class SerialParquetFile(parquet.ParquetFile):
    """Reads on the caller's thread. One of Arrow's that frees a Python object during shutdown aborts the process."""

    def __init__(self, file: IO[bytes], buffer_size: int = 0) -> None:
        super().__init__(file, buffer_size=buffer_size, pre_buffer=False)

    def batches(self, rows: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        return self.iter_batches(rows, columns=columns, use_threads=False)


def open_parquet(location: Location, wanted: list[str] | None) -> Table:
    with location.open() as file:
        reader = SerialParquetFile(file)
        index = (reader.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        fields = [field for field in reader.schema_arrow if field.name not in index]
        if not all(_is_list(field.type) for field in fields):
            fields = [fields[n] for n in find_columns([field.name for field in fields], wanted, str(location))]
        for field in fields:
            kind = field.type.value_type if _is_list(field.type) else field.type
            if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
                raise MongeError(f"{location}: column {field.name!r} holds {field.type}, not numbers; drop it")
        names, rows = [field.name for field in fields], reader.metadata.num_rows
        if not rows or not names:
            raise MongeError(f"{location} is empty")
        first = next(reader.batches(1, names))
        widths = [
            len(column[0].as_py() or ()) if _is_list(column.type) else 1 for column in first.select(names).columns
        ]

    def values(column: pa.Array, name: str, width: int) -> np.ndarray:
        if _is_list(column.type):
            if (compute.list_value_length(column).to_numpy(zero_copy_only=False) != width).any():
                raise MongeError(f"{location}: the lists in column {name!r} differ in length")
            column = column.flatten()
        if not pa.types.is_floating(column.type):
            column = column.cast(pa.float64(), safe=False)
        return column.to_numpy(zero_copy_only=False).reshape(-1, width)

    def read() -> Iterator[np.ndarray]:
        with location.open() as file:
            for batch in SerialParquetFile(file).batches(chunk_rows(sum(widths)), names):
                yield np.hstack(list(map(values, batch.select(names).columns, names, widths)))

    has_lists = any(_is_list(field.type) for field in fields)
    return Table(str(location), sum(widths), None if has_lists else names, read, rows)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def arrow_batches(table: Table, dtype: np.dtype) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    names = table.names or [f"y{column}" for column in range(table.width)]
    schema = pa.schema([(name, pa.from_numpy_dtype(dtype)) for name in names])
    return schema, (pa.record_batch(list(np.ascontiguousarray(c.T, dtype)), schema=schema) for c in table.chunks())


def write_parquet(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    schema, batches = arrow_batches(table, dtype)
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for batch in batches:
            writer.write_batch(batch)
