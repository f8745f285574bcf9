"""What a solver and a validator need of either side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.core.damage import SkipBudget
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.layout import HostArrays
from monge_dist.core.noise import PositionNoise
from monge_dist.core.points import Points, vectors, with_vectors
from monge_dist.core.protocols import RowFunction, Stream
from monge_dist.core.ragged import Rows
from monge_dist.data.batches import transfer
from monge_dist.data.labels import Labels
from monge_dist.data.stream import BatchShare, Blocks, BlockStream
from monge_dist.data.tables import require_directions

SAMPLE_ROWS = 20_000
_MOMENT_PRODUCTS = 2 * 10**11  # a few seconds' work; the networks cannot mend a noisy covariance of full rank
_CPU = torch.device("cpu")


class Distribution(ABC):
    """One side of a problem: endless batches, their moments, and rows that training never sees.

    `Distribution.of` makes one of whatever `fit` takes. Its `dim` is the points' dimension, and its `names` are their
    columns' names, if they have any. The order of the samples depends on `seed`, and never on the number of ranks.
    """

    origin: str
    dim: int
    account: str  # of what was read, for the user
    field = "values"  # of the rows, that holds the vectors
    names: list[str] | None = None
    left_out: Sequence[str] = ()
    notes: Sequence[str] = ()  # for the report
    labels: Labels | None = None  # each row's condition
    representation: str | None = None  # of an AnnData
    token_dim: int | None = None
    clip: ClipId | None = None
    skip_budget: SkipBudget | None = None
    holds_vectors = True
    holds_captions = False
    mix_blocks = 32
    moment_rows = 2**18
    # A problem sets these.
    seed: tuple[int, ...] = (0,)
    held_out_share = 0.1
    fold: int | None = 0  # which rows a table holds out
    dtype = torch.float32

    @staticmethod
    def of(data: Any, role: str = "source", weights: Any = None, **options: Any) -> "Distribution":
        """From an array, a data frame, a table's path, a shard set's URL, a torch dataset, an iterable or a sampler.

        The `options` include `condition`, `where` and `representation`, as `fit` has them.
        """
        from monge_dist.distributions.opening import open_distribution

        return open_distribution(data, role, weights, **options)

    @cached_property
    @abstractmethod
    def blocks(self) -> Blocks:
        """The training rows."""

    @abstractmethod
    def held_out(self) -> Rows:
        """Rows that are not trained on, in random order."""

    @abstractmethod
    def checksum(self) -> str: ...

    def sample(self, count: int) -> Tensor:
        """[count, dim]: training points, in random order. Fewer, if there are no more."""
        return self.tensor(self.vector_blocks().scattered_sample(count)[self.field])

    def moments(self, project: Callable[[Tensor], Tensor] = lambda points: points) -> Gaussian:
        """The `mean` [dim] and `covariance` [dim, dim] of the training points, after `project`."""
        chunks = self.vector_chunks(min(self.moment_rows, _MOMENT_PRODUCTS // self.dim**2))
        return Gaussian.fit(project(self.tensor(chunk)) for chunk in chunks)

    def batches(self, rows: int) -> Iterator[Any]:
        """Endless batches [rows, dim] of training points."""
        with closing(self.stream(BatchShare(rows))) as stream:
            while True:
                yield stream.finish(*transfer(stream.draw(), _CPU))

    def stream(
        self,
        share: BatchShare,
        device: torch.device = _CPU,
        encode: Callable[[Tensor], Tensor] | None = None,
        blur: RowFunction | None = None,
    ) -> Stream:
        """This rank's share of endless batches. Its points are `blur(encode(x), ε)`, with ε standard normal."""
        dim = encode(torch.ones(1, self.dim, dtype=self.dtype)).shape[1] if encode and blur else self.dim
        noise, assemble = blur and PositionNoise(dim, (*self.seed, 1), device), self.assembler(device)

        def prepare(rows: Rows) -> HostArrays:
            return self.lay_out(rows) | ({"noise": noise.offsets(np.asarray(rows["position"]))} if noise else {})

        def finish(tensors: dict[str, Tensor]) -> Points:
            points = assemble(tensors)
            if encode:
                with torch.autocast(device.type, enabled=False):
                    points = with_vectors(points, encode(vectors(points)))
            return with_vectors(points, blur(vectors(points), noise(tensors["noise"]))) if blur and noise else points

        return BlockStream(self.blocks, share, self.seed, self.mix_blocks, prepare, finish)

    def training_rows(self, count: int) -> Rows:
        return self.blocks.scattered_sample(count)

    def points(self, rows: Rows, device: torch.device = _CPU) -> Any:
        return self.assembler(device)(*transfer([self.lay_out(rows)], device))

    def lay_out(self, rows: Rows) -> HostArrays:
        return {"values": np.asarray(rows[self.field])}

    def assembler(self, device: torch.device) -> Callable[[dict[str, Tensor]], Any]:
        """Makes a batch of what `lay_out` gave, once that is on the device."""
        return lambda tensors: tensors["values"].to(self.dtype)

    def vector_blocks(self) -> Blocks:
        """Without what is large and only a map reads."""
        return self.blocks

    def vector_chunks(self, count: int) -> Iterator[Any]:
        return (rows[self.field] for rows in self.vector_blocks().spread_blocks(count))

    def some_vectors(self, count: int) -> np.ndarray:
        """As they are stored, whatever the seed."""
        return np.asarray(self.vector_blocks().scattered_sample(count, blocks=1)[self.field])

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=self.dtype)

    def __len__(self) -> int:
        """The number of training rows."""
        return len(self.blocks)

    def effective_rows(self) -> float:
        return len(self)

    def stored_rows(self) -> float:
        """As `effective_rows`, but without the repeats of a weighted mix."""
        return self.effective_rows()

    def distinct_rows(self, count: int) -> Tensor:
        """A sample in which nothing recurs because of its weight, or as a copy."""
        return self.sample(min(count, SAMPLE_ROWS))

    def as_table(self, count: int) -> "Distribution":
        """Itself, or a sample, with folds."""
        from monge_dist.distributions.arrays import ArrayDistribution

        rows = self.sample(min(count, len(self))).numpy()
        return ArrayDistribution(rows).configured(
            seed=self.seed,
            dtype=self.dtype,
            origin=self.origin,
            fold=None,
            clip=self.clip,
            holds_captions=self.holds_captions,
        )

    def edited(self, edit: Callable[[np.ndarray, int], np.ndarray]) -> Self:
        """A table with `edit(rows, number of the first)` in the place of its rows. Streams are left as they are."""
        return self

    def clipped(self, fences: Tensor) -> Self:
        low, high = fences.numpy()
        return self.edited(lambda rows, _: rows.clip(low, high) if ((rows < low) | (rows > high)).any() else rows)

    def mean_norm(self) -> float:
        return float(self.sample(SAMPLE_ROWS).double().norm(dim=1).mean())

    def needs_fp64(self) -> bool:
        return loses_to_fp32(self.some_vectors(2048))

    def require_directions(self) -> None:
        require_directions(self.some_vectors(2048), self.origin)

    def aligned_to(self, source: "Distribution", by_position: bool) -> "Distribution":
        return self

    def configured(self, **attributes: Any) -> Self:
        vars(own := copy(self)).update(attributes)
        return own

    def __getstate__(self) -> dict[str, Any]:
        """A copy, or another rank, opens its own readers."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.account})"


def loses_to_fp32(values: np.ndarray) -> bool:
    """To a large offset, or to squares that leave its range."""
    values = values.astype(np.float64)
    spreads, sizes = (values - values[0]).std(axis=0), np.abs(values).max(axis=0)
    return bool(((spreads > 0) & ((sizes > 1e3 * spreads) | (spreads < 1e-8) | (sizes > 1e8))).any())


def refuse_table_options(origin: str, weights: Any, columns: Any) -> None:
    if weights is not None or columns:
        raise MongeError(f"{origin} takes no row weights and no choice of columns; those are for tables")
