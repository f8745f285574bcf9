"""Streams that go with a batch: noise for each of its rows, and rows that all its pieces share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.layout import HostArrays
from monge_dist.core.noise import PositionNoise
from monge_dist.core.protocols import Stream
from monge_dist.data.stream import BatchShare


class NoiseStream:
    """Standard normal rows [B, dim], which do not depend on the number of ranks."""

    def __init__(self, dim: int, share: BatchShare, seed: Sequence[int], device: torch.device) -> None:
        self.noise, self.share, self.batch, self.consumed = PositionNoise(dim, seed, device), share, share.batch, 0

    def draw(self, batches: int = 1) -> list[HostArrays]:
        positions = self.consumed + self.batch * np.arange(batches)[:, None] + self.share.columns
        self.consumed += batches * self.batch
        offsets = self.noise.offsets(positions.ravel())
        return [{"noise": offsets[piece]} for piece in self.share.cuts(len(offsets))]

    def finish(self, tensors: dict[str, Tensor]) -> Tensor:
        return self.noise(tensors["noise"])

    def state_dict(self) -> dict[str, Any]:
        return {"consumed": self.consumed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.consumed = state["consumed"]

    def close(self) -> None:
        pass


class SharedStream:
    """One whole batch of `stream` for each update, the same on every rank and in each of its `pieces`."""

    def __init__(self, stream: Stream, pieces: int) -> None:
        self.stream, self.pieces = stream, pieces

    def draw(self, batches: int = 1) -> list[HostArrays]:
        return list(self.stream.draw()) * self.pieces

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
