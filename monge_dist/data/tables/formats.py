"""The format of a table, by its file's extension."""

import csv
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables import annotated
from monge_dist.data.tables.binary import open_npy, open_npz, open_safetensors, write_npy, write_safetensors
from monge_dist.data.tables.coordinates import certain_table, not_embeddings, not_numbers
from monge_dist.data.tables.csv_files import open_csv, write_csv
from monge_dist.data.tables.parquet import open_parquet, write_parquet
from monge_dist.data.tables.sheet import Column, Sheet
from monge_dist.data.tables.table import Table

Url = str | os.PathLike[str] | Location

_READERS: dict[str, Callable[[Location, list[str]], Sheet]] = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".safetensors": open_safetensors,
    ".parquet": open_parquet,
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab", ".dat"), open_csv),
}
_WRITERS: dict[str, Callable] = {
    ".npy": write_npy,
    ".safetensors": write_safetensors,
    ".parquet": write_parquet,
    ".csv": write_csv,
    ".tsv": partial(write_csv, delimiter="\t"),
}
# What NumPy, SciPy, Arrow, json and zipfile raise for a damaged binary file.
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, TokenError, RuntimeError),
    *(EOFError, MemoryError, OSError, BadZipFile, zlib.error, pa.ArrowException),
)


def open_sheet(url: Url, wanted: list[str] | None = None, representation: str | None = None) -> Sheet:
    """A line that holds the `wanted` names is the header, where that is in doubt."""
    location = Location.of(url)
    if location.suffix == annotated.SUFFIX:
        return annotated.annotated_sheet(annotated.read_h5ad(location), representation, str(location))
    if not (opener := _READERS.get(location.suffix)):
        raise MongeError(
            f"{location} is not a table: save it in one of the formats {', '.join(_READERS)}, {annotated.SUFFIX}"
        )
    faults = (pa.ArrowException, csv.Error) if opener is open_csv else _DAMAGE

    @contextmanager
    def damage_named() -> Iterator[None]:
        try:
            yield
        except faults as error:
            raise MongeError(f"{location} is not a readable {location.suffix} file: {str(error)[:200]}") from error

    def read(chosen: list[int]) -> Iterator[np.ndarray]:
        with damage_named():
            yield from sheet.read(chosen)

    def describe() -> list[Column]:
        with damage_named():
            return sheet.describe() if sheet.describe else sheet.columns

    with damage_named():
        sheet = opener(location, wanted or [])
    return replace(sheet, read=read, describe=describe)


def open_table(url: Url, columns: list[str] | None = None) -> Table:
    """Its coordinates. If the file names its columns, `columns` picks some, and the others may hold anything."""
    sheet = open_sheet(url, columns)
    if columns:
        return (
            sheet.table(sheet.find(columns)) if sheet.names and not sheet.vectors else sheet.without(not_numbers(sheet))
        )
    return certain_table(sheet)


def open_embeddings(url: Url) -> Table:
    sheet = open_sheet(url)
    if (table := certain_table(sheet, not_embeddings)).dim == 1:
        raise MongeError(f"{table.origin} holds one number in each row, and no embeddings; save them as (rows, dim)")
    return table


def table_writer(location: Location) -> Callable[[Table, np.dtype], None]:
    """Refuses an unknown extension now, before the work that fills the file."""
    if location.suffix not in _WRITERS:
        raise MongeError(f"cannot write a table to {location}: its name must end in {', '.join(_WRITERS)}")

    def write_whole(table: Table, dtype: np.dtype) -> None:
        with location.writing() as file:
            _WRITERS[location.suffix](file, table, dtype)

    return write_whole
