"""Endless batches from numbered blocks, read ahead in threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np

from monge_dist.core.damage import DamagedShard
from monge_dist.core.ragged import Rows, concatenate, rechunk, row_count, take
from monge_dist.data.gathering import Gatherer, OpenBlock
from monge_dist.data.order import VERSION, SampleOrder, Window

PARALLEL_READS = 8  # hides the latency of remote storage
BLOCK_ROWS = 1024


class Blocks(ABC):
    """Rows that can be read in any order, a numbered block at a time."""

    block_sizes: np.ndarray

    @abstractmethod
    def read_block(self, block: int) -> Rows: ...

    def make_ready(self) -> None:  # noqa: B027
        """Before the first read, in the thread that draws. A reader that ran torch would slow its every operation."""

    def __len__(self) -> int:
        return int(self.block_sizes.sum())

    def blocks(self) -> Iterator[Rows]:
        return map(self.read_block, range(len(self.block_sizes)))

    def spread_blocks(self, rows: int) -> Iterator[Rows]:
        """Blocks of about `rows` rows in all, evenly spaced, since shards are often sorted."""
        total = len(self.block_sizes)
        count = min(total, -(-rows * total // len(self)))
        return map(self.read_block, ((2 * np.arange(count) + 1) * total // (2 * count)).tolist())

    def scattered_sample(self, rows: int, blocks: int = 32) -> Rows:
        """In random order and from many blocks. Two readers of one part give the same rows."""
        chosen = list(self.spread_blocks(max(rows, blocks * len(self) // len(self.block_sizes))))
        return take(concatenate(chosen), np.random.default_rng(0).permutation(sum(map(row_count, chosen)))[:rows])


@runtime_checkable
class StoredBlocks(Protocol):
    """Blocks that can also be read in two steps, which is faster. Either step may raise `DamagedShard`."""

    def open_block(self, block: int) -> OpenBlock: ...


def block_sizes(rows: int) -> np.ndarray:
    return np.diff(np.append(np.arange(0, rows, BLOCK_ROWS), rows))


class RowBlocks(Blocks):
    """Rows in memory, or those of them that `chosen` numbers, as blocks."""

    def __init__(self, rows: Rows, chosen: np.ndarray | None = None, least_blocks: int = 32) -> None:
        self.rows, chosen = rows, np.arange(row_count(rows)) if chosen is None else chosen
        # A small set is repeated, so that the stream does not plan a new epoch for every batch. Tokens are too large.
        self.chosen = np.tile(chosen, 1 if "tokens" in rows else max(1, least_blocks * BLOCK_ROWS // len(chosen)))
        self.block_sizes = block_sizes(len(self.chosen))

    def read_block(self, block: int) -> Rows:
        return take(self.rows, self.chosen[block * BLOCK_ROWS : (block + 1) * BLOCK_ROWS])


@dataclass(frozen=True)
class BatchShare:
    """One rank's part of every batch."""

    batch: int
    rank: int = 0
    ranks: int = 1
    pieces: int = 1

    @property
    def columns(self) -> range:
        return range(self.batch * self.rank // self.ranks, self.batch * (self.rank + 1) // self.ranks)

    def cuts(self, rows: int) -> list[slice]:
        """Of so many rows into the pieces."""
        return [slice(*ends) for ends in pairwise(rows * piece // self.pieces for piece in range(self.pieces + 1))]


class BlockStream:
    """`prepare` turns rows into arrays on the host, and `finish` those into a batch once they are on the device.

    The rows carry their `position` in the stream, to key noise by.
    """

    def __init__(
        self,
        blocks: Blocks,
        share: BatchShare,
        seed: Sequence[int],
        mix_blocks: int,
        prepare: Callable[[Rows], Any],
        finish: Callable[[Any], Any] = lambda tensors: tensors,
    ) -> None:
        self.share, self.batch, self.prepare, self.finish = share, share.batch, prepare, finish
        self.order = SampleOrder(blocks.block_sizes, share.batch, mix_blocks, seed)
        # A set that fits in one window is read once. But a window grows with the ranks, and each would come to hold it.
        is_small = share.ranks == 1 or len(blocks.block_sizes) < 2 * mix_blocks
        is_kept = is_small and self.order.windows_per_epoch == 1
        self.read_block = cache(blocks.read_block) if is_kept else blocks.read_block
        self.stored = blocks if isinstance(blocks, StoredBlocks) and not is_kept else None
        # One of many ranks has too few blocks in a window to keep the fetchers busy, so it reads several at a time.
        self.least_blocks = mix_blocks // 2
        self.gatherer, self.make_ready = Gatherer(), blocks.make_ready
        self.reader = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")
        self.fetchers = ThreadPoolExecutor(PARALLEL_READS, thread_name_prefix="fetch")
        self._seek(0)

    def draw(self, batches: int = 1) -> list[Any]:
        rows = concatenate(list(islice(self.batches, batches)))
        self.consumed += batches * self.batch
        return [self.prepare(take(rows, piece)) for piece in self.share.cuts(row_count(rows))]

    def state_dict(self) -> dict[str, Any]:
        return {"consumed": self.consumed, "order": VERSION}

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Returns a note for the user if the stream cannot go on exactly where the state was taken."""
        consumed = state["consumed"]
        if state.get("order") == VERSION or (start := self.order.window_start(consumed)) == consumed:
            self._seek(consumed)
            return None
        self._seek(start - start % self.batch)
        return (
            "the checkpoint has an earlier version's sample order, so the data resumes from the start of its window, "
            f"{consumed - self.consumed:,} rows back"
        )

    def close(self) -> None:
        self.fetchers.shutdown(wait=False, cancel_futures=True)
        self.reader.shutdown(wait=False, cancel_futures=True)

    def _seek(self, position: int) -> None:
        self.consumed = position
        self.batches = rechunk(self._read_ahead(position), len(self.share.columns))

    def _read_ahead(self, start: int) -> Iterator[Rows]:
        self.make_ready()
        windows = self.order.windows(start, self.share.columns)
        coming = self.reader.submit(self._gather_next, windows)
        while True:
            rows = coming.result()
            coming = self.reader.submit(self._gather_next, windows)
            yield rows

    def _gather_next(self, windows: Iterator[Window]) -> Rows:
        window = Window.joined(windows, self.least_blocks)
        return self._read(window) | {"position": window.positions}

    def _read(self, window: Window) -> Rows:
        if self.stored:
            with suppress(DamagedShard):  # `read_block` reports the damage, or finds rows to stand in
                blocks = list(self.fetchers.map(self.stored.open_block, window.blocks))
                return self.gatherer.gather(window, blocks, self.fetchers.map)
        return self.gatherer.gather(window, list(map(OpenBlock.of, self.fetchers.map(self.read_block, window.blocks))))
