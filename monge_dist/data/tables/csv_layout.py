"""Where the numbers are in a CSV file, and how they are spelled, judged from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from monge_dist.config.errors import MongeError

_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MISSING = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None")
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    decimal_point: str
    skipped_lines: int  # the title and the header
    cells: int  # in each line
    columns: list[int]  # the cells that hold data
    names: list[str] | None


def find_layout(lines: list[str], origin: str) -> CsvLayout:
    filled = [line.strip() for line in lines if line.strip(" \t;,|\r\n")]
    if not filled:
        raise MongeError(f"{origin} is empty")
    later = filled[len(filled) // 2 :]  # past any title
    delimiter = next((mark for mark in "\t;|, " if 2 * sum(mark in line for line in later) > len(later)), ",")
    rows = {
        number: cells
        for number, line in enumerate(lines)
        if any(cells := [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])])
    }
    count = Counter(len(cells) for cells in reversed(rows.values())).most_common(1)[0][0]
    above = [rows.pop(number) for number in _leading_text(rows)]
    if not rows:
        raise MongeError(f"{origin} has no rows of numbers")

    if (delimiter, count) == (",", 2):
        _refuse_lone_decimal_commas(list(rows.values()), bool(above) and len(above[-1]) == 1, origin)
    first, *rest = rows.values()
    if _is_header(first, rest, origin):
        header = rows.pop(next(iter(rows)))
    elif above and (count == 1 or sum(map(bool, above[-1])) > 1 or not above[-1][0]):
        # Of two full lines of text, the second holds units.
        header = above[-2] if count > 1 and len(above) > 1 and sum(map(bool, above[-2])) == count else above[-1]
    else:
        header = None  # a line of one cell above several columns is a title
    if header is not None and len(header) != count:
        raise MongeError(f"{origin}: the header has {len(header)} cells, and the rows below it have {count}")

    data = [cells for cells in rows.values() if len(cells) == count]
    columns = [c for c in range(count) if any(cells[c] for cells in data) or (header and header[c])]
    if header and not header[0] and all(cells[0].isdecimal() for cells in data):
        columns = [column for column in columns if column]  # pandas's unnamed index
    names = [header[column] for column in columns] if header else None
    point = _decimal_point([cells[column] for cells in data for column in columns], delimiter, origin)
    return CsvLayout(delimiter, point, next(iter(rows)), count, columns, names)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell in _MISSING


def _leading_text(rows: dict[int, list[str]]) -> list[int]:
    """The lines before the first one that has a number, or a mark for a missing one."""
    first = next((number for number, cells in rows.items() if any(map(_is_value, cells))), max(rows) + 1)
    return [number for number in rows if number < first]


def _is_header(first: list[str], rest: list[list[str]], origin: str) -> bool:
    """For a line with numbers in it, such as pandas's 0, 1, 2 or a row of years."""
    named = first if first[0] else first[1:]
    whole = [int(cell) for cell in named if cell.isdecimal()]
    if not rest or any(_is_value(cell) and not cell.isdecimal() for cell in named):
        return False
    below = [cell for cells in rest for cell in cells[len(first) - len(named) :] if cell]
    above_fractions = all(_NUMBER.fullmatch(cell) and not cell.lstrip("-").isdecimal() for cell in below)
    if whole == list(range(len(named))):
        if first[0] and len(named) > 1 and not above_fractions:
            raise MongeError(f"{origin}: the line {','.join(first[:4])} may be a header or data; name the columns")
        return above_fractions or not first[0]
    return above_fractions and len(named) > 1 and len(rest) >= 10 and whole == sorted(set(whole))


def _refuse_lone_decimal_commas(rows: list[list[str]], has_one_name: bool, origin: str) -> None:
    after = [cells[-1] for cells in rows]
    if all(map(str.isdecimal, after)) and (has_one_name or any(re.fullmatch(r"0\d+", digits) for digits in after)):
        raise MongeError(f"{origin} may be one column with decimal commas, or two; use decimal points, or name both")


def _decimal_point(cells: list[str], delimiter: str, origin: str) -> str:
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    if with_comma and delimiter != ";" and all(map(_GROUPED_THOUSANDS.fullmatch, with_comma)):
        raise MongeError(f"{origin}: the comma in {with_comma[0]} may mark decimals or thousands; save plain numbers")
    return "," if with_comma else "."
