"""A text file of captions: a table, with or without a header, or else a plain list. Its first lines tell which."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from monge_dist.config.errors import MongeError
from monge_dist.data.sources.caption_text import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    MOST_LINE_CHARACTERS,
    NoCaptionTable,
    caption_columns,
    find_column,
    is_photo_name,
    is_url,
    listing,
    plain_name,
)
from monge_dist.data.tables.dialect import DELIMITERS, find_delimiter

Cells = list[str]
_FIRST_LINES, _MOST_TITLE_LINES, _MOST_LINES_IN_A_CELL = 60, 20, 200
_MOST_COLUMNS = 4096
_ONE_COLUMN = "\0"  # a delimiter that no text holds
_NAME_THEN_CAPTION = re.compile(r"\s*([^\s:]*+):?\s+(.*)", re.DOTALL)
_NUMBERED = re.compile(r"\d+\W[^\d\s]")
_MISSING = {"nan", "NaN", "NA", "N/A", "#N/A", "NULL", "None", "<NA>"}  # as spreadsheets, R and pandas write it


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    start: int  # the number of rows above the data
    header: Cells | None = None


@dataclass(frozen=True)
class TextTable:
    origin: str
    is_named_as_table: bool  # .csv or .tsv
    needs_names: bool
    caption: str | None  # the columns that the user named
    image: str | None

    def records(self, lines: Iterator[str]) -> Iterator[dict[str, str] | str]:
        """A plain list gives its lines. Captions are full of commas, so a header or file names go before sniffing."""
        head = list(islice(lines, _FIRST_LINES))
        lines, filled = chain(head, lines), list(filter(str.strip, head))
        splits = {d: list(self._rows(head, d, is_strict=False)) for d in DELIMITERS if any(d in line for line in head)}
        if layout := self._with_header(splits) or self._without_header(splits):
            return self._records(lines, layout)
        if _mostly(is_photo_name, [_name_and_caption(line)["image"] for line in filled]):
            return map(_name_and_caption, filter(str.strip, lines))
        splits = {delimiter: splits[delimiter]} if (delimiter := find_delimiter(head)) else {}
        if layout := self._with_ids(splits) or self._one_column(filled, splits):
            return self._records(lines, layout)
        return filter(str.strip, lines)

    def _with_header(self, splits: dict[str, list[Cells]]) -> _Layout | None:
        """A caption can hold the word `text` between commas, and so can a title. A column of files settles it."""
        found = []
        for delimiter, rows in splits.items():
            for number, cells in enumerate(rows[:_MOST_TITLE_LINES]):
                if (
                    not 2 <= len(cells) <= _MOST_COLUMNS
                    or any(map(_is_file, cells))
                    or not caption_columns(cells, self.caption)
                ):
                    continue
                below = rows[number + 1 :]
                is_regular = _mostly(len(cells).__eq__, list(map(len, below)))
                is_marked = self.is_named_as_table or delimiter != "," or self.caption
                has_file_header = bool(find_column(cells, [self.image] if self.image else FILE_COLUMNS))
                has_files = any(map(_is_file, chain(*below[:3]))) and (has_file_header or is_regular)
                is_typed_as_prose = all(cell.startswith(" ") for cell in cells[1:]) and not is_marked
                is_likely = (is_regular and not is_typed_as_prose) or (self.is_named_as_table and not number)
                if has_files or ((has_file_header or not number or self.is_named_as_table) and is_likely):
                    names = [f"{cell}{n}" if cell in cells[:n] else cell for n, cell in enumerate(cells)]
                    rank = (not has_file_header, not is_regular, -sum(map(bool, cells)), number)
                    found.append((rank, _Layout(delimiter, names, number + 1, cells)))
        return min(found, key=lambda candidate: candidate[0])[1] if found else None

    def _without_header(self, splits: dict[str, list[Cells]]) -> _Layout | None:
        """Flickr's and CC3M's: one column has file names or URLs."""
        for delimiter, rows in splits.items():
            start = next((n for n, cells in enumerate(rows[:_MOST_TITLE_LINES]) if any(map(_is_file, cells))), None)
            if start is not None and (layout := self._named_by_content(delimiter, rows, start, _is_file)):
                return layout
        return None

    def _with_ids(self, splits: dict[str, list[Cells]]) -> _Layout | None:
        for delimiter, rows in splits.items():
            is_numbered = all(_NUMBERED.match(delimiter.join(cells[:2])) and cells[0].isdigit() for cells in rows[1:])
            may_be_table = self.is_named_as_table or self.needs_names or delimiter in "\t|"
            if len(rows) > 1 and (is_numbered or (may_be_table and len(set(map(len, rows))) == 1)):
                start = int(not any(map(_is_id, rows[0])))
                if layout := self._named_by_content(delimiter, rows, start, _is_id):
                    return layout
        return None

    def _named_by_content(
        self, delimiter: str, rows: list[Cells], start: int, is_name: Callable[[str], bool]
    ) -> _Layout | None:
        if len(rows[start]) > _MOST_COLUMNS:
            raise MongeError(f"{self.origin} has more columns than the limit of {_MOST_COLUMNS:,}")
        columns = [[cells[n].strip() for cells in rows[start:] if n < len(cells)] for n in range(len(rows[start]))]
        named = [n for n, column in enumerate(columns) if sum(map(is_name, column)) > 0.6 * len(rows[start:])]
        texts = [
            n for n, column in enumerate(columns) if n not in named and any(column) and not _mostly(_is_id, column)
        ]
        if not named or not (texts := texts or [n for n in range(len(columns)) if n not in named]):
            return None
        if start and sum(map(bool, header := rows[start - 1])) > 1 and len(header) == len(columns):
            wanted = f"no column {self.caption!r}" if self.caption else "no column such as caption or text"
            raise NoCaptionTable(
                f"{self.origin} has {wanted}, but {listing(header)}; name one with --field caption=NAME"
            )
        if len(texts) > 1:
            raise self._ambiguous(delimiter)
        file = min(named, key=lambda n: is_url(columns[n][0]))
        names = [{file: "image", texts[0]: "caption"}.get(n, "") for n in range(len(columns))]
        return _Layout(delimiter, names, start)

    def _one_column(self, lines: list[str], splits: dict[str, list[Cells]]) -> _Layout | None:
        sure = [self.caption] if self.caption else ["caption", "captions"]
        for number, line in enumerate(lines[: _MOST_TITLE_LINES if self.is_named_as_table else 1]):
            wanted = CAPTION_COLUMNS if self.is_named_as_table and not (number or self.caption) else sure
            if plain_name(line) in map(plain_name, wanted):
                return _Layout(_ONE_COLUMN, [line.strip()], number + 1, [line.strip()])
        if not self.is_named_as_table:
            return None
        for delimiter, rows in splits.items():
            is_split = [any(delimiter == "\t" or cell[:1] not in " " for cell in cells[1:]) for cells in rows]
            if _mostly(bool, is_split):  # prose has a space after its commas
                raise self._ambiguous(delimiter)
        return _Layout(_ONE_COLUMN, ["caption"], 0)

    def _ambiguous(self, delimiter: str) -> MongeError:
        return NoCaptionTable(
            f"{self.origin} has several columns, and no header that tells which holds the captions; "
            f"name that column `caption` in a first line, and quote captions that hold {delimiter!r}"
        )

    def _records(self, lines: Iterator[str], layout: _Layout) -> Iterator[dict[str, str]]:
        width = len(layout.names)
        for cells in islice(self._rows(lines, layout.delimiter), layout.start, None):
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise MongeError(
                    f"{self.origin}: the row {layout.delimiter.join(cells)[:60]!r} has more cells than the first; "
                    f"quote captions that hold {layout.delimiter!r}"
                )
            if cells != layout.header:  # files that were joined repeat it
                cells = ["" if cell.strip() in _MISSING else cell for cell in cells] + [""] * (width - len(cells))
                yield dict(zip(layout.names, cells, strict=False))

    def _rows(self, lines: Iterable[str], delimiter: str, is_strict: bool = True) -> Iterator[Cells]:
        """Many files quote nothing, so a quotation mark that does not enclose its cell is part of the caption."""
        rest, ahead = iter(lines), deque[str]()

        def continued(line: str) -> Iterator[str]:
            """The row's first line, then those that a quoted cell goes on into."""
            yield line
            size = len(line)
            for number in range(_MOST_LINES_IN_A_CELL):
                if number == len(ahead):
                    ahead.extend(islice(rest, 1))
                if number == len(ahead) or _is_next_row(line, ahead[number], delimiter):
                    break
                if (size := size + len(ahead[number])) > MOST_LINE_CHARACTERS:
                    break
                yield ahead[number]
            if is_strict and delimiter in ",;":
                raise MongeError(f"{self.origin}: a quotation mark in the row {line[:60]!r} is not closed")

        while line := ahead.popleft() if ahead else next(rest, ""):
            cells = line.rstrip("\r\n").split(delimiter)
            if '"' in line:
                reader = csv.reader(continued(line), delimiter=delimiter, skipinitialspace=True, strict=True)
                with suppress(csv.Error):
                    cells = next(reader)
                    for _ in range(reader.line_num - 1):
                        ahead.popleft()
            if any(map(str.strip, cells)):
                yield cells


def _is_next_row(first: str, line: str, delimiter: str) -> bool:
    has_files = [any(map(_is_file, text.split(delimiter))) for text in (first, line)]
    return all(has_files) if any(has_files) else delimiter == "\t" and line.count("\t") == first.count("\t") > 0


def _name_and_caption(line: str) -> dict[str, str]:
    found = _NAME_THEN_CAPTION.match(line)
    return {"image": found[1], "caption": found[2]} if found else {"image": line, "caption": ""}


def _is_file(cell: str) -> bool:
    return is_photo_name(cell) or is_url(cell)


def _is_id(cell: str) -> bool:
    return len(cell.split()) == 1 and any(map(str.isdigit, cell))


def _mostly(is_so: Callable[..., bool], items: Sequence) -> bool:
    return sum(map(is_so, items)) > 0.6 * len(items)
