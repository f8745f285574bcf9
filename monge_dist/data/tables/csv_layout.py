"""Where the numbers are in a CSV file, and how they are spelled, judged from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from monge_dist.config.errors import MongeError

_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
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

    first, *rest = rows.values()
    body = rest or [first]
    header = above[-1] if above and len(above[-1]) == count and (count == 1 or sum(map(bool, above[-1])) > 1) else None
    if rest and _is_header(first, rest):
        header = rows.pop(next(iter(rows)))
    elif above and header is None and len(above[-1]) == count and not above[-1][0]:
        header = above[-1]  # one named column beside pandas's index
    elif above and header is None and (delimiter, count) == (",", 2) and all(map(str.isdecimal, (r[-1] for r in body))):
        raise MongeError(f"{origin} may be one column with decimal commas, or two; give it a header or decimal points")
    elif above and header is None and sum(map(bool, above[-1])) > 1:
        raise MongeError(f"{origin}: the header has {len(above[-1])} cells, and the rows below it have {count}")
    if header is not None and len(header) != count:
        raise MongeError(f"{origin}: the header has {len(header)} cells, and the rows below it have {count}")

    data = [cells for cells in rows.values() if len(cells) == count]
    columns = [c for c in range(count) if any(cells[c] for cells in data) or (header and header[c])]
    if header and not header[0] and [cells[0] for cells in data if not cells[0].isdecimal()] == []:
        columns = [column for column in columns if column]  # pandas's unnamed index
    names = [header[column] for column in columns] if header else None
    point = _decimal_point([cells[column] for cells in data for column in columns], delimiter, origin)
    return CsvLayout(delimiter, point, next(iter(rows)), count, columns, names)


def _leading_text(rows: dict[int, list[str]]) -> list[int]:
    """The lines before the first one that has a number."""
    first = next((number for number, cells in rows.items() if any(map(_NUMBER.fullmatch, cells))), max(rows) + 1)
    return [number for number in rows if number < first]


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """For a line with numbers in it: whether it is pandas's default header, 0, 1, 2, above fractions."""
    named = first[1:] if not first[0] else first
    if named == [str(column) for column in range(len(named))]:
        return not first[0] or not any(cell.lstrip("-").isdecimal() for cell in rest[0])
    return False


def _decimal_point(cells: list[str], delimiter: str, origin: str) -> str:
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    if with_comma and delimiter != ";" and all(map(_GROUPED_THOUSANDS.fullmatch, with_comma)):
        raise MongeError(f"{origin}: the comma in {with_comma[0]} may mark decimals or thousands; save plain numbers")
    return "," if with_comma else "."
