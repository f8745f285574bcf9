"""Where the data begin in a text table. A line is passed over only if it cannot be a row of data.

Sniffers take any first line for a header whose types differ from those below it, and so drop a row that holds #DIV/0!.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.cells import are_among, is_label, is_number, is_text, is_whole, is_word, listed, number

_FLOAT_AS_PANDAS_WRITES = re.compile(r"[.,]0$|\d{7}")
_LONG_RUN = 10  # so many rising numbers in a line, or fractions below a whole number, are no accident


class Row(NamedTuple):
    line: int  # where it begins, counted from 1
    cells: list[str]


@dataclass(frozen=True)
class Head:
    header: Row | None
    first_line: int  # of the data
    columns: list[tuple[str, ...]]  # the cells of the first rows of data


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or cells[0] == "#"


def find_head(rows: list[Row], is_spaced: bool, wanted: list[str], origin: str) -> Head:
    """`rows` are the file's first. A line that holds all the `wanted` names settles a doubt."""
    later = [row.cells for row in rows[len(rows) // 2 :] if not is_comment(row.cells)] or [rows[-1].cells]
    counts = Counter(map(len, later)), Counter(len(row.cells) for row in rows)
    dim = max(map(len, reversed(later)), key=lambda cells: (counts[0][cells], counts[1][cells]))
    below = list(zip(*(cells for cells in later if len(cells) == dim), strict=True))
    numeric = [
        n for n, column in enumerate(below) if any(column) and not (is_text(column) or all(map(is_word, column)))
    ]
    shape = _Shape(dim, numeric, is_spaced, has_spare_cell=not any(below[-1]))

    rows = rows[_begins_with_dated_title(rows, shape) :]
    start = next((n for n, row in enumerate(rows) if numeric and shape.is_data(row.cells)), None)
    if start is None:
        raise MongeError(f"{origin} has no rows of numbers; line {rows[-1].line} is {listed(rows[-1].cells)}")
    while start and shape.is_damaged_data(rows[start - 1].cells):
        start -= 1
    data = [row for row in rows[start:] if len(row.cells) == dim]
    header = _header_among(
        rows[:start], rows[start].line, shape, wanted, _are_row_names([row.cells[0] for row in data])
    )
    if header is None and len(data) > 1 and data[0] is rows[start] and _is_header(data, shape, wanted, origin):
        header, start = data.pop(0), start + 1
    columns = list(zip(*(row.cells for row in data), strict=True)) or below
    return Head(header and _full_header(header, columns, is_spaced, origin), rows[start].line, columns)


def _begins_with_dated_title(rows: list[Row], shape: "_Shape") -> bool:
    """Such as `Results of May, 2024`, which has a row's cells, and stands above a blank line or a header."""
    if len(rows) < 2 or not _may_be_dated_title(rows[0].cells, [row.cells for row in rows[1:]]):
        return False
    return rows[1].line > rows[0].line + 1 or not shape.is_data(rows[1].cells)


def _may_be_dated_title(first: list[str], rest: list[list[str]]) -> bool:
    *words, last = first
    is_phrase = bool(words) and all(map(is_word, words)) and " " in " ".join(words)
    years_below = sum(_is_year(cells[-1]) for cells in rest)
    return is_phrase and is_whole(last) and _is_year(last) and 2 * years_below < len(rest)


def _are_row_names(keys: Sequence[str]) -> bool:
    return is_text(keys) or any(list(keys) == list(map(str, range(start, start + len(keys)))) for start in (0, 1))


def _full_header(header: Row, columns: list[tuple[str, ...]], is_spaced: bool, origin: str) -> Row | None:
    """R gives its row names no cell in the header."""
    cells, keys = len(header.cells), columns[0]
    if cells == len(columns):
        return header
    if cells == len(columns) - 1 and (_are_row_names(keys) or (cells > 1 and not is_spaced and _are_keys(keys))):
        return Row(header.line, ["", *header.cells])
    if cells == 1 or is_spaced:
        return None
    raise MongeError(
        f"{origin}: the header in line {header.line} has {cells} cells, and the rows below it have {len(columns)}; "
        "give each column a name, or remove the line"
    )


@dataclass(frozen=True)
class _Shape:
    dim: int
    numeric: list[int]  # the columns that hold numbers
    is_spaced: bool  # so the words of a title are cells too
    has_spare_cell: bool  # after a separator at the end of each line

    def is_data(self, cells: list[str]) -> bool:
        if is_comment(cells) and (0 in self.numeric or len(cells) != self.dim):
            return False
        is_full = len(cells) == self.dim and all(cells[n] and not is_word(cells[n]) for n in self.numeric)
        # Rules such as ---- are no data, and neither is a header such as Name,Inf.
        return (is_full or not any(map(is_word, cells))) and any(re.search(r"\w", cell) for cell in cells)

    def is_damaged_data(self, cells: list[str]) -> bool:
        if len(cells) != self.dim or is_comment(cells):
            return False
        own = [cells[n] for n in self.numeric]
        words, numbers = sum(map(is_word, own)), [cell for cell in own if not is_word(cell) and re.search(r"\d", cell)]
        if len(own) == words == 1:
            return bool(re.fullmatch(r"\d[\d.,]*+ ?\D{1,3}", own[0]))  # 5kg
        return not words or (bool(numbers) and not (words > len(numbers) and all(map(is_whole, numbers))))

    def as_names(self, cells: list[str]) -> list[str] | None:
        """None for a title."""
        if is_comment(cells) and not (cells[0] == "#" and len(cells) == self.dim):  # as np.savetxt writes a header
            cells = cells[1:] if cells[0] == "#" else [cells[0][2:].strip(), *cells[1:]]
            return cells if len(cells) == self.dim else None
        is_one_name = bool(cells[0]) and len(cells) == self.dim - 1 == 1 + self.has_spare_cell
        if not any(cells[self.dim :]) and (len(cells) > self.dim or (self.has_spare_cell and cells[-1])):
            cells = [*cells, ""][: self.dim]
        names_all = len(cells) == self.dim and all(cells[n] for n in self.numeric if n)
        return cells if names_all or sum(map(bool, cells)) > 1 or is_one_name else None


def _header_among(
    above: list[Row], first_line: int, shape: _Shape, wanted: list[str], has_row_names: bool
) -> Row | None:
    """Titles stand above the header, and units below it."""
    above = [row for row in above if not (shape.is_spaced and row.cells[0] == "#" and row.line < first_line - 1)]
    texts = [Row(row.line, names) for row in above if (names := shape.as_names(row.cells))]
    fitting = [row for row in texts if len(row.cells) == shape.dim]
    if named := [row for row in fitting if are_among(wanted, row.cells)]:
        return named[0]
    nearest = texts[-1] if texts and texts[-1].line == first_line - 1 else None
    if not fitting or (nearest and has_row_names and len(nearest.cells) == shape.dim - 1):
        return nearest
    last = fitting[-1]
    for row in above if not shape.is_spaced else ():
        if row.line == last.line - 1 and row in fitting and sum(map(bool, row.cells)) > 1:
            return row if all(row.cells[n] for n in shape.numeric if n) else last
    return last


def _are_keys(column: Sequence[str]) -> bool:
    return all(map(is_whole, column)) and len(set(column)) == len(column)


def _rises(cells: list[str]) -> bool:
    return all(map(is_number, cells)) and all(a < b for a, b in pairwise(map(number, cells)))


def _is_header(data: list[Row], shape: _Shape, wanted: list[str], origin: str) -> bool:
    """For a first line with numbers in it."""
    first, *rest = (row.cells for row in data)
    if (is_header := _judge_first_line(first, rest, shape)) is None and not are_among(wanted, first):
        raise MongeError(
            f"{origin}: line {data[0].line} ({listed(first)}) may be a header or data. If it is a header, begin each "
            "name with a letter; if it is data, put a line of such names above it"
        )
    return is_header is not False


def _judge_first_line(first: list[str], rest: list[list[str]], shape: _Shape) -> bool | None:
    """Whether it is a header, or None if it may be either."""
    if all(is_word(first[n]) for n in shape.numeric) or _may_be_dated_title(first, rest):
        return None  # 400nm, or 5kg
    columns = [n for n in shape.numeric if not is_word(first[n]) and (n or (first[0] and not is_label(first[0])))]
    names, below = [first[n] for n in columns], [cells[n] for cells in rest for n in columns]
    if not names or not all(map(is_number, names)):
        return False
    rises = _rises(names)
    is_axis = rises and len(names) >= _LONG_RUN and not any(_rises([cells[n] for n in columns]) for cells in rest)
    if not all(map(is_whole, names)):
        return None if is_axis else False

    counts = names == list(map(str, range(len(names))))  # as pandas names columns
    above_fractions = not any(map(is_whole, below))
    has_index = 0 not in shape.numeric or _are_keys([cells[0] for cells in rest])
    if is_label(first[0]) or (not first[0] and (counts or (rises and has_index))):
        return True
    are_years = len(shape.numeric) > 1 and all(map(_is_year, names)) and not any(map(_is_year, below))
    if are_years and above_fractions:
        return True
    by_pandas = len(names) > 1 and above_fractions and any(map(_FLOAT_AS_PANDAS_WRITES.search, below))
    if counts and (by_pandas or is_axis):
        return True
    stands_out = above_fractions and rises and len(names) > 1 and len(rest) >= _LONG_RUN
    return None if is_axis or stands_out or are_years or (counts and (len(names) > 1 or above_fractions)) else False


def _is_year(cell: str) -> bool:
    return bool(re.fullmatch(r"(1[89]|2[01])\d\d([.,]\d*+)?", cell))
