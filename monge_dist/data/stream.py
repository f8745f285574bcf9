"""Endless batches from numbered blocks, read ahead in a thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from typing import Any, Protocol

import numpy as np

from monge_dist.core.points import Points
from monge_dist.core.ragged import Rows, concatenate, rechunk, row_count, take
from monge_dist.data.order import SampleOrder, Window


class Blocks(Protocol):
    @property
    def block_sizes(self) -> np.ndarray: ...

    def read_block(self, block: int) -> Rows: ...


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
    """`prepare` turns rows into a batch. The rows carry their `position` in the stream, to key noise by."""

    def __init__(
        self, blocks: Blocks, share: BatchShare, seed: Sequence[int], mix_blocks: int, prepare: Callable[[Rows], Points]
    ) -> None:
        self.share, self.batch, self.prepare = share, share.batch, prepare
        self.order = SampleOrder(blocks.block_sizes, share.batch, mix_blocks, seed)
        # A set that fits in one window is read once.
        self.read_block = cache(blocks.read_block) if self.order.windows_per_epoch == 1 else blocks.read_block
        self.reader = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")
        self.load_state_dict({"consumed": 0})

    def draw(self, batches: int = 1) -> list[Points]:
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
        self.reader.shutdown(cancel_futures=True)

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
        sizes = self.order.block_sizes[numbers]
        joined = concatenate([self.read_block(number) for number in numbers.tolist()])
        return take(joined, (np.cumsum(sizes) - sizes)[places] + window.rows) | {"position": window.positions}
