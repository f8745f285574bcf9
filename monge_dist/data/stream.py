"""Endless batches from numbered blocks, read ahead in a thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from typing import Any, Protocol

import numpy as np

from monge_dist.core.ragged import Rows, concatenate, gather, rechunk, row_count, take
from monge_dist.data.order import SampleOrder, Window

PARALLEL_READS = 8  # hides the latency of remote storage
_BLOCK_ROWS = 1024


class Blocks(Protocol):
    @property
    def block_sizes(self) -> np.ndarray: ...

    def read_block(self, block: int) -> Rows: ...


class RowBlocks:
    """Rows in memory, or those of them that `chosen` numbers, as blocks."""

    def __init__(self, rows: Rows, chosen: np.ndarray | None = None) -> None:
        self.rows, chosen = rows, np.arange(row_count(rows)) if chosen is None else chosen
        # A small set is repeated, so that the stream does not plan a new epoch for every batch. Tokens are too large.
        self.chosen = np.tile(chosen, 1 if "tokens" in rows else max(1, 32 * _BLOCK_ROWS // len(chosen)))
        self.block_sizes = np.diff(np.append(np.arange(0, len(self.chosen), _BLOCK_ROWS), len(self.chosen)))

    def read_block(self, block: int) -> Rows:
        return take(self.rows, self.chosen[block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS])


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
        # A set that fits in one window is read once.
        self.read_block = cache(blocks.read_block) if self.order.windows_per_epoch == 1 else blocks.read_block
        self.reader = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")
        self.fetchers = ThreadPoolExecutor(PARALLEL_READS, thread_name_prefix="fetch")
        self.load_state_dict({"consumed": 0})

    def draw(self, batches: int = 1) -> list[Any]:
        rows = concatenate(list(islice(self.batches, batches)))
        self.consumed += batches * self.batch
        count, pieces = row_count(rows), self.share.pieces
        bounds = pairwise(count * piece // pieces for piece in range(pieces + 1))
        return [self.prepare(take(rows, slice(start, end))) for start, end in bounds]

    def state_dict(self) -> dict[str, Any]:
        return {"consumed": self.consumed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.consumed: int = state["consumed"]
        self.batches = rechunk(self._read_ahead(self.consumed), len(self.share.columns))

    def close(self) -> None:
        self.fetchers.shutdown(wait=False, cancel_futures=True)
        self.reader.shutdown(wait=False, cancel_futures=True)

    def _read_ahead(self, start: int) -> Iterator[Rows]:
        windows = self.order.windows(start, self.share.columns)
        coming = self.reader.submit(self._gather_next, windows)
        while True:
            rows = coming.result()
            coming = self.reader.submit(self._gather_next, windows)
            yield rows

    def _gather_next(self, windows: Iterator[Window]) -> Rows:
        window = next(windows)
        numbers, places = np.unique(window.blocks, return_inverse=True)
        blocks = list(self.fetchers.map(self.read_block, numbers.tolist()))
        return gather(blocks, places, window.rows) | {"position": window.positions}
