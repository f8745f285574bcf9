"""CSV, through Arrow's reader and writer."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.csv_layout import CsvLayout, find_layout
from monge_dist.data.tables.parquet import arrow_batches
from monge_dist.data.tables.table import Table, find_columns

_SAMPLE_BYTES = 2**18
_BLOCK_BYTES = 2**22
_FORMULA = re.compile(r"[=+\-@\t\r]")


def open_csv(location: Location, wanted: list[str] | None) -> Table:
    with location.open() as file:
        sample = file.read(_SAMPLE_BYTES) + file.readline()
    try:
        layout = find_layout(re.split(r"\r\n|\r|\n", sample.decode("utf-8-sig")), str(location))
    except UnicodeDecodeError as error:
        raise MongeError(f"{location} is not UTF-8 text; save it as CSV UTF-8") from error
    if layout.names:
        found = find_columns(layout.names, wanted, str(location))
        layout = replace(layout, columns=[layout.columns[n] for n in found], names=[layout.names[n] for n in found])

    def read() -> Iterator[np.ndarray]:
        with location.open() as file:
            file.seek(len(codecs.BOM_UTF8) * sample.startswith(codecs.BOM_UTF8))
            rows_before = 0
            for block in _whole_lines(file):
                try:
                    parsed, rows = _parse(block, layout, 0 if rows_before else layout.skipped_lines)
                except pa.ArrowInvalid as error:
                    raise MongeError(f"{location}: {_explain(str(error), layout, rows_before)}") from error
                rows_before += rows
                for batch in parsed.to_batches():
                    empty = [column.is_null().to_numpy(zero_copy_only=False) for column in batch.columns]
                    values = [batch[str(column)].to_numpy(zero_copy_only=False) for column in layout.columns]
                    yield np.stack(values, axis=1)[~np.all(empty, axis=0)]

    return Table(str(location), len(layout.columns), layout.names, read, None)


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Arrow's streaming reader would read on threads that outlive it, and can abort the process as Python ends."""
    block = file.read(_BLOCK_BYTES)
    while more := file.read(_BLOCK_BYTES):
        if end := max(block.rfind(b"\n"), block.rfind(b"\r")) + 1:
            yield block[:end]
        block = block[end:] + more
    yield block


def _parse(block: bytes, layout: CsvLayout, skipped_lines: int) -> tuple[pa.Table, int]:
    """Also gives how many rows the block has, as Arrow counts them in its errors."""
    cells, kept = list(map(str, range(layout.cells))), list(map(str, layout.columns))
    ragged = []

    def skip_if_blank(row: arrow_csv.InvalidRow) -> str:
        ragged.append(row)
        return "error" if row.text.strip(" \t;,|") else "skip"

    parsed = arrow_csv.read_csv(
        pa.BufferReader(block),
        # Arrow numbers the faulty row only when it reads with one thread.
        arrow_csv.ReadOptions(skip_rows=skipped_lines, column_names=cells, use_threads=False, block_size=len(block)),
        arrow_csv.ParseOptions(delimiter=layout.delimiter, invalid_row_handler=skip_if_blank),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(cells, pa.binary()) | dict.fromkeys(kept, pa.float64()),
            strings_can_be_null=True,
            quoted_strings_can_be_null=layout.cells > 1,  # a lone "" is how pandas writes a missing value
            null_values=["", " "],
            decimal_point=layout.decimal_point,
        ),
    )
    return parsed, skipped_lines + parsed.num_rows + len(ragged)


def _explain(message: str, layout: CsvLayout, rows_before: int) -> str:
    message = re.sub(r"(?<=Row #)\d+", lambda row: str(rows_before + int(row[0])), message, count=1)
    if match := re.search(r"column #(\d+): Row #(\d+): .*invalid value ('.*')", message):
        column = int(match[1])
        name = repr(layout.names[layout.columns.index(column)]) if layout.names else column + 1
        return f"row {match[2]}, column {name} holds {match[3]}, which is not a number"
    return message.removeprefix("CSV parse error: ")


def write_csv(file: IO[bytes], table: Table, dtype: np.dtype, delimiter: str = ",") -> None:
    if table.names:
        header = io.StringIO()
        # A spreadsheet would run a name such as =A1 as a formula.
        names = [f"'{name}" if _FORMULA.match(name) else name for name in table.names]
        csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
        file.write(header.getvalue().encode())
    schema, batches = arrow_batches(table, dtype)
    options = arrow_csv.WriteOptions(include_header=False, delimiter=delimiter)
    with arrow_csv.CSVWriter(file, schema, write_options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
