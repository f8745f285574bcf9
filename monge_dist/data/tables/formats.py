"""The format of a table, by its file's extension."""

import os
from collections.abc import Callable
from functools import partial
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.binary import open_npy, open_npz, open_safetensors, write_npy, write_safetensors
from monge_dist.data.tables.csv_files import open_csv, write_csv
from monge_dist.data.tables.parquet import open_parquet, write_parquet
from monge_dist.data.tables.table import Table

_Opener = Callable[[Location, list[str] | None], Table]
_FORMATS: dict[str, tuple[_Opener, Callable]] = {
    ".npy": (open_npy, write_npy),
    ".safetensors": (open_safetensors, write_safetensors),
    ".parquet": (open_parquet, write_parquet),
    ".csv": (open_csv, write_csv),
    ".tsv": (open_csv, partial(write_csv, delimiter="\t")),
}


def _format(location: Location) -> tuple[_Opener, Callable]:
    if location.suffix not in _FORMATS:
        raise MongeError(f"{location} is not a table: its name must end in {', '.join(_FORMATS)}")
    return _FORMATS[location.suffix]


def open_table(url: str | os.PathLike[str] | Location, columns: list[str] | None = None) -> Table:
    """If the file names its columns, `columns` picks some, and the others may hold anything."""
    location = Location.of(url)
    try:
        return (open_npz if location.suffix == ".npz" else _format(location)[0])(location, columns)
    except (ValueError, KeyError, EOFError, BadZipFile, pa.ArrowException) as error:
        raise MongeError(f"{location} is not a readable {location.suffix} file: {error}") from error


def table_writer(location: Location) -> Callable[[Table, np.dtype], None]:
    """Refuses an unknown extension now, before the work that fills the file."""
    write = _format(location)[1]

    def write_whole(table: Table, dtype: np.dtype) -> None:
        with location.writing() as file:
            write(file, table, dtype)

    return write_whole
