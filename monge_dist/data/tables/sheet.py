"""All the columns of a file or a data frame, before some are chosen as a table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.cells import (
    are_among,
    is_label,
    is_missing,
    is_number,
    is_text,
    listed,
    number,
    plain,
    shown,
)
from monge_dist.data.tables.table import Table

MOST_COLUMNS = 2**16
FIRST_ROWS = 1000  # by which a column is judged


@dataclass(frozen=True)
class Column:
    other: str | None = None  # what it holds, if not numbers
    whole_numbers: np.ndarray | None = None  # its first values, if all of them are whole

    @staticmethod
    def of_numbers(values: np.ndarray) -> "Column":
        known = values[~np.isnan(values)]
        if not len(known):
            return EMPTY
        return Column(whole_numbers=known if (np.isfinite(known) & (known == known.round())).all() else None)

    @staticmethod
    def of_cells(name: str, cells: Sequence[str]) -> "Column":
        known = [cell for cell in cells if not is_missing(cell)]
        if not any(cells):
            return EMPTY
        if known and all(map(is_number, known)):
            return Column.of_numbers(np.array(list(map(number, known))))
        return Column("text" if is_label(name) or is_text(known) else None)


INDEX, EMPTY, DATES = Column("an id or an index"), Column("empty"), Column("dates or times")


@dataclass(frozen=True)
class Sheet:
    origin: str
    count: int  # of the columns
    names: list[str] | None
    read: Callable[[list[int]], Iterator[np.ndarray]]  # these columns, in chunks
    rows: int | None
    describe: Callable[[], list[Column]] | None = None  # None for a plain matrix
    vectors: dict[int, int] = field(default_factory=dict)  # the dimensions of the columns that hold vectors
    remarks: list[str] = field(default_factory=list)  # on how the file was understood
    texts: Callable[[int], np.ndarray] | None = None  # a whole column's cells, if the format can hold text

    def __post_init__(self) -> None:
        require_few_columns(self.count + sum(dim - 1 for dim in self.vectors.values()), self.origin)

    @cached_property
    def columns(self) -> list[Column]:
        columns = self.describe() if self.describe else [Column()] * self.count
        # One that begins empty may have numbers later. A separator at the end of each line is not worth the search.
        unsure = [
            n
            for n, column in enumerate(columns)
            if column is EMPTY and (n + 1 < self.count or (self.names or [""])[-1])
        ]
        with suppress(MongeError):  # it has text
            for chunk in self.read(unsure) if unsure else ():
                for n in compress(unsure, ~np.isnan(chunk).all(axis=0)):
                    columns[n] = Column()
        return columns

    def name(self, column: int) -> str:
        return (self.names[column] if self.names else "") or f"column {column + 1}"

    def has(self, wanted: Sequence[str]) -> bool:
        return are_among(wanted, self.names or [])

    def find(self, wanted: Sequence[str]) -> list[int]:
        """Case and spacing are ignored where that leaves no doubt, and `a|b` is either."""
        own = self.names or []
        if list(wanted) == own:
            return list(range(self.count))
        exact, loose = _places(own), _places(map(plain, own))
        found: dict[int, str] = {}
        for name in wanted:
            matches = exact[name] or [n for either in name.split("|") for n in loose[plain(either)]]
            if len(matches) != 1 or matches[0] in found:
                has = f"it has {listed(own)}" if own else "it has no header"
                raise MongeError(f"{self.origin} needs one column {' or '.join(map(shown, name.split('|')))}; {has}")
            found[matches[0]] = name
        return list(found)

    def find_stated(self, wanted: Sequence[str]) -> list[int]:
        """Each is a name, or else places counted from 1: 3, 2-5, or 2- for all from the second."""
        found: list[int] = []
        for word in wanted:
            span = None if word in (self.names or []) else re.fullmatch(r"(\d{1,9}+)(-?)(\d{0,9})", word, re.ASCII)
            if span is None:
                found += self.find([word])
                continue
            first, last = int(span[1]), int(span[3] or (self.count if span[2] else span[1]))
            if not 1 <= first <= last <= self.count:
                raise MongeError(f"{self.origin} has the columns 1-{self.count}, and not {word}")
            found += range(first - 1, last)
        return list(dict.fromkeys(found))

    def table(self, chosen: list[int], reasons: dict[int, str] | None = None) -> Table:
        """`reasons` says why other columns are left out."""
        left_out = {self.name(n): reason for n, reason in sorted((reasons or {}).items())}
        if not chosen:
            others = listed([f"{name} ({reason})" for name, reason in left_out.items()])
            raise MongeError(
                f"{self.origin} has no coordinates, only {others}" if others else f"{self.origin} is empty"
            )
        names = [self.names[n] for n in chosen] if self.names and self.vectors.keys().isdisjoint(chosen) else None
        dim, used = sum(self.vectors.get(n, 1) for n in chosen), list(map(self.name, chosen))
        return Table(self.origin, dim, names, partial(self.read, chosen), self.rows, used, left_out, self.remarks)

    def where(self, is_kept: np.ndarray, remark: str) -> "Sheet":
        """With these rows alone."""

        def read(chosen: list[int]) -> Iterator[np.ndarray]:
            start = 0
            for chunk in self.read(chosen):
                yield chunk[is_kept[start : start + len(chunk)]]
                start += len(chunk)

        texts = (lambda column: all_texts(column)[is_kept]) if (all_texts := self.texts) else None
        return replace(self, read=read, rows=int(is_kept.sum()), remarks=[*self.remarks, remark], texts=texts)

    def setting_aside(self, reasons: dict[int, str]) -> "Sheet":
        """So that these columns are not taken for coordinates."""
        return replace(
            self, describe=lambda: [Column(reasons[n]) if n in reasons else own for n, own in enumerate(self.columns)]
        )

    def only(self, chosen: list[int], reason: str) -> Table:
        return self.table(chosen, dict.fromkeys(set(range(self.count)).difference(chosen), reason))

    def without(self, reasons: dict[int, str]) -> Table:
        return self.table(self.besides(reasons), reasons)

    def besides(self, reasons: dict[int, str]) -> list[int]:
        return [n for n in range(self.count) if n not in reasons]


def require_few_columns(count: int, origin: str) -> None:
    if count > MOST_COLUMNS:
        raise MongeError(f"{origin} has {count:,} columns; the limit is {MOST_COLUMNS:,}")


def _places(names: Iterable[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    return places
