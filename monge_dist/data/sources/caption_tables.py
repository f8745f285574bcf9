"""A file of captions in any format, as rows of an image's name and its captions."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import IO, Any

from monge_dist.config.errors import MongeError
from monge_dist.data.sources.caption_json import Record, as_record, records_in
from monge_dist.data.sources.caption_lines import TextTable
from monge_dist.data.sources.caption_text import (
    FILE_COLUMNS,
    MOST_LINE_CHARACTERS,
    NoCaptionTable,
    caption_columns,
    captions_in,
    find_column,
    is_photo_name,
    is_url,
    listing,
)
from monge_dist.data.sources.parquet import parquet_file
from monge_dist.data.storage import Location

TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".parquet")
MOST_JSON_BYTES, MOST_JSON_LINE_CHARACTERS = 2**28, 2**24
_START_OF_JSON = re.compile(r"""(\[\s*+)?\{\s*+"[^"]*+"\s*+:|\[\s*?\n\s*+["\[]""")

CaptionRow = tuple[str, list[str]]
"""The name is empty where a row has none."""


@dataclass(frozen=True)
class CaptionFile:
    origin: str
    suffix: str
    size: int
    open: Callable[[], IO[bytes]]
    caption: str | None = None  # the columns that the user named
    image: str | None = None

    @staticmethod
    def at(location: Location, caption: str | None = None, image: str | None = None) -> "CaptionFile":
        if (info := location.info()).get("type") == "directory":
            raise MongeError(f"{location} is a folder, not a file of captions; put each a.txt beside its a.jpg")
        return CaptionFile(str(location), location.suffix, info.get("size") or 0, location.open, caption, image)

    def rows(self, needs_names: bool) -> Iterator[CaptionRow]:
        columns: dict[tuple[str, ...], tuple[str | None, list[str]]] = {}
        has_captions = False
        try:
            for record in self._records(needs_names):
                if isinstance(record, str):
                    if needs_names or self.caption:
                        raise self._is_a_list(needs_names)
                    name, captions = None, captions_in(record)
                else:
                    if (keys := tuple(record)) not in columns:
                        columns[keys] = self._columns(record)
                    file, texts = columns[keys]
                    name, captions = file and record[file], [c for key in texts for c in captions_in(record[key])]
                has_captions = has_captions or bool(captions)
                name = name.get("path") if isinstance(name, dict) else name  # as Hugging Face stores an image
                yield "" if name is None else str(name).strip(), captions
        except UnicodeError as error:
            raise MongeError(f"{self.origin} is not UTF-8 text; save it as plain text or CSV in UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise NoCaptionTable(f"{self.origin} is not readable as JSON: {str(error)[:200]}") from error
        there = listing(next(iter(columns), ()))
        if columns and not any(texts for _, texts in columns.values()):
            wanted = repr(self.caption) if self.caption else "such as caption or text"
            raise NoCaptionTable(
                f"{self.origin} has no column {wanted}, but {there}; name one with --field caption=NAME"
            )
        if not has_captions:
            raise NoCaptionTable(f"{self.origin} holds no captions")
        if needs_names and not any(file for file, _ in columns.values()):
            wanted = repr(self.image) if self.image else "such as file_name or image"
            raise NoCaptionTable(
                f"{self.origin} has no column {wanted}, but {there}; name one with --field image=NAME, "
                "or give the file as --captions with --unpaired"
            )

    def _is_a_list(self, needs_names: bool) -> MongeError:
        advice = "leave out --field caption" if self.caption else "give it as --captions with --unpaired"
        return NoCaptionTable(
            f"{self.origin} is a plain list of captions{', and names no images' * needs_names}; {advice}"
        )

    def _columns(self, record: Record) -> tuple[str | None, list[str]]:
        """Of file names and of captions. A column that holds file names goes before one that is only called so."""
        texts = caption_columns(list(record), self.caption)
        others = [key for key in record if key not in texts]
        if self.image:
            return find_column(others, [self.image]), texts
        named = [key for key in others if is_photo_name(text := str(record[key])) and not is_url(text)]
        return find_column(named, FILE_COLUMNS) or next(iter(named), find_column(others, FILE_COLUMNS)), texts

    def _records(self, needs_names: bool) -> Iterator[Record | str]:
        if self.suffix == ".parquet":
            yield from self._parquet_records()
            return
        with self._text() as text:
            start = text.read(MOST_LINE_CHARACTERS).lstrip()
        if _is_json_lines(start, self.suffix):
            for number, line in enumerate(self._lines(MOST_JSON_LINE_CHARACTERS), start=1):
                try:
                    yield from [as_record(json.loads(line))] if line.strip() else []
                except json.JSONDecodeError as error:
                    raise ValueError(f"{error.msg} in line {number}") from error
        elif self.suffix in (".json", ".jsonl") or _START_OF_JSON.match(start):
            yield from records_in(self._document(start), self.caption, needs_names)
        else:
            table = TextTable(self.origin, self.suffix in TABLE_EXTENSIONS, needs_names, self.caption, self.image)
            yield from table.records(dropwhile(str.isspace, self._lines(MOST_LINE_CHARACTERS)))

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open(), encoding="utf-8-sig")

    def _lines(self, most: int) -> Iterator[str]:
        with self._text() as text:
            for number, line in enumerate(iter(partial(text.readline, most + 1), ""), start=1):
                if len(line) > most and not line.endswith("\n"):
                    raise MongeError(f"{self.origin}: line {number} is longer than the limit of {most:,} characters")
                if "\0" in line:
                    raise MongeError(f"{self.origin} is not UTF-8 text, or is damaged: line {number} holds a zero byte")
                yield line

    def _document(self, start: str) -> Any:
        if not start.startswith(("[", "{")):
            raise ValueError("it starts with no list or object")
        if self.size > MOST_JSON_BYTES:
            raise MongeError(
                f"{self.origin} is larger than the limit of {MOST_JSON_BYTES >> 20} MiB for one JSON value; "
                "save it as JSON Lines, CSV or Parquet"
            )
        with self._text() as text:
            return json.load(text)

    def _parquet_records(self) -> Iterator[Record]:
        with parquet_file(self.open, self.origin) as file:
            first: Record = next((batch.to_pylist()[0] for batch in file.batches(1)), {})
            name, texts = self._columns(first)
            unread = dict.fromkeys(first)  # their names serve in messages
            for batch in file.batches(1024, [*texts, *filter(None, [name])]):
                yield from (unread | record for record in batch.to_pylist())


def _is_json_lines(start: str, suffix: str) -> bool:
    first, _, rest = start.partition("\n")
    if suffix in (".jsonl", ".ndjson"):
        return first.strip() not in ("[", "{")
    try:
        return bool(rest.strip()) and isinstance(json.loads(first), object if suffix == ".json" else dict)
    except ValueError:
        return False
