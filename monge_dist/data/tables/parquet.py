"""Parquet: columns of numbers, or of lists of numbers, as embeddings are usually stored."""

from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.arrays import as_numbers, as_texts, describe_array, vector_dim
from monge_dist.data.tables.cells import shown
from monge_dist.data.tables.sheet import FIRST_ROWS, INDEX, Column, Sheet
from monge_dist.data.tables.table import Table, chunk_rows, numbered_names

_SAMPLE_BUFFER_BYTES = 2**16


class SerialParquetFile(parquet.ParquetFile):
    """Reads on the caller's thread. One of Arrow's that frees a Python object during shutdown aborts the process."""

    def __init__(self, file: IO[bytes], buffer_size: int = 0) -> None:
        super().__init__(file, buffer_size=buffer_size, pre_buffer=False)

    def batches(self, rows: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        return self.iter_batches(rows, columns=columns, use_threads=False)


def open_parquet(location: Location, _wanted: list[str]) -> Sheet:
    origin = str(location)
    with location.open() as file:
        reader = SerialParquetFile(file, _SAMPLE_BUFFER_BYTES)
        schema, rows = reader.schema_arrow, reader.metadata.num_rows
        if not rows:
            raise MongeError(f"{origin} is empty")
        names, index = schema.names, (schema.pandas_metadata or {}).get("index_columns", [])
        lists = [n for n, kind in enumerate(schema.types) if _holds_vectors(kind)]
        first = _first_rows(reader, 1, lists)
    dims = {n: vector_dim(first[n], origin) or 1 for n in lists}

    def describe() -> list[Column]:
        flat = [n for n, kind in enumerate(schema.types) if not (_is_bulky(kind) or n in dims)]
        with location.open() as file:
            sample = _first_rows(SerialParquetFile(file, _SAMPLE_BUFFER_BYTES), FIRST_ROWS, flat)
        found = {n: INDEX if names[n] in index else describe_array(names[n], sample[n]) for n in flat}
        return [found.get(n, Column(None if n in dims else "no numbers")) for n in range(len(names))]

    def values(column: pa.Array, place: int) -> np.ndarray:
        where, rows, dim = f"{origin}: column {shown(names[place])}", len(column), dims.get(place, 1)
        while place in dims and _holds_vectors(column.type):
            column = getattr(column, "storage", column)
            lengths = compute.list_value_length(column).to_numpy(zero_copy_only=False)
            column = column.flatten()
            if (lengths != lengths[:1]).any() or (not _holds_vectors(column.type) and len(column) != rows * dim):
                raise MongeError(f"{where} holds lists that differ in length, or a row without one")
        return as_numbers(column.to_numpy(zero_copy_only=False), 1, where).reshape(rows, dim)

    def read(chosen: list[int]) -> Iterator[np.ndarray]:
        wanted, dim = [names[n] for n in chosen], sum(dims.get(n, 1) for n in chosen)
        with location.open() as file:
            for batch in SerialParquetFile(file).batches(chunk_rows(dim), wanted):
                yield np.hstack(list(map(values, batch.select(wanted).columns, chosen)))

    def texts(place: int) -> np.ndarray:
        with location.open() as file:
            batches = SerialParquetFile(file).batches(chunk_rows(1), [names[place]])
            return np.concatenate([as_texts(np.array(batch.column(0).to_pylist(), object)) for batch in batches])

    return Sheet(origin, len(names), names, read, rows, describe, dims, texts=texts)


def _first_rows(reader: SerialParquetFile, rows: int, places: list[int]) -> dict[int, np.ndarray]:
    own = reader.schema_arrow.names
    names = [own[n] for n in places]
    batches = islice(reader.batches(rows, names), 1) if names else ()
    columns = [column for batch in batches for column in batch.select(names).columns]
    return {n: column.to_numpy(zero_copy_only=False) for n, column in zip(places, columns, strict=True)}


def _holds_vectors(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)  # of a tensor
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return False
    inner = kind.value_type
    return (
        pa.types.is_floating(inner) or pa.types.is_integer(inner) or pa.types.is_boolean(inner) or _holds_vectors(inner)
    )


def _is_bulky(kind: pa.DataType) -> bool:
    """Images, for instance."""
    return pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def arrow_batches(table: Table, dtype: np.dtype) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    names = table.names or numbered_names(table.dim)
    schema = pa.schema([(name, pa.from_numpy_dtype(dtype)) for name in names])
    return schema, (pa.record_batch(list(np.ascontiguousarray(c.T, dtype)), schema=schema) for c in table.chunks())


def write_parquet(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    schema, batches = arrow_batches(table, dtype)
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for batch in batches:
            writer.write_batch(batch)
