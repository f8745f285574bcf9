"""Several shard sets as one, each with its share of the samples."""

import hashlib
from collections.abc import Sequence

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import StreamedDataSpec
from monge_dist.core.damage import DamagedShard
from monge_dist.core.ragged import Rows
from monge_dist.data.gathering import OpenBlock
from monge_dist.data.manifest import Manifest, Part, PartName
from monge_dist.data.shard_reader import PartReader, ShardSet
from monge_dist.data.stream import Blocks

_LEAST_MIXED_BLOCKS = 2**15  # so that small sets come round often enough for any weights
_MOST_MIXED_BLOCKS = 2**25


def open_shards(
    urls: str | Sequence[str], weights: Sequence[float] | None = None, spec: StreamedDataSpec | None = None
) -> ShardSet:
    urls = [urls] if isinstance(urls, str) else urls
    if weights and len(weights) != len(urls):
        raise MongeError(f"data.weights needs one number for each shard set: {len(urls)}, not {len(weights)}")
    return ShardSet(urls[0], spec) if len(urls) == 1 else MixedShardSet(urls, weights, spec)


class MixedShardSet(ShardSet):
    """The held-out pairs are those of all its sets, each once."""

    def __init__(self, urls: Sequence[str], weights: Sequence[float] | None, spec: StreamedDataSpec | None) -> None:
        super().__init__(urls[0], spec and spec.model_copy(update={"cache_gb": spec.cache_gb / len(urls)}))
        self.sets, self.weights = [ShardSet(url, self.spec) for url in urls], weights
        for shards in self.sets:
            shards.skip_budget, own = self.skip_budget, shards.manifest
            if (own.clip, own.pixels) != (self.manifest.clip, self.manifest.pixels):
                raise MongeError(f"{self.folder} is from {self.manifest.clip}, and {shards} from {own.clip}")
            if len({abs(manifest.norms.get("image", 1) - 1) < 0.01 for manifest in (own, self.manifest)}) > 1:
                raise MongeError(f"one of {self.folder} and {shards} holds unit vectors, and the other raw embeddings")
        self.manifest = Manifest.joined(shards.manifest for shards in self.sets)
        shared = {field for part in self.manifest.parts.values() for field in part.fields}
        self.manifest.dims = {field: dim for field, dim in self.manifest.dims.items() if field in shared}

    def __str__(self) -> str:
        return f"the mix of {' and '.join(map(str, self.sets))}"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shards.fingerprint for shards in self.sets).encode()).hexdigest()

    def part(self, name: PartName, fields: Sequence[str] | None = None) -> Blocks:
        fields = self.manifest.parts[name].fields if fields is None else fields
        having = [n for n, shards in enumerate(self.sets) if shards.manifest.parts.get(name, Part()).rows]
        weights = [self.weights[n] for n in having] if self.weights and name not in ("test", "pairs") else None
        return _MixedPart([PartReader(self.sets[n], name, fields) for n in having], weights)

    def missing_shards(self) -> list[DamagedShard]:
        return [fault for shards in self.sets for fault in shards.missing_shards()]


class _MixedPart(Blocks):
    """Each reader's blocks, repeated until they make up its share of the rows."""

    def __init__(self, readers: list[PartReader], weights: Sequence[float] | None) -> None:
        self.readers, counts = readers, np.array([len(reader.block_sizes) for reader in readers])
        if weights:
            repeats = np.divide(weights, list(map(len, readers)))
            repeats /= repeats.min()
            counts = (
                (counts * repeats * np.ceil(_LEAST_MIXED_BLOCKS / (counts * repeats).sum())).round().astype(np.int64)
            )
            if counts.sum() > _MOST_MIXED_BLOCKS:
                raise MongeError("data.weights are too far from the sets' sizes: the rarest rows would never be drawn")
        self.firsts = np.append(0, counts.cumsum())
        # The repeats lie side by side, so that evenly spaced blocks still come from all over each set.
        self.own = [np.arange(n) * len(reader.block_sizes) // n for reader, n in zip(readers, counts, strict=True)]
        self.block_sizes = np.concatenate([r.block_sizes[own] for r, own in zip(readers, self.own, strict=True)])

    def read_block(self, block: int) -> Rows:
        return PartReader.read_block(*self._find(block))

    def open_block(self, block: int) -> OpenBlock:
        return PartReader.open_block(*self._find(block))

    def _find(self, block: int) -> tuple[PartReader, int]:
        number = int(self.firsts.searchsorted(block, side="right")) - 1
        return self.readers[number], int(self.own[number][block - self.firsts[number]])
