"""True pairs, which a stochastic map can learn from beside the unpaired rows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.core.layout import HostArrays
from monge_dist.core.protocols import RowFunction, Stream
from monge_dist.core.ragged import Rows, rechunk
from monge_dist.data.samples import as_sheet
from monge_dist.data.stream import BatchShare, Blocks, RowBlocks
from monge_dist.distributions.arrays import ArrayDistribution
from monge_dist.distributions.base import Distribution
from monge_dist.distributions.shards import ShardDistribution


@dataclass(frozen=True)
class Pairs:
    """Rows that belong together, for a `Problem` with an `epsilon`."""

    source: Distribution
    open: Callable[[], Blocks]  # each row has the source's fields, and the field `partner`
    partner: str
    rows: int
    checksum: str
    fences: tuple[Tensor, Tensor] | None = None  # each side is clipped to its own, as the unpaired rows are

    @staticmethod
    def of_tables(tables: Any, source: Distribution, target: Distribution) -> "Pairs":
        """Two tables whose rows belong together, with the columns of the `source` and of the `target`."""
        if not isinstance(tables, list | tuple) or len(tables) != 2:
            raise MongeError("pairs are two tables, (x, y), whose rows belong together")
        x, y = (_values(*own) for own in zip(tables, (source, target), ("source", "target"), strict=True))
        if len(x) != len(y):
            raise MongeError(f"the pairs have {len(x)} source rows and {len(y)} target rows")
        rows: Rows = {source.field: x, "partner": y}
        return Pairs(
            source, partial(RowBlocks, rows), "partner", len(x), hashlib.sha256(x.tobytes() + y.tobytes()).hexdigest()
        )

    @staticmethod
    def of_shards(texts: ShardDistribution, most: int | None = None) -> "Pairs | None":
        """Those that the set keeps, or so many of them."""
        kept = texts.set.manifest.kept_pairs
        if (rows := kept if most is None else most) > kept:
            raise MongeError(f"data.pairs={most}, but {texts.set} keeps {kept}; see --pairs of `shards build`")
        reader: Callable[[], Blocks] = partial(texts.set.part, "pairs", [*texts.fields, "image"])
        if 0 < rows < kept:
            reader = partial(RowBlocks, reader().scattered_sample(rows))
        return Pairs(texts, reader, "image", rows, "") if rows else None

    def stream(self, share: BatchShare, device: torch.device, encode: Any, blur: RowFunction | None) -> Stream:
        """Of (x, y). Only x is blurred."""
        source = self.source

        def lay_out(rows: Rows) -> HostArrays:
            rows = self._clipped(rows)
            return source.lay_out(rows) | {"partner": np.asarray(rows[self.partner])}

        side = source.configured(blocks=self.open(), seed=(*source.seed, 3), lay_out=lay_out)
        stream: Any = Distribution.stream(side, share, device, encode, blur)
        points = stream.finish

        def finish(tensors: dict[str, Tensor]) -> tuple[Any, Tensor]:
            return points(tensors), tensors["partner"].to(source.dtype)

        stream.finish = finish
        return stream

    def whole(self, device: torch.device) -> tuple[Any, Tensor]:
        rows = self._clipped(next(rechunk(self.open().blocks(), self.rows)))
        return self.source.points(rows, device), self.source.tensor(rows[self.partner]).to(device)

    def _clipped(self, rows: Rows) -> Rows:
        fields = zip((self.source.field, self.partner), self.fences or (), strict=False)
        return rows | {field: np.asarray(rows[field]).clip(*ends.numpy()) for field, ends in fields}


def _values(table: Any, side: Distribution, role: str) -> np.ndarray:
    sheet = as_sheet(table, role := f"{role} of the pairs", None, side.representation)
    columns = side.names if side.names and sheet.has(side.names) else getattr(side, "chosen_columns", None)
    own: Any = ArrayDistribution(sheet, None, columns, role).aligned_to(side, by_position=True)
    if own.dim != side.dim:
        raise MongeError(f"{own.origin} has {own.dim} columns, and {side.origin} has {side.dim}")
    return np.asarray(own.samples.values)
