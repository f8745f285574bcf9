"""One side of a `fit`, as it was read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import EXAMPLE, IN_MEMORY
from monge_dist.core.hashing import vector_hashes
from monge_dist.data.examples import example_rows
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, open_sheet
from monge_dist.data.tables.annotated import annotated_sheet, is_annotated
from monge_dist.data.tables.arrays import open_object
from monge_dist.data.tables.cells import listed
from monge_dist.data.tables.coordinates import (
    certain_table,
    crossed_pair,
    matching_order,
    not_coordinates,
    refuse_doubtful,
)
from monge_dist.data.tables.items import CUT
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.spilling import joined
from monge_dist.data.tables.table import in_chunks

LEAST_ROWS = 10
MOST_COLUMNS = 4096
MOST_HELD_OUT = 20_000
_LEAST_WEIGHTED_ROWS = 2**17
_MOST_COPIES, _LEAST_POINTS_FOR_COPIES = 10, 50
_ATOM_SHARE, _ATOM_ROWS = 0.02, 200


def as_sheet(data: Any, role: str, columns: list[str] | None = None, representation: str | None = None) -> Sheet:
    """`data` is a path, a URL, an array, a tensor, a sparse matrix, a data frame, an AnnData, or a sheet already."""
    if isinstance(data, Sheet):
        return data
    if isinstance(data, str) and data.startswith(IN_MEMORY):
        raise MongeError(f"the {role} of this run was a Python object; call monge_dist.fit with it again")
    if isinstance(data, str) and data.startswith(EXAMPLE):
        data = example_rows(data.removeprefix(EXAMPLE))
    if is_annotated(data):
        return annotated_sheet(data, representation, f"the {role}")
    is_file = isinstance(data, str) or hasattr(data, "__fspath__")
    return open_sheet(data, columns, representation) if is_file else open_object(data, f"the {role}")


def _coordinates(sheet: Sheet, stated: list[str] | None, weights: list[int], role: str) -> tuple[list[int], Table]:
    reasons = dict.fromkeys(weights, "the weights")
    if stated:
        chosen = [n for n in sheet.find_stated(stated) if n not in weights]
        reasons = dict.fromkeys(set(range(sheet.count)).difference(chosen), f"not in data.{role}_columns") | reasons
    else:
        chosen = sheet.besides(reasons := not_coordinates(sheet) | reasons)
        refuse_doubtful(sheet, chosen, f"data.{role}_columns")
    return chosen, sheet.table(chosen, reasons)


def _columns(values: np.ndarray, chosen: Sequence[int]) -> np.ndarray:
    return joined(chunk.take(chosen, axis=1) for chunk in in_chunks(values))


def _checked_weights(table: Table, rows: int, origin: str) -> np.ndarray:
    if (values := table.whole()).shape != (rows, 1):
        raise MongeError(f"{table.origin} has shape {values.shape}, and {origin} has {rows} rows, each with one weight")
    if (values < 0).any():
        raise MongeError(f"{table.origin}: data row {int(values.argmin()) + 1} is negative")
    if not values.any():
        raise MongeError(f"{table.origin}: all are zero")
    return values[:, 0].astype(np.float64)


@dataclass(frozen=True)
class Samples:
    origin: str
    values: np.ndarray  # [rows, dim]
    names: list[str] | None
    weights: np.ndarray | None
    groups: np.ndarray  # a number for each row, which equal rows share
    left_out: list[str] = field(default_factory=list)  # the table's other columns
    account: str = ""  # of what was read, for the user
    is_cut: bool = False  # from an iterable that went on

    @staticmethod
    def read(data: Any, weights: Any, role: str, columns: list[str] | None = None) -> "Samples":
        """`weights` is None, the name of one of the data's columns, or one more table."""
        sheet = as_sheet(data, role, columns)
        own_weights = sheet.find([weights]) if isinstance(weights, str) and sheet.has([weights]) else []
        if isinstance(weights, str) and not own_weights and not Location.of(weights).exists():
            raise MongeError(f"the weights {weights!r} are neither a column of {sheet.origin} nor a file")
        chosen, table = _coordinates(sheet, columns, own_weights, role)
        if table.dim > MOST_COLUMNS:
            raise MongeError(f"{table.origin} has {table.dim} columns; the limit is {MOST_COLUMNS}")
        values = sheet.table(chosen + own_weights).whole()
        if own_weights:
            values, weights = _columns(values, range(table.dim)), np.array(values[:, table.dim :])
        if weights is not None:
            weights = _checked_weights(certain_table(as_sheet(weights, f"{role}'s weights")), len(values), table.origin)
        if len(values) < LEAST_ROWS:
            raise MongeError(f"{table.origin} has {len(values)} rows; a map needs at least {LEAST_ROWS}")
        if all((chunk == values[0]).all() for chunk in in_chunks(values)):
            raise MongeError(f"all rows of {table.origin} are the same point")
        if sheet.remarks and values[-1].any() and np.allclose(values[-1], values[:-1].sum(axis=0), 1e-4, 0):
            raise MongeError(f"the last row of {table.origin} is the total of the others; remove it")
        account = f"{role}: {len(values):,} rows, {table.understanding()}"
        groups, is_cut = np.unique(vector_hashes(values), return_inverse=True)[1], CUT in sheet.remarks
        return Samples(table.origin, values, table.names, weights, groups, list(table.left_out), account, is_cut)

    def aligned_to(self, source: "Samples", by_position: bool) -> "Samples":
        """With the same column names as the `source`, these columns take its order.

        `by_position` says that the cost compares each column with the one in the same place.
        """
        if not self.names or not source.names or self.names == source.names or self.dim != source.dim:
            return self
        if (order := matching_order(source.names, self.names)) is None:
            if by_position and (pair := crossed_pair(source.names, self.names)):
                raise MongeError(
                    f"{pair[0]!r} in {source.origin} and {pair[1]!r} in {self.origin} stand in different places, and "
                    "the two tables' names are not all the same; list the target's columns in the source's order "
                    f"({listed(source.names)}) with data.target_columns=NAME,NAME,…"
                )
            return self
        if order == sorted(order):
            return self
        account = f"{self.account}; put in the source's order, by name"
        return replace(self, values=_columns(self.values, order), names=[self.names[n] for n in order], account=account)

    def subset(self, rows: np.ndarray, shift: Any, origin: str) -> "Samples":
        values = np.asarray(self.values[rows])
        if np.any(shift):  # a column of one sign keeps it
            low, high = self.extent
            shift = (values + shift).clip(
                np.where(low > 0, low / 2, -np.inf), np.where(high < 0, high / 2, np.inf)
            ) - values
        groups, weights = np.unique(self.groups[rows], return_inverse=True)[1], self.weights
        values, weights = (values + shift).astype(values.dtype), None if weights is None else weights[rows]
        return replace(self, origin=origin, values=values, weights=weights, groups=groups)

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values.min(axis=0), self.values.max(axis=0)

    @property
    def dim(self) -> int:
        return self.values.shape[1]

    @cached_property
    def effective_rows(self) -> float:
        """The number of equally weighted rows that would say as much. Copies count once."""
        return _effective(np.bincount(self.originals, self.weights))

    @cached_property
    def originals(self) -> np.ndarray:
        """For each row, the first that it is a copy of. A point that recurs often is an atom, and has no copies."""
        rows, counts = np.arange(len(self.groups)), np.bincount(self.groups)
        firsts = np.empty_like(counts)
        firsts[self.groups[::-1]] = rows[::-1]
        is_copied = counts[self.groups] <= _MOST_COPIES
        return np.where(is_copied, firsts[self.groups], rows) if len(counts) >= _LEAST_POINTS_FOR_COPIES else rows

    def checksum(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.values).data)
        digest.update(b"" if self.weights is None else self.weights.tobytes())
        return digest.hexdigest()

    def split(
        self, held_out: float, random: np.random.Generator, fold: int | None = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers for training and for holding out, shuffled. Other folds hold out other rows, and None none.

        Copies stay together. Weighted rows are split first, and then recur in proportion to their weights.
        """
        rows, weights = random.permutation(len(self.values)), self.weights
        rows = rows[np.argsort(np.argsort(rows)[self.originals[rows]], kind="stable")]
        rows = rows if weights is None else rows[weights[rows] > 0]
        count = 0 if fold is None else int(np.clip(held_out * len(rows), 4, min(MOST_HELD_OUT, len(rows) - 4)))
        held, training = np.split(np.roll(rows, -(fold or 0) * count), [max(0, count)])
        if weights is None:
            return random.permutation(training) if self.effective_rows < len(rows) - 0.5 else training, held
        # A row that carries much of the weight is an atom, and both parts need their share of it.
        is_atom = weights > max(_ATOM_SHARE * weights.sum(), 2 * weights[rows].mean()) * (len(rows) >= LEAST_ROWS)

        def shares(part: np.ndarray) -> np.ndarray:
            return np.where(
                is_atom, weights * max(len(part), 1) / len(rows), weights * np.isin(np.arange(len(weights)), part)
            )

        held_count = max(4, round(_effective(shares(held))), _ATOM_ROWS * is_atom.any()) if fold is not None else 0
        return _resampled(shares(training), max(_LEAST_WEIGHTED_ROWS, 2 * len(rows)), random), _resampled(
            shares(held), held_count, random
        )


def _effective(weights: np.ndarray) -> float:
    return float(1 / np.square(weights / weights.sum()).sum())


def _resampled(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    rows = random.permutation(len(weights))
    bounds = np.cumsum(weights[rows])
    return random.permutation(rows[np.searchsorted(bounds, (np.arange(count) + 0.5) / max(count, 1) * bounds[-1])])
