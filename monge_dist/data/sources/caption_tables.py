"""A table that gives each photo's caption: CSV, TSV, JSON Lines or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.parquet import SerialParquetFile

CAPTION_COLUMNS = ("caption", "text", "txt", "captions", "title", "description", "prompt", "comment")
FILE_COLUMNS = ("file_name", "image_path", "file_path", "image_name", "image", "file", "path", "key", "image_id", "id")
TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".parquet")
_MOST_TITLE_LINES = 20


def find_column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that there is, ignoring case, spaces and underscores."""
    plain = {re.sub(r"[\W_]", "", name).casefold(): name for name in reversed(names)}
    return next((plain[key] for name in wanted if (key := name.replace("_", "")) in plain), None)


def read_caption_table(location: Location) -> Iterator[tuple[str, str]]:
    """Each row's file name and caption."""
    has_captions = False
    try:
        for row in _rows(location):
            file, caption = (find_column(list(row), wanted) for wanted in (FILE_COLUMNS, CAPTION_COLUMNS))
            if file is None:
                raise MongeError(_needs_columns(location))
            has_captions |= caption is not None
            caption, row = caption or "", row | {"": None}
            for text in row[caption] if isinstance(row[caption], list) else [row[caption]]:
                yield str(row[file]).strip(), "" if text is None else str(text)
    except UnicodeDecodeError as error:
        raise MongeError(f"{location} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, TypeError, csv.Error, pa.ArrowException) as error:
        raise MongeError(f"{location} is not a readable {location.suffix} file: {error}") from error
    if not has_captions:
        raise MongeError(_needs_columns(location))


def _rows(location: Location) -> Iterator[dict[str, Any]]:
    if location.suffix == ".parquet":
        with location.open() as file:
            yield from (row for batch in SerialParquetFile(file).batches(2**16) for row in batch.to_pylist())
        return
    with io.TextIOWrapper(location.open(), encoding="utf-8-sig", newline="") as text:
        yield from map(json.loads, filter(str.strip, text)) if location.suffix == ".jsonl" else _csv(text, location)


def _csv(text: Iterator[str], location: Location) -> Iterator[dict[str, str]]:
    for number, line in enumerate(islice(text, _MOST_TITLE_LINES), start=1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if find_column(header, FILE_COLUMNS) and find_column(header, CAPTION_COLUMNS):
                quoted = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
                for row, cells in enumerate(map(_tabbed, text) if delimiter == "\t" else quoted, start=number + 1):
                    if any(map(str.strip, cells[len(header) :])):
                        where = f"{location}: row {row}"
                        raise MongeError(
                            f"{where} has more cells than the header; quote captions that hold {delimiter!r}"
                        )
                    if any(map(str.strip, cells)):
                        yield dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
                return
    raise MongeError(_needs_columns(location))


def _tabbed(line: str) -> list[str]:
    """Most TSV files quote nothing, so a quotation mark that does not enclose its cell is part of the caption."""
    try:
        return next(csv.reader([line], delimiter="\t", strict=True), [])
    except csv.Error:
        return line.rstrip("\r\n").split("\t")


def _needs_columns(location: Location) -> str:
    return f"{location} needs a header with a column such as file_name or image, and one such as caption or text"
