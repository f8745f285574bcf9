"""Sequences of unequal length, packed into the rows of a grid.

A grid's sides are rounded up, so the batches of a run have a handful of shapes, and each gets its own CUDA graph. A
batch that needs more room takes the next shape: no caption is ever cut or left out.
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from monge_dist.core.ragged import segment_indices

GRID_FIELDS = ("tokens", "token_ids", "starts")
"""The arrays of a batch whose first two sides are the grid's."""

_LENGTH_STEP = 16  # attention kernels want aligned masks
_SHORTEST_ROW = 32  # shorter ones pack badly
_ROW_COUNT_BITS = 5  # so rounding adds at most a sixteenth


@dataclass(frozen=True)
class Gathered:
    """`values[index]`, not yet copied, so that it can be written straight to where it is needed."""

    values: np.ndarray
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape + self.values.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def take(self, out: np.ndarray | None = None) -> np.ndarray:
        return self.values.take(self.index, axis=0, out=out, mode="clip")  # the default mode would copy twice


HostArrays = dict[str, np.ndarray | Gathered]


@dataclass(frozen=True)
class Layout:
    starts: np.ndarray  # [rows, length]: the column at which each place's sequence begins; an empty place's own
    lasts: np.ndarray  # [sequences]: where each ends, in the flattened grid
    places: np.ndarray  # of the sequences' values, end to end, in the flattened grid

    @staticmethod
    def of(lengths: np.ndarray, spare: int = 0) -> "Layout":
        """Each sequence gets `spare` further places after its values."""
        sizes = lengths + spare
        length = max(_SHORTEST_ROW, _round_up(int(sizes.max()), _LENGTH_STEP))
        firsts = _pack(sizes, length)
        rows = max(2, int(firsts.max()) // length + 1)  # the compiler would treat a side of 1 as a case of its own
        rows = _round_up(rows, 1 << max(0, rows.bit_length() - _ROW_COUNT_BITS))
        starts = np.arange(rows * length)
        starts[segment_indices(firsts, sizes)] = np.repeat(firsts, sizes)
        return Layout((starts % length).reshape(rows, length), firsts + sizes - 1, segment_indices(firsts, lengths))

    def arrays(self, field: str, values: np.ndarray) -> HostArrays:
        """The places without a value of their own repeat the first. Nothing that is used depends on them."""
        index = np.zeros(self.starts.size, np.intp)
        index[self.places] = np.arange(len(self.places))
        return {field: Gathered(values, index.reshape(self.starts.shape)), "starts": self.starts, "lasts": self.lasts}


def _pack(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each sequence's first place. A row takes the longest that fits, again and again."""
    order = np.argsort(sizes, kind="stable")
    left, numbers = sizes[order].tolist(), order.tolist()
    firsts, row_end = [0] * len(left), 0
    while left:
        row_end, room = row_end + length, length
        while fitting := bisect_right(left, room):
            if left[fitting - 1] < room:  # one that leaves room for the shortest wastes less
                fitting = bisect_right(left, room - left[0]) or fitting
            firsts[numbers.pop(fitting - 1)] = row_end - room
            room -= left.pop(fitting - 1)
    return np.array(firsts)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
