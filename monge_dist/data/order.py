"""Which row stands at each position of an endless stream.

The order depends on the seed, the batch size and the blocks' sizes, and never on the number of ranks. Each epoch
deals the blocks into windows. A window takes one block from every stretch of the data set, so it has the overall mix
even when the set is sorted. Within a window, each block is spread evenly over the batches but confined to a few
neighbouring columns of them. A rank owns a range of columns, so it reads only its share of the blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count

import numpy as np

_MOST_ROWS_PER_BLOCK_IN_A_BATCH = 32


@dataclass(frozen=True)
class Window:
    positions: np.ndarray  # in the stream, ascending
    blocks: np.ndarray  # the block of each position
    rows: np.ndarray  # and the row within that block


class SampleOrder:
    def __init__(self, block_sizes: np.ndarray, batch: int, mix_blocks: int, seed: Sequence[int]) -> None:
        self.block_sizes, self.batch, self.seed = block_sizes, batch, tuple(seed)
        self.epoch_rows = int(block_sizes.sum())
        least_blocks = max(mix_blocks, batch // _MOST_ROWS_PER_BLOCK_IN_A_BATCH)
        self.windows_per_epoch = max(1, len(block_sizes) // least_blocks)

    def windows(self, start: int, columns: range) -> Iterator[Window]:
        """The positions from `start` on whose place in their batch is in `columns`."""
        for epoch in count(start // self.epoch_rows):
            table = self._deal(epoch)
            sizes = reduce(np.add, map(self._sizes_of, table.T))
            ends = epoch * self.epoch_rows + np.cumsum(sizes)
            for number in range(int(np.searchsorted(ends, start, side="right")), len(table)):
                blocks = table[number][table[number] < len(self.block_sizes)]
                first = int(ends[number] - sizes[number])
                window = self._fill(blocks, first, np.random.default_rng([*self.seed, epoch, number + 1]))
                column = window.positions % self.batch
                own = (window.positions >= start) & (column >= columns.start) & (column < columns.stop)
                if own.any():
                    yield Window(window.positions[own], window.blocks[own], window.rows[own])

    def _deal(self, epoch: int) -> np.ndarray:
        """[windows, stretches] of block numbers. Numbers past the last block fill the table up."""
        stretches = -(-len(self.block_sizes) // self.windows_per_epoch)
        table = np.arange(stretches * self.windows_per_epoch, dtype=np.int32).reshape(stretches, -1)
        return np.random.default_rng([*self.seed, epoch, 0]).permuted(table, axis=1, out=table).T

    def _sizes_of(self, blocks: np.ndarray) -> np.ndarray:
        return self.block_sizes.take(blocks, mode="clip").astype(np.int64) * (blocks < len(self.block_sizes))

    def _fill(self, blocks: np.ndarray, first: int, random: np.random.Generator) -> Window:
        blocks = random.permutation(blocks)
        sizes = self.block_sizes[blocks]
        positions = first + np.arange(sizes.sum())
        slots = np.argsort(positions % self.batch + random.random(len(positions)))
        source = np.empty((2, len(positions)), dtype=np.int64)
        source[0, slots] = np.repeat(blocks, sizes)
        source[1, slots] = np.concatenate([random.permutation(size) for size in sizes.tolist()])
        return Window(positions, source[0], source[1])
