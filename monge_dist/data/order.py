"""Which row stands at each position of an endless stream.

The order depends on the seed, the batch size and the blocks' sizes, and never on the number of ranks. Each epoch
deals the blocks into windows. A window takes one block from every stretch of the data set, so it has the overall mix
even when the set is sorted. Within a window, each block is spread evenly over the batches but confined to a few
neighbouring columns of them. A rank owns a range of columns, so it reads only its share of the blocks.

To that end the window's positions are lined up column by column, its rows block by block, and the two lines are
matched. Each column and each block is shuffled by a hash, so a rank can work out its own without the others'.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from monge_dist.core.hashing import scrambled

VERSION = 2  # version 1 had the same blocks in each window, and their rows in another order
UNWANTED = -1
_MOST_ROWS_PER_BLOCK_IN_A_BATCH = 32


@dataclass(frozen=True)
class Window:
    """One rank's part of a window, or of several in a row."""

    positions: np.ndarray  # in the stream, ascending
    blocks: list[int]
    places: list[np.ndarray]  # for each row of each block, its index in `positions`, or UNWANTED

    @staticmethod
    def joined(windows: Iterator["Window"], least_blocks: int) -> "Window":
        """As many of the next `windows` as it takes to have so many blocks."""
        first = next(windows)
        positions, blocks, places = [first.positions], list(first.blocks), list(first.places)
        while len(blocks) < least_blocks:
            window, before = next(windows), sum(map(len, positions))
            positions.append(window.positions)
            blocks += window.blocks
            places += [np.where(own == UNWANTED, UNWANTED, own + before) for own in window.places]
        return Window(np.concatenate(positions), blocks, places)


@dataclass(frozen=True)
class _Epoch:
    number: int
    table: np.ndarray  # [windows, stretches] of block numbers; numbers past the last block fill it up
    bounds: np.ndarray  # the position at which each window starts, and the epoch's end

    def window_at(self, position: int) -> int:
        return int(np.searchsorted(self.bounds, position, side="right")) - 1


@dataclass(frozen=True)
class _Columns:
    """The positions that fall in a range of columns, numbered from the start of the stream."""

    batch: int
    own: range

    def count_before(self, position: int) -> int:
        batches, column = divmod(position, self.batch)
        return batches * len(self.own) + min(max(column - self.own.start, 0), len(self.own))

    def positions(self, first: int, stop: int) -> np.ndarray:
        numbers = np.arange(first, stop)
        return numbers + numbers // len(self.own) * (self.batch - len(self.own)) + self.own.start


class SampleOrder:
    def __init__(self, block_sizes: np.ndarray, batch: int, mix_blocks: int, seed: Sequence[int]) -> None:
        self.block_sizes, self.batch, self.seed = block_sizes, batch, tuple(seed)
        self.epoch_rows = int(block_sizes.sum())
        least_blocks = max(mix_blocks, batch // _MOST_ROWS_PER_BLOCK_IN_A_BATCH)
        self.windows_per_epoch = max(1, len(block_sizes) // least_blocks)

    def windows(self, start: int, columns: range) -> Iterator[Window]:
        """The positions from `start` on whose place in their batch is in `columns`."""
        own, epoch = _Columns(self.batch, columns), None
        while True:
            passed = own.count_before(start)
            start = int(own.positions(passed, passed + 1)[0])  # over any windows that lie in other ranks' columns
            if epoch is None or start >= epoch.bounds[-1]:
                epoch = self._deal(start // self.epoch_rows)
            number = epoch.window_at(start)
            yield self._fill(epoch, number, own, start)
            start = int(epoch.bounds[number + 1])

    def window_start(self, position: int) -> int:
        epoch = self._deal(position // self.epoch_rows)
        return int(epoch.bounds[epoch.window_at(position)])

    def _deal(self, epoch: int) -> _Epoch:
        stretches = -(-len(self.block_sizes) // self.windows_per_epoch)
        table = np.arange(stretches * self.windows_per_epoch, dtype=np.int32).reshape(stretches, -1)
        np.random.default_rng([*self.seed, epoch, 0]).permuted(table, axis=1, out=table)
        sizes = np.zeros(table.size, dtype=np.int32)
        sizes[: len(self.block_sizes)] = self.block_sizes
        ends = sizes[table].sum(axis=0, dtype=np.int64).cumsum()
        return _Epoch(epoch, table.T, epoch * self.epoch_rows + np.append(0, ends))

    def _fill(self, epoch: _Epoch, number: int, own: _Columns, start: int) -> Window:
        random = np.random.default_rng([*self.seed, epoch.number, number + 1])
        blocks = random.permutation(epoch.table[number][epoch.table[number] < len(self.block_sizes)])
        column_salt, block_salt = random.bit_generator.random_raw(2).tolist()
        first, end = epoch.bounds[number : number + 2].tolist()
        positions = own.positions(own.count_before(first), own.count_before(end))
        passed = own.count_before(start) - own.count_before(first)
        line = np.maximum(_by_column(positions, own, column_salt) - passed, UNWANTED)

        # Where each block lies in the window's line of rows, counted from where this rank's columns begin.
        to_the_left = _Columns(self.batch, range(own.own.start))
        sizes = self.block_sizes[blocks]
        ends = sizes.cumsum(dtype=np.int64) - (to_the_left.count_before(end) - to_the_left.count_before(first))
        met = (ends > 0) & (ends - sizes < len(line))
        blocks, sizes, starts = blocks[met], sizes[met], (ends - sizes)[met]
        slots = _shuffled_rows(blocks, sizes, block_salt) + np.repeat(starts, sizes)
        places = np.append(line, UNWANTED)[np.clip(slots, -1, len(line))]
        return Window(positions[passed:], blocks.tolist(), np.split(places, sizes.cumsum()[:-1]))


def _by_column(positions: np.ndarray, own: _Columns, salt: int) -> np.ndarray:
    """Indices that sort consecutive positions of `own` by their column, and shuffle those within a column."""
    heads = np.argsort(positions[: len(own.own)] % own.batch, kind="stable")[:, None]
    depth = -(-len(positions) // len(own.own))
    shuffled = heads + len(own.own) * scrambled(positions[heads] + own.batch * np.arange(depth), salt).argsort()
    return shuffled[shuffled < len(positions)]


def _shuffled_rows(blocks: np.ndarray, sizes: np.ndarray, salt: int) -> np.ndarray:
    """A permutation of each block's rows, joined. Distinct keys have distinct hashes, so no sort meets a tie."""
    shuffled = scrambled((blocks.astype(np.int64)[:, None] << 32) + np.arange(sizes.max()), salt).argsort()
    return shuffled[shuffled < sizes[:, None]]
