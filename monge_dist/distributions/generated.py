"""Rows that are made when training asks for them: by a large dataset, or by a sampler."""

import hashlib
import math
import threading
from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from monge_dist.config.errors import MongeError, describe
from monge_dist.core.ragged import Rows, concatenate
from monge_dist.data.samples import MOST_COLUMNS, MOST_HELD_OUT
from monge_dist.data.stream import BLOCK_ROWS, Blocks, block_sizes
from monge_dist.data.tables.items import as_rows, stacked
from monge_dist.data.tables.table import is_finite
from monge_dist.distributions.base import Distribution

_HELD_OUT_ROWS = MOST_HELD_OUT // BLOCK_ROWS * BLOCK_ROWS
_SAMPLER_ROWS = 2**26  # more than a run sees
_USERS_CODE = threading.Lock()  # it need not be safe in threads, and a sampler takes the global generators


class _Generated(Distribution):
    """Its rows are numbered in no order, and the first are held out."""

    def __init__(self, role: str, rows: int, kind: str) -> None:
        self.origin, self.rows = f"the {role}", rows
        self.dim = self.read(0, 16).shape[1]
        if self.dim > MOST_COLUMNS:
            raise MongeError(f"{self.origin} has {self.dim} columns; the limit is {MOST_COLUMNS}")
        self.account = f"{role}: {kind}, of dimension {self.dim}"

    def make(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def read(self, start: int, stop: int) -> np.ndarray:
        try:
            with _USERS_CODE:
                values = self.make(start, stop)
        except MongeError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise MongeError(f"{self.origin} failed to give its rows: {describe(error)}") from error
        if values.shape != (expected := (stop - start, getattr(self, "dim", values.shape[1]))):
            raise MongeError(f"{self.origin} gave rows of shape {values.shape}, where {expected} was asked for")
        if not is_finite(values := values if values.dtype == np.float32 else values.astype(np.float64)).all():
            raise MongeError(f"{self.origin} gave a value that is NaN or infinite")
        return values

    @cached_property
    def blocks(self) -> Blocks:
        return _TrainingBlocks(self)

    def held_out(self) -> Rows:
        starts = range(0, _HELD_OUT_ROWS, BLOCK_ROWS)
        return concatenate([{"values": self.read(start, start + BLOCK_ROWS)} for start in starts])

    def checksum(self) -> str:
        """Of a few rows, unless they differ each time that they are read."""
        first, again = (self.read(0, 16).tobytes() for _ in range(2))
        return hashlib.sha256(f"{self.rows} {self.dim}".encode() + first * (first == again)).hexdigest()


class _TrainingBlocks(Blocks):
    def __init__(self, rows: _Generated) -> None:
        self.rows, self.block_sizes = rows, block_sizes(rows.rows - _HELD_OUT_ROWS)

    def read_block(self, block: int) -> Rows:
        start = _HELD_OUT_ROWS + block * BLOCK_ROWS
        return {"values": self.rows.read(start, start + int(self.block_sizes[block]))}


class DatasetDistribution(_Generated):
    """It is read at a stride near the golden section of its length, so that a sorted one is mixed."""

    def __init__(self, dataset: Any, role: str) -> None:
        self.dataset, rows = dataset, len(dataset)
        self.stride = next(stride for stride in count(round(0.618034 * rows)) if math.gcd(stride, rows) == 1)
        super().__init__(role, rows, f"a dataset of {rows:,} rows")

    def make(self, start: int, stop: int) -> np.ndarray:
        items = [as_rows(self.dataset[n * self.stride % self.rows], self.origin) for n in range(start, stop)]
        return stacked(items, self.origin, items[0].shape[1])


class SamplerDistribution(_Generated):
    """torch's and NumPy's global generators are seeded for each call, so that a run can be repeated and resumed."""

    def __init__(self, draw: Callable[[int], Any], role: str) -> None:
        self.draw = draw
        super().__init__(role, _SAMPLER_ROWS, "a sampler")

    def make(self, start: int, stop: int) -> np.ndarray:
        seed, before = np.random.SeedSequence([*self.seed, start]).generate_state(1).item(), np.random.get_state()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            try:
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed)
                return as_rows(self.draw(stop - start), self.origin, is_batch=True)
            finally:
                np.random.set_state(before)
