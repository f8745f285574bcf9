"""Text tables, through Arrow's reader and writer."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.cells import is_number, shown
from monge_dist.data.tables.first_rows import MOST_LINE_BYTES, FirstRows, line_too_long, read_first_rows
from monge_dist.data.tables.parquet import arrow_batches
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.table import Table

_BLOCK_BYTES = 2**22
_FORMULA = re.compile(r"[=+\-@\t\r]")
_MOST_LINES_IN_A_CELL = 100


def open_csv(location: Location, wanted: list[str]) -> Sheet:
    first, origin = read_first_rows(location, wanted), str(location)

    def columns(chosen: list[int], numbers: list[int]) -> Iterator[np.ndarray]:
        """Those among the `numbers` are converted, and the others stay bytes."""
        point, lines_before = first.decimal_point(numbers), first.head.first_line - 1
        with location.open() as file:
            file.seek(first.offset)
            for block in _whole_rows(file, origin):
                try:
                    parsed, lines = _parse(block, first, numbers, point)
                except pa.ArrowInvalid as error:
                    raise MongeError(f"{origin}: {_explain(str(error), first, lines_before)}") from error
                lines_before += lines
                if numbers and b'"' in block:
                    _refuse_swallowed_rows(parsed, first, len(numbers))
                for batch in parsed.to_batches():
                    values = np.stack([batch.column(n).to_numpy(zero_copy_only=False) for n in chosen], axis=1)
                    if all(column.null_count for column in batch.columns):
                        empty = [column.is_null().to_numpy(zero_copy_only=False) for column in batch.columns]
                        values = values[~np.all(empty, axis=0)]
                    yield values

    def texts(column: int) -> np.ndarray:
        cells = (cell for chunk in columns([column], []) for cell in chunk[:, 0])
        return np.array([(cell or b"").decode(errors="replace") for cell in cells])

    def read(chosen: list[int]) -> Iterator[np.ndarray]:
        return columns(chosen, chosen)

    return Sheet(origin, first.dim, first.names, read, None, first.describe, remarks=first.remarks(), texts=texts)


def _whole_rows(file: IO[bytes], origin: str) -> Iterator[bytes]:
    """Arrow's streaming reader would read on threads that outlive it, and can abort the process as Python ends."""
    block = b""
    while more := file.read(_BLOCK_BYTES):
        block += more
        if _has_long_line(block):
            raise line_too_long(origin)
        if end := _end_of_rows(block):
            yield block[:end]
            block = block[end:]
    if block:
        yield block


def _has_long_line(block: bytes) -> bool:
    start = 0
    while (stop := start + MOST_LINE_BYTES) < len(block):
        if not (start := max(block.rfind(b"\n", start, stop + 1), block.rfind(b"\r", start, stop + 1)) + 1):
            return True
    return False


def _end_of_rows(block: bytes) -> int:
    """The last line's end that is not within quotation marks. A stray mark, as in 5" disk, leaves only the last."""
    ending = b"\n" if b"\n" in block else b"\r"
    last = end = block.rfind(ending, 0, len(block) - (ending == b"\r")) + 1
    marks = block.count(b'"', 0, end) if b'"' in block else 0
    for _ in range(_MOST_LINES_IN_A_CELL):
        if marks % 2 == 0:
            return end if end or len(block) <= MOST_LINE_BYTES else last
        before = block.rfind(ending, 0, end - 1) + 1
        marks, end = marks - block.count(b'"', before, end), before
    return last


def _parse(block: bytes, first: FirstRows, chosen: list[int], decimal_point: str) -> tuple[pa.Table, int]:
    """Also gives how many lines the block has, as Arrow counts them in its errors."""
    if first.delimiter == " " and any(
        blanks in b"\n" + block + b"\n" for blanks in (b"  ", b"\t", b"\n ", b"\r ", b" \r", b" \n")
    ):
        block = b"\n".join(b" ".join(line.split()) for line in block.splitlines()) + b"\n"
    cells, skipped = list(map(str, range(first.dim))), []

    def skip_if_no_data(row: arrow_csv.InvalidRow) -> str:
        skipped.append(row.number)
        return "error" if row.text.strip(" \t;,|\x1a") and not row.text.startswith("# ") else "skip"

    parsed = arrow_csv.read_csv(
        pa.BufferReader(block),
        # Arrow numbers the faulty row only when it reads with one thread.
        arrow_csv.ReadOptions(column_names=cells, use_threads=False, block_size=len(block) + 1),
        arrow_csv.ParseOptions(
            delimiter=first.delimiter, ignore_empty_lines=False, invalid_row_handler=skip_if_no_data
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(cells, pa.binary()) | {str(n): pa.float64() for n in chosen},
            strings_can_be_null=True,
            quoted_strings_can_be_null=first.dim > 1,  # a lone "" is how pandas writes a missing value
            null_values=["", " ", "  ", "\t"],
            decimal_point=decimal_point,
        ),
    )
    return parsed, parsed.num_rows + len(skipped)


def _refuse_swallowed_rows(parsed: pa.Table, first: FirstRows, numbers: int) -> None:
    """A cell may span lines. If it has the separators and the numbers of a row in it, its mark was never closed."""
    for column in (column for column in parsed.columns if column.type == pa.binary()):
        for cell in column.filter(compute.match_substring_regex(column, "[\\r\\n]")).to_pylist():
            text = cell.decode(errors="replace")
            pieces = re.split(f"[\r\n{re.escape(first.delimiter)}]", text)
            if text.count(first.delimiter) >= first.dim - 1 and sum(is_number(p.strip()) for p in pieces) >= numbers:
                raise MongeError(f"{first.origin}: the quotation mark before {shown(text)} is not closed in its line")


def _explain(message: str, first: FirstRows, lines_before: int) -> str:
    if match := re.search(r"column #(\d+): Row #(\d+): .*?invalid value '(.*)'", message, re.DOTALL):
        column, line = int(match[1]), lines_before + int(match[2])
        name = shown(first.names[column]) if first.names and first.names[column] else column + 1
        advice = "; save vectors as Parquet or .npy" if match[3].startswith("[") else ""
        return f"row {line}, column {name} holds {shown(match[3])}, which is not a plain number{advice}"
    if match := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", message, re.DOTALL):
        line = lines_before + int(match[1])
        return f"row {line} has {match[3]} cells, and the others have {match[2]}: {shown(match[4])}"
    return message[:200]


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
