"""A table of rows: in memory, or in a temporary file if it is large."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.protocols import RowFunction, Stream
from monge_dist.core.ragged import Rows, take
from monge_dist.data.samples import Samples
from monge_dist.data.stream import BatchShare, Blocks, RowBlocks
from monge_dist.data.tables import require_directions
from monge_dist.data.tables.spilling import joined
from monge_dist.data.tables.table import chunk_rows, in_chunks
from monge_dist.distributions.base import Distribution, loses_to_fp32

_PIECE_ROWS = 8192
_CPU = torch.device("cpu")


class ArrayDistribution(Distribution):
    """The rows [rows, dim] of an array, a tensor, a sparse matrix, a data frame or a table's file.

    `weights` is a column's name, or one number for each row. `columns` are the coordinates, by name or by place.
    """

    moment_rows = 2**40
    keeps_encoded = True  # a copy of its rows for each stream

    def __init__(self, data: Any, weights: Any = None, columns: list[str] | None = None, role: str = "source") -> None:
        self.chosen_columns = columns
        self._hold(Samples.read(data, weights, role, columns))

    def _hold(self, samples: Samples) -> None:
        self.samples, self.origin, self.dim, self.names = samples, samples.origin, samples.dim, samples.names
        self.account, self.left_out = samples.account, samples.left_out
        self.notes = [f"Read as the {samples.account}."] if samples.left_out or samples.is_cut else []

    @cached_property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        return self.samples.split(self.held_out_share, np.random.default_rng(self.seed), self.fold)

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.samples.values, np.memmap)

    def rows(self) -> Rows:
        return {"values": self.samples.values}

    @cached_property
    def blocks(self) -> Blocks:
        # A file is read in stretches. The stream mixes blocks from all over it.
        return RowBlocks(self.rows(), np.sort(self.split[0]) if self.is_on_disk else self.split[0], self.mix_blocks)

    def held_out(self) -> Rows:
        return take(self.rows(), self.split[1])

    def training_rows(self, count: int) -> Rows:
        return take(self.rows(), self.split[0][:count])

    def sample(self, count: int) -> Tensor:
        return self.tensor(self.samples.values[self.split[0][:count]])

    def stream(
        self,
        share: BatchShare,
        device: torch.device = _CPU,
        encode: Callable[[Tensor], Tensor] | None = None,
        blur: RowFunction | None = None,
    ) -> Stream:
        if self.is_on_disk or encode is None or not self.keeps_encoded:
            return super().stream(share, device, encode, blur)
        blocks, first = _EncodedBlocks(self, encode), encode(self.sample(1))
        return self.configured(blocks=blocks, dim=first.shape[1], dtype=first.dtype).stream(share, device, None, blur)

    def vector_chunks(self, count: int) -> Iterator[np.ndarray]:
        rows = np.sort(self.split[0][:count])
        return (self.samples.values[rows[start : start + _PIECE_ROWS]] for start in range(0, len(rows), _PIECE_ROWS))

    def some_vectors(self, count: int) -> np.ndarray:
        return self.samples.values[:count]

    def checksum(self) -> str:
        return self.samples.checksum() + (self.labels.checksum() if self.labels else "")

    def __len__(self) -> int:
        return len(self.split[0])

    def effective_rows(self) -> float:
        return self.samples.effective_rows

    def distinct_rows(self, count: int) -> Tensor:
        samples = self.samples
        weights = np.bincount(samples.originals, samples.weights)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[:count]
        return self.tensor(samples.values[np.sort(rows)])

    def as_table(self, count: int) -> Self:
        return self

    def edited(self, edit: Callable[[np.ndarray, int], np.ndarray]) -> Self:
        values = self.samples.values
        pieces = [(piece, number * chunk_rows(self.dim)) for number, piece in enumerate(in_chunks(values))]
        # Most tables need no change, and so no copy.
        if all(edit(*piece) is piece[0] for piece in pieces):
            return self
        values = joined(edit(*piece).astype(np.result_type(values, np.float32), copy=False) for piece in pieces)
        return self.configured(samples=replace(self.samples, values=values))

    def subset(self, rows: np.ndarray, shift: Any, condition: str) -> Self:
        origin = f"{self.origin} at {condition}"
        return self.configured(samples=self.samples.subset(rows, shift, origin), origin=origin, labels=None)

    def reweighted(self, weights: np.ndarray) -> Self:
        return self.configured(samples=replace(self.samples, weights=weights))

    def needs_fp64(self) -> bool:
        return loses_to_fp32(self.samples.values[:: max(1, len(self.samples.values) // 10_000)])

    def require_directions(self) -> None:
        require_directions(self.samples.values, self.origin)

    def aligned_to(self, source: Distribution, by_position: bool) -> Distribution:
        if self.chosen_columns or not isinstance(source, ArrayDistribution):
            return self
        (aligned := self.configured())._hold(self.samples.aligned_to(source.samples, by_position))
        return aligned


class _EncodedBlocks(RowBlocks):
    """Encoded once, and not in every epoch. That waits for the first batch, since a checkpoint has its own encoding."""

    def __init__(self, side: ArrayDistribution, encode: Callable[[Tensor], Tensor]) -> None:
        super().__init__({"values": side.samples.values}, side.split[0])
        self.side, self.encode = side, encode

    def make_ready(self) -> None:
        if (values := self.rows["values"]) is self.side.samples.values:
            pieces = np.array_split(values, -(-len(values) // _PIECE_ROWS))
            self.rows = {"values": torch.cat([self.encode(self.side.tensor(piece)).cpu() for piece in pieces]).numpy()}
