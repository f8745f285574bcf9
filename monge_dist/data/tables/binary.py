""".npy and .safetensors: a header, then the values."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.table import Table, chunk_rows, find_columns

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BF16": "<u2"}
_LARGEST_HEADER = 10**8


def open_npy(location: Location, _wanted: list[str] | None) -> Table:
    with location.open() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
        return _raw_table(location, file.tell(), shape, dtype, by_column)


def open_npz(location: Location, wanted: list[str] | None) -> Table:
    """Each array in it is a column. It is read whole."""
    with location.open() as file, np.load(file) as arrays:
        names = [arrays.files[n] for n in find_columns(arrays.files, wanted, str(location))]
        columns = [arrays[name] for name in names]
    if any(column.ndim != 1 or column.dtype.kind not in "fiub" for column in columns):
        raise MongeError(f"{location} must hold one array of numbers for each column")
    values = np.stack(columns, axis=1)
    return Table(str(location), len(names), names, lambda: iter([values]), len(values))


def open_safetensors(location: Location, _wanted: list[str] | None) -> Table:
    # The safetensors library opens local files only.
    with location.open() as file:
        if (size := int.from_bytes(file.read(8), "little")) > _LARGEST_HEADER:
            raise ValueError("it has no safetensors header")
        entries = json.loads(file.read(size))
    entries.pop("__metadata__", None)
    if len(entries) != 1:
        raise MongeError(f"{location} must hold one tensor, not {len(entries)} ({', '.join(list(entries)[:5])})")
    (entry,) = entries.values()
    if entry["dtype"] not in _SAFETENSORS_TYPES:
        raise MongeError(f"{location} holds {entry['dtype']} values; save them as floats")
    table = _raw_table(location, 8 + size, tuple(entry["shape"]), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), False)
    if entry["dtype"] == "BF16":  # the upper half of an fp32
        return replace(table, read=lambda: ((c.astype(np.uint32) << 16).view(np.float32) for c in table.read()))
    return table


def _raw_table(location: Location, offset: int, shape: tuple[int, ...], dtype: np.dtype, by_column: bool) -> Table:
    if dtype.kind not in "fiub":
        raise MongeError(f"{location} holds values of type {dtype}, not real numbers")
    if len(shape) not in (1, 2):
        raise MongeError(f"{location} has shape {shape}; a table has the shape (rows, columns)")
    rows, width = (*shape, 1)[:2]

    def values(file: IO[bytes], first: int, count: int) -> np.ndarray:
        file.seek(offset + first * dtype.itemsize)
        result = np.empty(count, dtype)
        if file.readinto(result.data.cast("B")) != result.nbytes:  # type: ignore[attr-defined]
            raise MongeError(f"{location} is cut short: its header promises {rows} rows")
        return result.astype(dtype.newbyteorder("="), copy=False)

    def read() -> Iterator[np.ndarray]:
        with location.open() as file:
            for start in range(0, rows, step := chunk_rows(width)):
                count = min(step, rows - start)
                if by_column:
                    yield np.stack([values(file, column * rows + start, count) for column in range(width)], axis=1)
                else:
                    yield values(file, start * width, count * width).reshape(count, width)

    return Table(str(location), width, None, read, rows)


def write_npy(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    shape = (table.count_rows(), table.width)
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    _write_values(file.write, table, dtype)


def write_safetensors(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    rows = table.count_rows()
    extent = [0, rows * table.width * dtype.itemsize]
    entry = {"dtype": f"F{8 * dtype.itemsize}", "shape": [rows, table.width], "data_offsets": extent}
    header = json.dumps({"values": entry}).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    _write_values(file.write, table, dtype)


def _write_values(write: Callable[[memoryview], int], table: Table, dtype: np.dtype) -> None:
    for chunk in table.chunks():
        write(np.ascontiguousarray(chunk, dtype).data.cast("B"))
