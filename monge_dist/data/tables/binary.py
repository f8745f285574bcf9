""".npy and .safetensors: a header, then the values. Also .npz, a zip of .npy files."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import IO
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.arrays import NUMBER_KINDS, columns_sheet, matrix_sheet, open_object, table_shape
from monge_dist.data.tables.cells import listed
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.table import Table, chunk_rows

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BF16": "<u2"}
_LARGEST_HEADER = 2**20
_HEADER_BYTES = 128  # of the files that are written here


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def open_npy(location: Location, _wanted: list[str]) -> Sheet:
    with location.open() as file:
        shape, by_column, dtype = _npy_header(file)
        if dtype.names:  # records, which are read whole
            file.seek(0)
            return open_object(npy.read_array(file), str(location))
        return _raw_sheet(location, file.tell(), shape, dtype, by_column)


def open_npz(location: Location, _wanted: list[str]) -> Sheet:
    """It is read whole. Pickled arrays are not read at all, and single numbers are not about the rows."""
    arrays = {}
    with location.open() as file, ZipFile(file) as archive:
        if {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            return _open_sparse(file, str(location))
        for name in archive.namelist():
            with archive.open(name) as member:
                shape, _, dtype = _npy_header(member)
                member.seek(0)
                if shape:
                    unread = np.array(["objects"])
                    arrays[name.removesuffix(".npy")] = unread if dtype.hasobject else npy.read_array(member)
    if list(arrays) == ["arr_0"]:  # np.savez's own name
        return open_object(arrays["arr_0"], str(location))
    return columns_sheet(str(location), list(arrays), list(arrays.values()))


def _open_sparse(file: IO[bytes], origin: str) -> Sheet:
    from scipy import sparse

    file.seek(0)
    matrix = sparse.load_npz(file)
    if hasattr(matrix, "check_format"):  # SciPy's compiled code trusts the indices
        matrix.check_format(full_check=True)
    return open_object(matrix, origin)


def open_safetensors(location: Location, _wanted: list[str]) -> Sheet:
    # The safetensors library opens local files only.
    with location.open() as file:
        if (size := int.from_bytes(file.read(8), "little")) > _LARGEST_HEADER:
            raise ValueError("it has no safetensors header of up to 1 MiB")
        entries = json.loads(file.read(size))
    entries.pop("__metadata__", None)
    if len(entries) != 1:
        raise MongeError(f"{location} must hold one tensor, not {len(entries)} ({listed(list(entries))})")
    (entry,) = entries.values()
    if entry["dtype"] not in _SAFETENSORS_TYPES:
        raise MongeError(f"{location} holds {entry['dtype']} values; save them as floats")
    sheet = _raw_sheet(location, 8 + size, tuple(entry["shape"]), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), False)
    if entry["dtype"] == "BF16":  # the upper half of an fp32
        return replace(sheet, read=lambda n: ((c.astype(np.uint32) << 16).view(np.float32) for c in sheet.read(n)))
    return sheet


def _raw_sheet(location: Location, offset: int, shape: tuple[int, ...], dtype: np.dtype, by_column: bool) -> Sheet:
    if dtype.kind not in NUMBER_KINDS:
        raise MongeError(f"{location} holds values of type {dtype}, not real numbers")
    if not all(isinstance(length, int) for length in shape):
        raise ValueError("its shape is not made of whole numbers")
    rows, dim = table_shape(shape, str(location))

    def values(file: IO[bytes], first: int, count: int) -> np.ndarray:
        file.seek(offset + first * dtype.itemsize)
        result = np.empty(count, dtype)
        if file.readinto(result.data.cast("B")) != result.nbytes:  # type: ignore[attr-defined]
            raise MongeError(f"{location} is cut short: its header promises {rows} rows")
        return result.astype(dtype.newbyteorder("="), copy=False)

    def read() -> Iterator[np.ndarray]:
        with location.open() as file:
            for start in range(0, rows, step := chunk_rows(dim)):
                count = min(step, rows - start)
                if by_column:
                    yield np.stack([values(file, column * rows + start, count) for column in range(dim)], axis=1)
                else:
                    yield values(file, start * dim, count * dim).reshape(count, dim)

    return matrix_sheet(str(location), rows, dim, read)


def write_npy(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    shape = (_write_values(file, table, dtype), table.dim)
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    assert file.tell() == _HEADER_BYTES


def write_safetensors(file: IO[bytes], table: Table, dtype: np.dtype) -> None:
    rows = _write_values(file, table, dtype)
    extent = [0, rows * table.dim * dtype.itemsize]
    entry = {"dtype": f"F{8 * dtype.itemsize}", "shape": [rows, table.dim], "data_offsets": extent}
    header = json.dumps({"values": entry}).encode().ljust(_HEADER_BYTES - 8)
    file.write(len(header).to_bytes(8, "little") + header)


def _write_values(file: IO[bytes], table: Table, dtype: np.dtype) -> int:
    """Gives the number of rows, and goes back to write the header. So no input is read twice, only to count them."""
    rows = 0
    file.seek(_HEADER_BYTES)
    for chunk in table.chunks():
        file.write(np.ascontiguousarray(chunk, dtype).data.cast("B"))
        rows += len(chunk)
    file.seek(0)
    return rows
