"""Writing shards, a block at a time, and joining them into a set."""

import hashlib
import io
import json
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Ragged, Rechunker, Rows, row_count
from monge_dist.data.blocks import INDEX_KEY, encode_block
from monge_dist.data.manifest import CLIP_PARTS, Extent, Manifest, Part, PartName, Shard
from monge_dist.data.shard_folder import ShardFolder
from monge_dist.data.storage import Location

BLOCK_ROWS = 256
SHARD_BYTES = 512 * 2**20
_NORM_ROWS = 64  # of each chunk; widening fp16 is slow, and the norms vary little


def empty_manifest(clip: ClipId | None, parts: Sequence[PartName] = CLIP_PARTS, **facts: Any) -> Manifest:
    facts = {"block_rows": BLOCK_ROWS, "widths": {}} | facts
    return Manifest(clip=clip, norms={}, parts={name: Part() for name in parts}, **facts)


@contextmanager
def writing_shard_set(folder: Location, clip: ClipId | None, **sizes: int) -> Iterator["ShardWriter"]:
    """A whole set from one process."""
    place, tag = ShardFolder(folder), np.random.default_rng().bytes(4).hex()
    replaced = place.stored_manifest()
    place.begin(tag)
    manifest = empty_manifest(clip, block_rows=sizes.pop("block_rows", BLOCK_ROWS))
    with ShardWriter(folder, f"{tag}-{0:06d}", manifest, **sizes) as writer:
        yield writer
    place.commit(manifest, replaced)


class _Checksummed:
    """A file that keeps the size and the SHA-256 of what passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.sha256 = file, 0, hashlib.sha256()

    def write(self, content: bytes) -> None:
        self.file.write(content)
        self.size += len(content)
        self.sha256.update(content)

    def tell(self) -> int:
        return self.size


class _OpenShard:
    def __init__(self, location: Location) -> None:
        self.name, self.rows = location.name, 0
        self.index: list[dict[str, Extent]] = []
        self.stack = ExitStack()
        self.file = _Checksummed(self.stack.enter_context(location.writing()))
        self.tar = tarfile.TarFile(mode="w", fileobj=self.file, copybufsize=2**24)  # type: ignore[arg-type]

    def add(self, key: str, rows: Rows) -> None:
        self.index.append({name: self._member(key, name, content) for name, content in encode_block(rows).items()})
        self.rows += row_count(rows)

    def _member(self, key: str, name: str, content: bytes) -> Extent:
        offset = self.file.size + tarfile.BLOCKSIZE  # the content follows one header block
        header = tarfile.TarInfo(f"{key}.{name}")
        header.size = len(content)
        self.tar.addfile(header, io.BytesIO(content))
        return offset, len(content), zlib_ng.crc32(content)

    def finish(self) -> Shard:
        index = self._member(INDEX_KEY, "json", json.dumps(self.index).encode())
        self.tar.close()
        self.stack.close()
        return Shard(
            name=self.name, rows=self.rows, size=self.file.size, sha256=self.file.sha256.hexdigest(), index=index
        )


class ShardWriter:
    """Takes rows for any part, in chunks of any size, and describes what it writes in `manifest`."""

    def __init__(self, folder: Location, label: str, manifest: Manifest, shard_bytes: int = SHARD_BYTES) -> None:
        self.folder, self.label, self.manifest, self.shard_bytes = folder, label, manifest, shard_bytes
        self.rechunkers = {name: Rechunker(manifest.block_rows) for name in manifest.parts}
        self.open_shards: dict[PartName, _OpenShard] = {}
        self.blocks: Counter[str] = Counter()
        self.norm_sums: dict[str, np.ndarray] = {}

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is not None:
            for shard in self.open_shards.values():
                shard.stack.__exit__(*exception)
            return
        for part, rechunker in self.rechunkers.items():
            for block in rechunker.remainder():
                self._write_block(part, block)
        for part in list(self.open_shards):
            self._finish_shard(part)
        self.manifest.norms = {field: float(total / count) for field, (total, count) in self.norm_sums.items()}

    def add(self, part: PartName, rows: Rows) -> None:
        if not (count := row_count(rows)):
            return
        for field, column in rows.items():
            values = column.values if isinstance(column, Ragged) else column
            if values.ndim == 2:
                self.manifest.note_dim(field, values.shape[1])
            if field == part:  # the training embeddings
                sample = values[:: max(1, count // _NORM_ROWS)] if values.dtype == np.float16 else values
                mean = np.linalg.norm(sample.astype(np.float32, copy=False), axis=1).mean()
                self.norm_sums[field] = self.norm_sums.get(field, 0) + count * np.array([mean, 1], float)
        described = self.manifest.parts[part]
        described.fields = described.fields or list(rows)
        if lacking := set(described.fields) - rows.keys():
            raise MongeError(f"some samples have {lacking.pop()} and others do not; build from one kind of input")
        for block in self.rechunkers[part].push({field: rows[field] for field in described.fields}):
            self._write_block(part, block)

    def _write_block(self, part: PartName, block: Rows) -> None:
        if part not in self.open_shards:
            number = len(self.manifest.parts[part].shards)
            self.open_shards[part] = _OpenShard(self.folder / f"{part}-{self.label}-{number:03d}.tar")
        self.open_shards[part].add(f"{part}-{self.label[-6:]}-{self.blocks[part]:06d}", block)
        self.blocks[part] += 1
        if self.open_shards[part].file.size >= self.shard_bytes:
            self._finish_shard(part)

    def _finish_shard(self, part: PartName) -> None:
        self.manifest.parts[part].shards.append(self.open_shards.pop(part).finish())
