"""CSV, through Arrow's streaming reader and writer."""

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
        try:
            with location.open() as file:
                file.seek(len(codecs.BOM_UTF8) * sample.startswith(codecs.BOM_UTF8))
                for batch in _reader(file, layout):
                    empty = [column.is_null().to_numpy(zero_copy_only=False) for column in batch.columns]
                    values = [batch[str(column)].to_numpy(zero_copy_only=False) for column in layout.columns]
                    yield np.stack(values, axis=1)[~np.all(empty, axis=0)]
        except pa.ArrowInvalid as error:
            raise MongeError(f"{location}: {_explain(str(error), layout)}") from error

    return Table(str(location), len(layout.columns), layout.names, read, None)


def _reader(file: IO[bytes], layout: CsvLayout) -> arrow_csv.CSVStreamingReader:
    cells, kept = list(map(str, range(layout.cells))), list(map(str, layout.columns))
    return arrow_csv.open_csv(
        file,
        # Arrow numbers the faulty row only when it reads with one thread.
        arrow_csv.ReadOptions(skip_rows=layout.skipped_lines, column_names=cells, use_threads=False, block_size=2**22),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter, invalid_row_handler=lambda row: "error" if row.text.strip(" \t;,|") else "skip"
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(cells, pa.binary()) | dict.fromkeys(kept, pa.float64()),
            strings_can_be_null=True,
            quoted_strings_can_be_null=layout.cells > 1,  # a lone "" is how pandas writes a missing value
            null_values=["", " "],
            decimal_point=layout.decimal_point,
        ),
    )


def _explain(message: str, layout: CsvLayout) -> str:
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
