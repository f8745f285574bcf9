"""Gaussian noise that is a function of a sample's position in its stream."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_TABLE_BITS = 22


class PositionNoise:
    """Rows are stretches of one fixed table, at hashed offsets.

    Drawing fresh numbers for each position would cost a generator per row; this is one gather on the device.
    """

    def __init__(self, width: int, seed: Sequence[int], device: torch.device) -> None:
        random = np.random.default_rng(seed)
        self.salt = random.integers(2**63, dtype=np.uint64)
        table = torch.from_numpy(random.standard_normal(2**_TABLE_BITS + width, dtype=np.float32))
        self.rows = table.to(device).unfold(0, width, 1)

    def __call__(self, positions: np.ndarray) -> Tensor:
        # SplitMix64's mixing function
        keys = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self.salt
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        offsets = torch.from_numpy((keys >> np.uint64(64 - _TABLE_BITS)).astype(np.int64))
        return self.rows.index_select(0, offsets.to(self.rows.device, non_blocking=True))
