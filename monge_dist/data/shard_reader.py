"""Reading single blocks of a shard set by byte range."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np
from zlib_ng import zlib_ng

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import StreamedDataSpec
from monge_dist.core.damage import DamagedShard, SkipBudget
from monge_dist.core.ragged import Rows, row_count, take
from monge_dist.data.blocks import ShardIndex, decode_block
from monge_dist.data.gathering import OpenBlock
from monge_dist.data.manifest import MANIFEST_NAME, Extent, Manifest, PartName, Shard
from monge_dist.data.node_cache import NodeCache
from monge_dist.data.recycling import Content, Recycler, read_local
from monge_dist.data.storage import Location
from monge_dist.data.stream import Blocks

_MOST_STAND_INS_TRIED = 50
_MOST_WEB_PROBES = 32
_MOST_INDEXED_BLOCKS = 500_000  # about 150 bytes each


class ShardSet:
    def __init__(self, url: str, spec: StreamedDataSpec | None = None) -> None:
        """`spec` can grant a skip budget and a cache."""
        self.url, self.spec, self.folder = url, spec, Location.of(url)
        self.manifest = Manifest.read(self.folder)
        self.skip_budget = SkipBudget(spec.skip_budget if spec else 0)

    def __str__(self) -> str:
        return str(self.folder)

    @cached_property
    def starts(self) -> dict[str, int]:
        """Where each shard would begin if all lay end to end."""
        shards = self.manifest.shards
        return dict(
            zip((shard.name for shard in shards), accumulate((s.size for s in shards), initial=0), strict=False)
        )

    @cached_property
    def cache(self) -> NodeCache | None:
        """Made at the first read, so on the node and not where the job is submitted."""
        if self.spec is None or self.spec.cache is None:
            return None
        size = sum(shard.size for shard in self.manifest.shards)
        return NodeCache(self.spec.cache, int(self.spec.cache_gb * 1e9), self.fingerprint, size)

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def part(self, name: PartName, fields: Sequence[str] | None = None) -> Blocks:
        return PartReader(self, name, self.manifest.parts[name].fields if fields is None else fields)

    def missing_shards(self) -> list[DamagedShard]:
        """Those that are absent or have the wrong size."""
        sizes, shards, faults = self.folder.sizes(), self.manifest.shards, []
        # On the web each takes a request, so a sample must do. The others are found when they are read.
        for shard in shards[:: 1 + len(shards) // _MOST_WEB_PROBES] if self.folder.is_on_web else shards:
            if sizes.get(shard.name) == shard.size:
                continue
            location = self.folder / shard.name
            size = location.info().get("size")
            if size is None:
                faults.append(DamagedShard(location, "is missing"))
            elif size != shard.size:
                faults.append(DamagedShard(location, f"is cut or altered: it has {size} bytes, not {shard.size}"))
        return faults

    def verify(self) -> list[str]:
        """A line for each fault, found by reading every byte."""
        if faults := list(map(str, self.missing_shards())):
            return faults
        for name, part in self.manifest.parts.items():
            reader = PartReader(self, name, part.fields)
            for number, shard in enumerate(part.shards):
                try:
                    reader.verify_shard(number, shard)
                except MongeError as error:
                    faults.append(str(error))
        return faults


class PartReader(Blocks):
    """Some fields of one part, as numbered blocks."""

    def __init__(self, shards: ShardSet, name: PartName, fields: Sequence[str]) -> None:
        self.set, self.folder, self.fields = shards, shards.folder, fields
        self.shards = shards.manifest.parts[name].shards
        size = shards.manifest.block_rows
        shard_rows = np.array([shard.rows for shard in self.shards], dtype=np.int64)
        self.first_blocks = np.concatenate([[0], np.cumsum(-(-shard_rows // size))])
        self.block_sizes = np.full(self.first_blocks[-1], size, dtype=np.int32)
        self.block_sizes[self.first_blocks[1:] - 1] = (shard_rows - 1) % size + 1
        kept_indexes = 1 + _MOST_INDEXED_BLOCKS * len(self.shards) // max(1, len(self.block_sizes))
        self._index = lru_cache(maxsize=kept_indexes)(self._read_index)
        self.recycler = Recycler()

    def read_block(self, block: int) -> Rows:
        try:
            return self._read_own(block)
        except DamagedShard as damage:
            self.set.skip_budget.spend(damage)
        # Other rows stand in, so that the ranks stay in step and every other sample keeps its place.
        for other in np.random.default_rng(block).integers(len(self.block_sizes), size=_MOST_STAND_INS_TRIED).tolist():
            try:
                return take(self._read_own(other), np.arange(self.block_sizes[block]) % self.block_sizes[other])
            except DamagedShard as damage:
                self.set.skip_budget.spend(damage)
        raise MongeError(f"nearly every block of {self.shards[0].name} and the rest of its part is damaged")

    def open_block(self, block: int) -> OpenBlock:
        """For a reader that lets go of each block's values soon, so that their memory can serve the next."""
        return self._open(block, self.recycler)

    def _read_own(self, block: int) -> Rows:
        return self._open(block).rows()

    def _open(self, block: int, recycler: Recycler | None = None) -> OpenBlock:
        number = int(self.first_blocks.searchsorted(block, side="right")) - 1
        index, rows, dims = self._index(number), self.block_sizes[block], self.set.manifest.dims

        def expect(agrees: bool) -> None:
            if not agrees:
                raise MongeError(
                    f"{self.folder / MANIFEST_NAME} is damaged: it misdescribes {self.shards[number].name}"
                )

        def read_member(name: str) -> Content:
            expect(name in members)
            return self._read(number, members[name], recycler)

        def read_values(name: str) -> np.ndarray:
            values = opened.read_values(name)
            expect((name in opened.lengths or len(values) == rows) and values.shape[1:] in ((), (dims.get(name),)))
            return values

        expect(len(index) == self.first_blocks[number + 1] - self.first_blocks[number])
        members = index[block - self.first_blocks[number]]
        opened = decode_block(read_member, self.fields)
        expect(all(len(lengths) == rows for lengths in opened.lengths.values()))
        return OpenBlock(self.fields, opened.lengths, read_values)

    def verify_shard(self, number: int, shard: Shard) -> None:
        location = self.folder / shard.name
        with location.open() as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != shard.sha256:  # type: ignore[call-overload]
                raise MongeError(f"shard {location} is corrupt: its checksum differs from the manifest's")
        blocks = range(self.first_blocks[number], self.first_blocks[number + 1])
        if len(self._index(number)) != len(blocks) or shard.rows != sum(row_count(self.read_block(b)) for b in blocks):
            raise MongeError(f"shard {location} does not hold the {shard.rows} rows that the manifest states")

    def _read_index(self, number: int) -> ShardIndex:
        return ShardIndex(self._read(number, self.shards[number].index))

    def _read(self, number: int, extent: Extent, recycler: Recycler | None = None) -> Content:
        offset, size, checksum = extent
        name = self.shards[number].name

        def is_whole(content: Content) -> bool:
            return len(content) == size and zlib_ng.crc32(content) == checksum

        def read() -> Content:
            location = self.folder / name
            try:
                if not location.is_local:
                    content: Content | None = location.read_checked(is_whole, offset, offset + size)
                elif not is_whole(content := read_local(location.path, offset, size, recycler)):
                    content = None
            except FileNotFoundError as error:
                raise DamagedShard(location, "is missing") from error
            if content is None:
                raise DamagedShard(location, f"is cut or corrupt at byte {offset}")
            return content

        cache = self.set.cache
        return cache.fetch(self.set.starts[name] + offset, size, is_whole, read, recycler) if cache else read()
