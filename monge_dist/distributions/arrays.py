"""A table of rows: in memory, or in a temporary file if it is large."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.protocols import RowFunction, Stream
from monge_dist.core.ragged import Rows
from monge_dist.data.samples import Samples
from monge_dist.data.stream import BatchShare, Blocks, RowBlocks
from monge_dist.data.tables import require_directions
from monge_dist.distributions.base import Distribution, loses_to_fp32

_PIECE_ROWS = 8192
_CPU = torch.device("cpu")


class ArrayDistribution(Distribution):
    """The rows [rows, dim] of an array, a tensor, a sparse matrix, a data frame or a table's file.

    `weights` is a column's name, or one number for each row. `columns` are the coordinates, by name or by place.
    """

    moment_rows = 2**40

    def __init__(self, data: Any, weights: Any = None, columns: list[str] | None = None, role: str = "source") -> None:
        self.is_in_order = bool(columns)
        self._hold(Samples.read(data, weights, role, columns))

    def _hold(self, samples: Samples) -> None:
        self.samples, self.origin, self.dim, self.names = samples, samples.origin, samples.dim, samples.names
        self.account, self.left_out = samples.account, samples.left_out
        self.notes = [f"Read as the {samples.account}."] if samples.left_out or samples.is_cut else []

    @cached_property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        return self.samples.split(self.held_out_share, np.random.default_rng(self.seed))

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.samples.values, np.memmap)

    @cached_property
    def blocks(self) -> Blocks:
        # A file is read in stretches. The stream mixes blocks from all over it.
        return RowBlocks({"values": self.samples.values}, np.sort(self.split[0]) if self.is_on_disk else self.split[0])

    def held_out(self) -> Rows:
        return {"values": self.samples.values[self.split[1]]}

    def training_rows(self, count: int) -> Rows:
        return {"values": self.samples.values[self.split[0][:count]]}

    def sample(self, count: int) -> Tensor:
        return self.tensor(self.training_rows(count)["values"])

    def stream(
        self,
        share: BatchShare,
        device: torch.device = _CPU,
        encode: Callable[[Tensor], Tensor] | None = None,
        blur: RowFunction | None = None,
    ) -> Stream:
        if self.is_on_disk or encode is None:
            return super().stream(share, device, encode, blur)
        pieces = np.array_split(self.samples.values, -(-len(self.samples.values) // _PIECE_ROWS))
        values = torch.cat([encode(self.tensor(piece)) for piece in pieces])  # once, and not in every epoch
        blocks = RowBlocks({"values": values.numpy()}, self.split[0])
        return self.configured(blocks=blocks, dim=values.shape[1], dtype=values.dtype).stream(share, device, None, blur)

    def vector_chunks(self, count: int) -> Iterator[np.ndarray]:
        rows = np.sort(self.split[0][:count])
        return (self.samples.values[rows[start : start + _PIECE_ROWS]] for start in range(0, len(rows), _PIECE_ROWS))

    def some_vectors(self, count: int) -> np.ndarray:
        return self.samples.values[:count]

    def checksum(self) -> str:
        return self.samples.checksum()

    def effective_rows(self) -> float:
        return self.samples.effective_rows

    def needs_fp64(self) -> bool:
        return loses_to_fp32(self.samples.values[:: max(1, len(self.samples.values) // 10_000)])

    def require_directions(self) -> None:
        require_directions(self.samples.values, self.origin)

    def aligned_to(self, source: Distribution, by_position: bool) -> Distribution:
        if self.is_in_order or not isinstance(source, ArrayDistribution):
            return self
        (aligned := self.configured())._hold(self.samples.aligned_to(source.samples, by_position))
        return aligned
