"""What the first lines of a text table say about the rest."""

import csv
import io
import re
from dataclasses import dataclass

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables.cells import is_number, is_whole, listed
from monge_dist.data.tables.dialect import DELIMITERS, find_delimiter
from monge_dist.data.tables.header import Head, Row, find_head
from monge_dist.data.tables.sheet import EMPTY, INDEX, Column, require_few_columns

MOST_LINE_BYTES = 2**20
_ENOUGH_LINES, _ENOUGH_BYTES, _MOST_BYTES = 32, 2**16, 2**20


@dataclass(frozen=True)
class FirstRows:
    origin: str
    delimiter: str
    head: Head
    offset: int  # of the data, in bytes
    titles: list[int]  # the lines above the data that are neither blank nor the header

    @property
    def dim(self) -> int:
        return len(self.head.columns)

    @property
    def names(self) -> list[str] | None:
        return self.head.header.cells if self.head.header else None

    def describe(self) -> list[Column]:
        names = self.names or [""] * self.dim
        columns = list(map(Column.of_cells, names, self.head.columns))
        unnamed = next((n for n, name in enumerate(names) if name), 0)  # as the levels of pandas's index are
        return [INDEX if n < unnamed and column is not EMPTY else column for n, column in enumerate(columns)]

    def remarks(self) -> list[str]:
        header = f"the header is line {self.head.header.line}" if self.head.header else "no header"
        return [header, *([f"lines of text passed over: {listed(list(map(str, self.titles)))}"] if self.titles else [])]

    def decimal_point(self, chosen: list[int]) -> str:
        """Refuses a mark that may as well group thousands, as in 1,234 or 1.234."""
        columns = [self.head.columns[n] for n in chosen]
        marked = {mark: [c for column in columns for c in column if mark in c and is_number(c)] for mark in ".,"}
        mark = "," if len(marked[","]) > len(marked["."]) else "."
        groups = re.compile(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")
        if marked[mark] and all(map(groups.fullmatch, marked[mark])):
            # Semicolons go with decimal commas. A writer of three decimals would not write 987 beside 1.234.
            is_foreign = (mark == ",") != (self.delimiter == ";")
            is_mixed = any(any(map(is_whole, column)) and any(map(groups.fullmatch, column)) for column in columns)
            if is_foreign or (is_mixed and self.delimiter == "\t" and _reach_hundreds(columns)):
                raise MongeError(
                    f"{self.origin}: the {'comma' if mark == ',' else 'point'} in {marked[mark][0]} may mark decimals "
                    "or thousands; save the numbers without marks for thousands, and with other than three decimals"
                )
        return mark


def _reach_hundreds(columns: list[tuple[str, ...]]) -> bool:
    return any(is_whole(cell) and 100 <= abs(int(cell)) < 1000 for column in columns for cell in column)


def line_too_long(origin: str) -> MongeError:
    return MongeError(f"{origin} has a line of more than 1 MiB, which is the limit; put one sample on each line")


def read_first_rows(location: Location, wanted: list[str]) -> FirstRows:
    origin, lines = str(location), _first_lines(location)
    texts = [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else []
    delimiter = find_delimiter(texts, DELIMITERS + " ") or ","
    if not (rows := _split(texts, delimiter, origin)):
        raise MongeError(f"{origin} is empty")
    head = find_head(rows, delimiter == " ", wanted, origin)
    if delimiter == "," and len(head.columns) == 2:
        _refuse_lone_decimal_commas(head, [row for row in rows if row.line < head.first_line], origin)
    titles = [
        row.line for row in rows if row.line < head.first_line and not (head.header and row.line == head.header.line)
    ]
    above = "".join(lines[: head.first_line - 1]) or lines[0].removesuffix(texts[0])  # at least the byte order mark
    return FirstRows(origin, delimiter, head, len(above.encode()), titles)


def _first_lines(location: Location) -> list[str]:
    lines: list[str] = []
    size = 0
    try:
        with io.TextIOWrapper(location.open(), encoding="utf-8", newline="") as text:
            while size < (_ENOUGH_BYTES if len(lines) >= _ENOUGH_LINES else _MOST_BYTES) or len(lines) < 3:
                if not (line := text.readline(MOST_LINE_BYTES + 3)):
                    break
                if len(line) > MOST_LINE_BYTES + 2:
                    raise line_too_long(str(location))
                lines.append(line)
                size += len(line)
    except UnicodeDecodeError as error:
        raise MongeError(f"{location} is not UTF-8 text; save it as CSV UTF-8") from error
    return lines


def _split(lines: list[str], delimiter: str, origin: str) -> list[Row]:
    """Without the blank rows."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MOST_LINE_BYTES))
    lines = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
    reader, rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], 1
    for cells in reader:
        require_few_columns(len(cells), origin)
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def _refuse_lone_decimal_commas(head: Head, above: list[Row], origin: str) -> None:
    before, after = head.columns
    has_one_name = bool(above) and len(above[-1].cells) == 1
    has_odd_zero = "-0" in before or any(re.fullmatch(r"0\d+", digits) for digits in after)
    if all(map(str.isdecimal, after)) and all(map(is_whole, before)) and (has_one_name or has_odd_zero):
        raise MongeError(f"{origin} may be one column with decimal commas, or two; use decimal points, or name both")
