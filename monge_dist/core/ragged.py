"""Rows of unequal length, stored end to end, and tables that hold them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def segment_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges [start, start + length), joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray  # [sum of lengths, dim]
    lengths: np.ndarray  # [rows]

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray | slice) -> "Ragged":
        lengths = self.lengths[rows]
        if isinstance(rows, slice) and rows.step is None and len(lengths):
            start = self.starts[rows][0]
            return Ragged(self.values[start : start + lengths.sum()], lengths)
        return Ragged(self.values[segment_indices(self.starts[rows], lengths)], lengths)


Column = np.ndarray | Ragged
Rows = dict[str, Column]
"""Columns of equal length, by field name. Text is an array of objects."""


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def take(rows: Rows, index: np.ndarray | slice) -> Rows:
    return {name: column[index] for name, column in rows.items()}


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return {name: _join([part[name] for part in parts]) for name in parts[0]}


def _join(columns: list) -> Column:
    if isinstance(columns[0], Ragged):
        return Ragged(np.concatenate([c.values for c in columns]), np.concatenate([c.lengths for c in columns]))
    return np.concatenate(columns)


class Rechunker:
    """Turns chunks of any size into chunks of exactly `size` rows, and a remainder."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pending: list[Rows] = []

    def push(self, rows: Rows) -> Iterator[Rows]:
        start, count = 0, row_count(rows)
        while start < count:
            end = start + self.size - sum(map(row_count, self.pending))
            self.pending.append(take(rows, slice(start, end)))
            if end <= count:
                chunk, self.pending = concatenate(self.pending), []
                yield chunk
            start = end

    def remainder(self) -> Iterator[Rows]:
        if self.pending:
            yield concatenate(self.pending)


def rechunk(chunks: Iterable[Rows], size: int) -> Iterator[Rows]:
    rechunker = Rechunker(size)
    for rows in chunks:
        yield from rechunker.push(rows)
    yield from rechunker.remainder()
