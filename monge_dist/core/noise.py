"""Gaussian noise that is a function of a sample's position in its stream."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.hashing import scrambled

_TABLE_BITS = 22
_TABLES: WeakValueDictionary[tuple, Tensor] = WeakValueDictionary()  # each condition has its own streams


class PositionNoise:
    """Rows are stretches of one fixed table, at hashed offsets.

    Drawing fresh numbers for each position would cost a generator per row; this is one gather on the device.
    """

    def __init__(self, dim: int, seed: Sequence[int], device: torch.device) -> None:
        random = np.random.default_rng(seed)
        self.salt = int(random.integers(2**63, dtype=np.uint64))
        if (table := _TABLES.get(key := (dim, *seed, device))) is None:
            values = random.standard_normal(2**_TABLE_BITS + dim, dtype=np.float32)
            _TABLES[key] = table = torch.from_numpy(values).to(device)
        self.table, self.dim = table, dim

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        return (scrambled(positions, self.salt) >> np.uint64(64 - _TABLE_BITS)).astype(np.int64)

    def __call__(self, offsets: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # it might give the overlapping rows a memory of their own: many gigabytes
            return self.table[offsets[:, None] + torch.arange(self.dim, device=offsets.device)]
        return self.table.unfold(0, self.dim, 1).index_select(0, offsets)
