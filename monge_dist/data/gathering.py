"""The rows of many blocks in a new order, each value copied once, straight to its place."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from monge_dist.core.ragged import Ragged, Rows, segment_indices
from monge_dist.data.order import Window
from monge_dist.data.recycling import Recycler


@dataclass(frozen=True)
class OpenBlock:
    """A block whose values may still be in storage.

    The lengths of a window's blocks settle every value's place. So each block can then be read, checked and copied
    while it is in the CPU's cache, and need not be kept.
    """

    fields: Sequence[str]
    lengths: dict[str, np.ndarray]  # of its ragged fields
    read_values: Callable[[str], np.ndarray]

    @staticmethod
    def of(rows: Rows) -> "OpenBlock":
        lengths = {name: column.lengths for name, column in rows.items() if isinstance(column, Ragged)}
        values = {name: column.values if isinstance(column, Ragged) else column for name, column in rows.items()}
        return OpenBlock(list(rows), lengths, values.__getitem__)

    def rows(self) -> Rows:
        values = {name: self.read_values(name) for name in self.fields}
        return values | {name: Ragged(values[name], lengths) for name, lengths in self.lengths.items()}


class Gatherer:
    def __init__(self) -> None:
        self.recyclers: defaultdict[str, Recycler] = defaultdict(Recycler)

    def gather(self, window: Window, blocks: Sequence[OpenBlock], map_: Callable[..., Iterable] = map) -> Rows:
        """`map_` may run in threads: the reads and the copies release the GIL."""
        columns = {name: _Column(name, window, blocks, self.recyclers[name]) for name in blocks[0].fields}

        def copy(number: int) -> None:
            for name, column in columns.items():
                column.fill(number, blocks[number].read_values(name))

        list(map_(copy, range(len(blocks))))
        return {name: column.finish() for name, column in columns.items()}


class _Column:
    """Its arrays have one spare row at the end, where the values of unwanted rows go."""

    def __init__(self, name: str, window: Window, blocks: Sequence[OpenBlock], recycler: Recycler) -> None:
        self.recycler, self.lock = recycler, threading.Lock()
        self.places, self.size = window.places, len(window.positions)
        self.lengths: np.ndarray | None = None
        self.arrays: dict[np.dtype, np.ndarray] = {}  # by type, since one shard may hold fp16 and the next fp32
        self.types: dict[int, np.dtype] = {}
        if name in blocks[0].lengths:
            self._place_segments([block.lengths[name] for block in blocks])

    def _place_segments(self, stored_lengths: list[np.ndarray]) -> None:
        places, stored = np.concatenate(self.places), np.concatenate(stored_lengths)
        lengths = np.zeros(self.size + 1, np.int64)
        lengths[places] = stored
        starts = lengths.cumsum() - lengths
        self.lengths, self.size = lengths[:-1], int(starts[-1])
        indices = np.minimum(segment_indices(starts[places], stored), self.size)
        self.places = np.split(indices, np.cumsum([block.sum() for block in stored_lengths[:-1]], dtype=np.int64))

    def fill(self, number: int, values: np.ndarray) -> None:
        with self.lock:
            if values.dtype not in self.arrays:
                self.arrays[values.dtype] = self.recycler.empty((self.size + 1, *values.shape[1:]), values.dtype)
        self.types[number] = values.dtype
        _as_items(self.arrays[values.dtype])[self.places[number]] = _as_items(np.ascontiguousarray(values))

    def finish(self) -> np.ndarray | Ragged:
        widest = max(self.arrays.values(), key=lambda array: array.itemsize)
        for number, dtype in self.types.items():
            if dtype != widest.dtype:
                widest[self.places[number]] = self.arrays[dtype][self.places[number]]
        return widest[:-1] if self.lengths is None else Ragged(widest[:-1], self.lengths)


def _as_items(array: np.ndarray) -> np.ndarray:
    """Each row as one opaque item, which NumPy copies faster."""
    if array.ndim == 1 or not array.size:
        return array
    return array.reshape(len(array), -1).view(np.dtype((np.void, array.nbytes // len(array))))[:, 0]
