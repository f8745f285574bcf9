"""Reading single blocks of a shard set by byte range."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.data.blocks import decode_block
from monge_dist.data.manifest import Extent, Manifest, PartName, Shard
from monge_dist.data.storage import Location


class ShardSet:
    def __init__(self, url: str | Location) -> None:
        self.folder = Location.of(url)
        self.manifest = Manifest.read(self.folder)

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def part(self, name: PartName, fields: Sequence[str] | None = None) -> "PartReader":
        return PartReader(self, name, self.manifest.parts[name].fields if fields is None else fields)

    def missing_shards(self) -> list[str]:
        """A line for each shard that is absent or has the wrong size."""
        # Plain HTTP servers cannot list a folder.
        sizes = self.folder.sizes()
        faults = []
        for part in self.manifest.parts.values():
            for shard in part.shards:
                location = self.folder / shard.name
                size = sizes.get(shard.name) or (location.fs.size(location.path) if location.exists() else None)
                if size is None:
                    faults.append(f"shard {location} is missing")
                elif size != shard.size:
                    faults.append(f"shard {location} is cut or altered: it has {size} bytes, not {shard.size}")
        return faults

    def verify(self) -> list[str]:
        """A line for each fault, found by reading every byte."""
        if faults := self.missing_shards():
            return faults
        for name, part in self.manifest.parts.items():
            reader = self.part(name)
            for number, shard in enumerate(part.shards):
                try:
                    reader.verify_shard(number, shard)
                except MongeError as error:
                    faults.append(str(error))
        return faults


class PartReader:
    """Some fields of one part, as numbered blocks."""

    def __init__(self, shards: ShardSet, name: PartName, fields: Sequence[str]) -> None:
        self.folder, self.fields = shards.folder, fields
        self.shards = shards.manifest.parts[name].shards
        size = shards.manifest.block_rows
        shard_rows = np.array([shard.rows for shard in self.shards], dtype=np.int64)
        self.first_blocks = np.concatenate([[0], np.cumsum(-(-shard_rows // size))])
        self.block_sizes = np.full(self.first_blocks[-1], size, dtype=np.int32)
        self.block_sizes[self.first_blocks[1:] - 1] = (shard_rows - 1) % size + 1
        self._index = lru_cache(maxsize=512)(self._read_index)

    def __len__(self) -> int:
        return int(self.block_sizes.sum())

    def read_block(self, block: int) -> Rows:
        number = int(np.searchsorted(self.first_blocks, block, side="right")) - 1
        members = self._index(number)[block - self.first_blocks[number]]
        return decode_block(lambda name: self._read(number, members[name]), self.fields)

    def blocks(self) -> Iterator[Rows]:
        return map(self.read_block, range(len(self.block_sizes)))

    def spread_blocks(self, rows: int) -> Iterator[Rows]:
        """Blocks of about `rows` rows in all, evenly spaced, since shards are often sorted."""
        total = len(self.block_sizes)
        count = min(total, -(-rows // int(self.block_sizes.max())))
        return map(self.read_block, ((2 * np.arange(count) + 1) * total // (2 * count)).tolist())

    def sample(self, rows: int) -> Rows:
        return take(concatenate(list(self.spread_blocks(rows))), slice(rows))

    def scattered_sample(self, rows: int, blocks: int = 32) -> Rows:
        """In random order and from many blocks. Two readers of one part give the same rows."""
        random = np.random.default_rng(0)
        chosen = list(self.spread_blocks(max(rows, blocks * int(self.block_sizes.max()))))
        return take(concatenate(chosen), random.permutation(sum(map(row_count, chosen)))[:rows])

    def verify_shard(self, number: int, shard: Shard) -> None:
        location = self.folder / shard.name
        with location.open() as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != shard.sha256:  # type: ignore[call-overload]
                raise MongeError(f"shard {location} is corrupt: its checksum differs from the manifest's")
        blocks = range(self.first_blocks[number], self.first_blocks[number + 1])
        if len(self._index(number)) != len(blocks) or shard.rows != sum(row_count(self.read_block(b)) for b in blocks):
            raise MongeError(f"shard {location} does not hold the {shard.rows} rows that the manifest states")

    def _read_index(self, number: int) -> list[dict[str, Extent]]:
        return json.loads(self._read(number, self.shards[number].index))

    def _read(self, number: int, extent: Extent) -> bytes:
        offset, size, checksum = extent
        location = self.folder / self.shards[number].name
        try:
            content = location.read(offset, offset + size)
        except FileNotFoundError as error:
            raise MongeError(f"shard {location} is missing") from error
        if len(content) != size or zlib.crc32(content) != checksum:
            raise MongeError(f"shard {location} is cut or corrupt at byte {offset}")
        return content
