"""Columns that say something about a row, such as its treatment or its day, and are no coordinates."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import IN_MEMORY
from monge_dist.config.row_choice import RowChoice
from monge_dist.data.storage import Location
from monge_dist.data.tables import open_sheet
from monge_dist.data.tables.arrays import columns_sheet, open_object
from monge_dist.data.tables.cells import is_missing, is_number, listed, number, plain, shown
from monge_dist.data.tables.sheet import Sheet

UNNAMED = "condition"
_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d)[T ]00:00(:00(\.0+)?)?$")  # a date, as NumPy and pandas spell it
_THOUSANDS = re.compile(r"[1-9],\d{3}$")
_BLANKS = ("", "nan", "<NA>", "NaT")


@dataclass(frozen=True)
class Labels:
    names: list[str]
    columns: list[np.ndarray]  # of fp64 numbers, or of text
    origin: str

    def __len__(self) -> int:
        return len(self.columns[0])

    @staticmethod
    def of_sheet(sheet: Sheet, places: Sequence[int] | None = None) -> "Labels":
        places = range(sheet.count) if places is None else places
        names = [sheet.name(n) if sheet.names else f"{UNNAMED} {n + 1}" for n in places]
        columns = [(name, _column(sheet, n)) for name, n in zip(names, places, strict=True)]
        # A column of vectors, such as a drug's embedding, is so many numbers.
        flat = {
            f"{name} {k + 1}" if values.shape[1] > 1 else name: values[:, k]
            for name, values in columns
            for k in range(values.shape[1])
        }
        return Labels([UNNAMED] if list(flat) == [f"{UNNAMED} 1"] else list(flat), list(flat.values()), sheet.origin)

    @staticmethod
    def of(given: Any, sheet: Sheet | None, origin: str) -> "Labels":
        """From names of the `sheet`'s columns, a table's path, or values: one for each row, in one or more columns."""
        if sheet and (places := named_columns(given, sheet)):
            return Labels.of_sheet(sheet, places)
        if isinstance(given, str) and given.startswith(IN_MEMORY):
            raise MongeError(f"{origin} of this run was a Python object; call monge_dist.fit with it again")
        if isinstance(given, str | os.PathLike):
            if not Location.of(given).exists():
                has = f"; it has {listed(sheet.names)}" if sheet and sheet.names else ""
                table = sheet.origin if sheet else "the data"
                raise MongeError(f"{origin}, {shown(os.fspath(given))}, is neither a column of {table} nor a file{has}")
            return Labels.of_sheet(open_sheet(given))
        if hasattr(given, "to_frame") and given.name is not None:
            given = given.to_frame()
        if isinstance(given, Mapping):
            own = np.broadcast_arrays(*(np.atleast_1d(_as_array(values)) for values in given.values()))
            return Labels.of_sheet(columns_sheet(origin, list(map(str, given)), list(own)))
        if hasattr(given, "columns"):
            return Labels.of_sheet(open_object(given, origin))
        if (values := np.atleast_1d(_as_array(given))).ndim > 2:
            raise MongeError(f"{origin} has shape {values.shape}; give it a value, or a row of values, for each row")
        columns = list(values.reshape(len(values), values.shape[1] if values.ndim > 1 else 1).T)
        return Labels.of_sheet(replace(columns_sheet(origin, [UNNAMED] * len(columns), columns), names=None))

    def categories(self) -> list[list[str] | None]:
        return [None if column.dtype.kind == "f" else sorted(set(column)) for column in self.columns]

    def encoded(self, names: Sequence[str], categories: Sequence[list[str] | None]) -> np.ndarray:
        """[rows, names], as `Anchors` takes them. Columns go by their names if those agree, else by their places."""
        if len(self.names) != len(names):
            raise MongeError(f"{self.origin} has {len(self.names)} values for a row, and needs {listed(names)}")
        own, wanted = (list(map(plain, side)) for side in (self.names, names))
        order = [own.index(name) for name in wanted] if sorted(own) == sorted(wanted) else range(len(names))
        if any(own[n] in wanted and own[n] != name for n, name in zip(order, wanted, strict=True)):
            raise MongeError(f"{self.origin} has {listed(self.names)}, and needs {listed(names)}")
        return np.stack([_encoded(self.columns[n], names[k], categories[k]) for k, n in enumerate(order)], 1)

    def checksum(self) -> str:
        content = (c.tobytes() if c.dtype.kind == "f" else "\0".join(c).encode(errors="replace") for c in self.columns)
        return hashlib.sha256(b"".join(content)).hexdigest()


def named_columns(given: Any, sheet: Sheet) -> list[int]:
    """Those that `given` names: as one name, a list, or a text with commas. None, if it is no such thing."""
    spellings = [[given], given.split(",")] if isinstance(given, str) else [given]
    for names in spellings:
        is_few = isinstance(names, list | tuple) and len(names) <= sheet.count
        if (
            is_few
            and all(isinstance(n, str) and plain(n) for n in names)
            and len(set(names)) == len(names)
            and sheet.has(names)
        ):
            return sheet.find([name.strip() for name in names])
    return []


def typed_condition(given: Any, names: Sequence[str]) -> Any:
    """One condition as people type it, `0.3`, `A,3` or `drug=A,dose=3`, or as a tuple: as a row for `Labels.of`."""
    if isinstance(given, str):
        words = [word.partition("=") for word in (given.split(",") if len(names) > 1 else [given])]
        if sorted(plain(name) for name, mark, _ in words if mark) == sorted(map(plain, names)):
            return {name.strip(): value.strip() for name, _, value in words}
        return [["".join(word).strip() for word in words]]
    if isinstance(given, Mapping) or hasattr(given, "columns") or len(names) == 1:
        return given
    return [list(_as_array(given))] if _as_array(given).shape == (len(names),) else given


def chosen_rows(sheet: Sheet, where: str) -> tuple[int, np.ndarray]:
    """The column that a `RowChoice` names, and for each row whether it holds."""
    name, is_negated, values = RowChoice.of(where)
    (place,) = sheet.find([name])
    labels = Labels.of_sheet(sheet, [place])
    known = labels.categories()
    (column,) = labels.encoded(labels.names, known).T
    words = [values] if values in (known[0] or ()) else values.removeprefix("=").split(",")
    wanted = Labels.of([word.strip() for word in words], None, shown(where)).encoded(labels.names, known)[:, 0]
    is_equal = rounded(column)[:, None] == rounded(wanted)
    if not (is_found := is_equal.any(axis=0)).all():
        raise MongeError(f"no row of {sheet.origin} has {labels.names[0]}={words[int(is_found.argmin())].strip()}")
    return place, is_equal.any(axis=1) != is_negated


def rounded(numbers: np.ndarray) -> np.ndarray:
    """So that 0.1 in fp32 is 0.1 in fp64, while whole numbers such as dates keep every digit."""
    return np.where(numbers == numbers.round(), numbers, numbers.astype(np.float32))


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(
        values.detach().cpu() if hasattr(values, "detach") else values, None if hasattr(values, "dtype") else object
    )


def _column(sheet: Sheet, place: int) -> np.ndarray:
    """[rows, values]: numbers if all its cells are, and otherwise text."""
    try:
        return np.asarray(sheet.table([place]).whole(), np.float64)
    except MongeError:
        if not sheet.texts or place in sheet.vectors:
            raise
        distinct, rows = np.unique(sheet.texts(place), return_inverse=True)
        cells = np.array([cell.strip() for cell in distinct.tolist()], object)
        words = [cell for cell in cells if not is_number(cell)]  # "none" is a common name for a control
        if not words and not any(map(_THOUSANDS.search, cells)):  # the text was in rows that were not chosen
            numbers = np.array(list(map(number, cells)))
            if np.isfinite(numbers).all():
                return numbers[rows, None]
        if len(words) < len(cells) and all(is_missing(word) and word.casefold() != "none" for word in words):
            raise
    if (is_blank := np.isin(cells, _BLANKS)[rows]).any():
        raise MongeError(f"{sheet.origin}: data row {int(is_blank.argmax()) + 1} has no {sheet.name(place)}")
    if {cell.casefold() for cell in cells} <= {"true", "false"}:  # as a data frame's flags are numbers
        return np.array([float(cell.casefold() == "true") for cell in cells])[rows, None]
    return np.array([_MIDNIGHT.sub(r"\1", cell) for cell in cells], object)[rows, None]


def _encoded(column: np.ndarray, name: str, known: list[str] | None) -> np.ndarray:
    if known is None:
        if column.dtype.kind != "f":
            raise MongeError(
                f"{name} is a number, and {shown(next((c for c in column if not is_number(c)), column[0]))} is none"
            )
        return column
    distinct, rows = np.unique(column, return_inverse=True)
    return np.array([_place(value, name, known) for value in distinct.tolist()], np.float64)[rows]


def _place(value: str | float, name: str, known: list[str]) -> int:
    if isinstance(value, float):  # among categories such as control, 1 and 10
        texts = [{"true": "1", "false": "0"}.get(text.casefold(), text) for text in known]
        alike = [n for n, text in enumerate(texts) if is_number(text) and number(text) == value]
    elif value in known:
        return known.index(value)
    else:
        alike = [n for n, text in enumerate(known) if text.casefold() == value.casefold()]
    if len(alike) != 1:
        text = f"{value:g}" if isinstance(value, float) else value
        raise MongeError(f"{name} has no category {shown(text)}; it has {listed(known)}")
    return alike[0]
