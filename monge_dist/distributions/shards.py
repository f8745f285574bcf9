"""One part of a shard set, or of several, read as training goes."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.core.layout import HostArrays
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.data.manifest import PartName
from monge_dist.data.shard_mix import open_shards
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import Blocks
from monge_dist.distributions.arrays import ArrayDistribution
from monge_dist.distributions.base import Distribution
from monge_dist.distributions.captions import CaptionReader, caption_fields, lay_out, stored_token_dim

_HELD_OUT_PAIRS = 2000
_LEAST_HELD_OUT_PAIRS = 32


class ShardDistribution(Distribution):
    """The `"text"` or the `"image"` embeddings of a shard set, or of a list of sets mixed by `weights`.

    With `tokens`, a caption comes with its token encodings, which the transformer reads. The held-out rows are the
    set's held-out pairs, with no caption beside its own image.
    """

    moment_rows = 50_000

    def __init__(
        self,
        url: str | os.PathLike[str] | Sequence[str] | ShardSet,
        part: PartName,
        weights: Sequence[float] | None = None,
        tokens: bool = False,
    ) -> None:
        if not isinstance(url, ShardSet):
            url = open_shards([os.fspath(url)] if isinstance(url, str | os.PathLike) else list(map(str, url)), weights)
        self.set, self.part, self.origin, manifest = url, part, f"the part {part} of {url}", url.manifest
        if part == "test" or part not in manifest.parts or not manifest.parts[part].rows:
            raise MongeError(f"{url} has no training rows in a part named {part}")
        self.field = "pixels" if manifest.pixels else part
        self.dim, self.skip_budget, self.clip = manifest.dims[self.field], url.skip_budget, manifest.clip
        self.holds_captions = self.field == "text"
        self.token_dim = stored_token_dim(manifest) if tokens else None
        if tokens and not (self.token_dim and part == "text"):
            raise MongeError(f"map.kind=transformer needs token encodings, and {self.origin} has none")
        self.fields = caption_fields(True, manifest) if tokens else [self.field]
        self.mix_blocks = url.spec.mix_blocks if url.spec else 64
        self.account = f"{manifest.parts[part].rows:,} rows of dimension {self.dim}, in {self.origin}"
        self.has_pairs = manifest.parts["test"].rows >= _LEAST_HELD_OUT_PAIRS
        self.notes = [] if self.has_pairs else ["The estimates are made on training rows."]

    @cached_property
    def blocks(self) -> Blocks:
        return self.set.part(self.part, self.fields)

    @cached_property
    def readers(self) -> dict[torch.device, CaptionReader]:
        return {}

    def reader(self, device: torch.device) -> CaptionReader:
        if device not in self.readers:
            self.readers[device] = CaptionReader(self.clip, bool(self.token_dim), device, self.set.manifest)
            if "token_ids" in self.fields:
                self.readers[device].encoder  # noqa: B018  # loaded now, since a compiled loss could not
        return self.readers[device]

    def held_out(self) -> Rows:
        rows = self.set.part("test" if self.has_pairs else self.part, self.fields).scattered_sample(_HELD_OUT_PAIRS)
        return take(rows, np.arange(self.part in ("image", "target"), row_count(rows), 2))

    def lay_out(self, rows: Rows) -> HostArrays:
        return lay_out(rows) if self.token_dim else super().lay_out(rows)

    def assembler(self, device: torch.device) -> Callable[[dict[str, Tensor]], Any]:
        return self.reader(device).assemble if self.token_dim else super().assembler(device)

    def vector_blocks(self) -> Blocks:
        return self.set.part(self.part, [self.field])

    def stored_rows(self) -> float:
        return self.set.manifest.parts[self.part].rows

    def checksum(self) -> str:
        return self.set.fingerprint + self.part

    def mean_norm(self) -> float:
        return self.set.manifest.norms.get(self.part) or super().mean_norm()

    def needs_fp64(self) -> bool:
        return False


class ShardTable(ArrayDistribution):
    """A small part of a shard set, read whole, so that some of its own rows can be held out."""

    def __init__(self, side: ShardDistribution) -> None:
        self.side, self.whole = side, concatenate(list(side.blocks.blocks()))
        super().__init__(np.asarray(self.whole[side.field], np.float32))
        for name in (
            "origin",
            "field",
            "token_dim",
            "clip",
            "holds_captions",
            "skip_budget",
            "seed",
            "dtype",
            "lay_out",
            "assembler",
        ):
            setattr(self, name, getattr(side, name))

    def rows(self) -> Rows:
        return self.whole

    def stream(self, *arguments: Any, **options: Any) -> Any:
        return Distribution.stream(self, *arguments, **options)  # which keeps the tokens

    def mean_norm(self) -> float:
        return self.side.mean_norm()
