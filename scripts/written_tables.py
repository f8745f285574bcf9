"""Known numbers, written as people and programs write tables."""

import csv
import io
from dataclasses import dataclass
from random import Random

import numpy as np

_NAMES = [
    ["a", "b", "c", "d", "e"],
    ["Sepal length (cm)", "Sepal width (cm)", "x, y", 'size "L"', "Größe"],
    ["PC_1", "PC_2", "PC_3", "PC_4", "PC_5"],
    ["400nm", "450nm", "500nm", "550nm", "600nm"],
]
_TITLES = [["My export"], ["Results of May, 2024", ""], ["# seed=3; units: m", "# by the simulator v1.2", ""], [""]]
_SPELLINGS = ["{!r}", "{:.18e}", "{:.4f}", "{:.2f}", "{:g}", "{:+.5f}", "{:.0f}"]
_LABELS = {
    "": str,
    "Unnamed: 0": str,
    "ID": lambda n: str(n * 7919 % 10007),
    "cell_id": lambda n: f"AAAC-{n}",
    "city": lambda n: ["New York", "Rome", "Paris, Texas"][n % 3],
    "day": lambda n: f"2024-01-{n % 28 + 1:02} 12:00:00",
}
DAMAGED_CELLS = ["#DIV/0!", "#N/A", "#WERT!", "$5", "5 €", "1,234.5", "1 234", "(5)", "−5", "5%", "NA", "-", "?", "NaN"]


@dataclass(frozen=True)
class Written:
    content: bytes
    values: np.ndarray
    names: list[str] | None


def written_table(random: Random, damage: str | None = None) -> Written:
    """`damage` takes the place of one number, most often in the first row."""
    rows, width = random.choice([2, 3, 12, 40, 150]), random.randint(1, 5)
    delimiter, spelling, scale = random.choice(",,;\t| "), random.choice(_SPELLINGS), random.choice([1, 10, 3000])
    cells = [[spelling.format(random.gauss(0, scale)) for _ in range(width)] for _ in range(rows)]
    if random.random() < 0.2:
        cells[0] = [str(random.randint(0, 9)) for _ in range(width)]
    values = np.array(cells, float)
    if delimiter in ";\t" and width > 1 and random.random() < 0.5:
        cells = [[cell.replace(".", ",") for cell in row] for row in cells]
    if damage is not None:
        cells[random.choice([0, 0, rows - 1, random.randrange(rows)])][random.randrange(width)] = damage

    names = random.choice(_NAMES[: 3 + (width > 1)])[:width] if random.random() < 0.7 else None
    header = list(names or ())
    if random.random() < 0.4:
        label = random.choice(list(_LABELS) if names else ["cell_id", "city", "day"])
        place = random.choice([0, width]) if label else 0
        header.insert(place, label)
        for number, row in enumerate(cells):
            row.insert(place, _LABELS[label](number))
        if not label and random.random() < 0.5:  # as R does
            del header[0]

    quoting, ending = random.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL]), random.choice(["\n", "\r\n", "\r"])
    lines = [_line(row, delimiter, quoting) for row in ([header] if names else []) + cells]
    if '"' not in "".join(lines) and random.random() < 0.3:
        lines = [" " * (delimiter == " ") + line.replace(delimiter, f"{delimiter} ") for line in lines]
    if random.random() < 0.1:
        lines = [line + delimiter for line in lines]
    for _ in range(random.choice([0, 0, 2])):
        lines.insert(random.randint(2, len(lines)), random.choice(["", " ", delimiter * (len(cells[0]) - 1)]))
    if random.random() < 0.3 and (names or len(cells[0]) > 1):  # above one column, a title is its name
        lines = random.choice(_TITLES) + lines
    text = random.choice(["", "\ufeff"]) + ending.join(lines) + ending * random.randint(0, 2)
    return Written(text.encode(), values, names)


def _line(cells: list[str], delimiter: str, quoting: int) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="").writerow(cells)
    return text.getvalue()
