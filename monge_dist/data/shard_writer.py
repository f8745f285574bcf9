"""Writing a shard set, a block at a time."""

import hashlib
import json
import re
import tarfile
import zlib
from collections import Counter
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import webdataset

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Ragged, Rechunker, Rows, row_count
from monge_dist.data.blocks import INDEX_KEY, encode_block
from monge_dist.data.manifest import MANIFEST_NAME, PART_NAMES, Extent, Manifest, Part, PartName, Shard
from monge_dist.data.storage import Location

BLOCK_ROWS = 256
SHARD_BYTES = 512 * 2**20
_OWN_FILE = re.compile(r"manifest\.json|(text|image|test)-[0-9a-f]{8}-\d{6}\.tar|.*\.partial")


def check_destination(folder: Location, overwrite: bool) -> None:
    if folder.fs.isfile(folder.path):
        raise MongeError(f"{folder} is a file; --out must name a folder")
    names = folder.sizes()
    if MANIFEST_NAME in names and not overwrite:
        raise MongeError(f"{folder} already holds a shard set; choose another --out, or pass --overwrite")
    if others := sorted(name for name in names if not _OWN_FILE.fullmatch(name)):
        raise MongeError(f"{folder} holds other files ({others[0]}); --out must be a new or empty folder")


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
        self.tar = webdataset.TarWriter(self.file, encoder=False, mtime=0)

    def add(self, key: str, rows: Rows) -> None:
        self.index.append({name: self._member(key, name, content) for name, content in encode_block(rows).items()})
        self.rows += row_count(rows)

    def _member(self, key: str, name: str, content: bytes) -> Extent:
        offset = self.tar.tarstream.offset + tarfile.BLOCKSIZE  # the content follows one header block
        self.tar.write({"__key__": key, name: content})
        return offset, len(content), zlib.crc32(content)

    def finish(self) -> Shard:
        index = self._member(INDEX_KEY, "json", json.dumps(self.index).encode())
        self.tar.close()
        self.stack.close()
        return Shard(
            name=self.name, rows=self.rows, size=self.file.size, sha256=self.file.sha256.hexdigest(), index=index
        )


class ShardSetWriter:
    """Takes rows for any part, in chunks of any size.

    Shard names carry a random build tag and the manifest is written last, so a set that is being replaced stays
    whole until the new one is.
    """

    def __init__(
        self, folder: Location, clip: ClipId | None, block_rows: int = BLOCK_ROWS, shard_bytes: int = SHARD_BYTES
    ) -> None:
        self.folder, self.shard_bytes = folder, shard_bytes
        self.replaced_manifest = self._stored_manifest()
        self.tag = np.random.default_rng().bytes(4).hex()
        parts = {name: Part() for name in PART_NAMES}
        self.manifest = Manifest(clip=clip, block_rows=block_rows, widths={}, norms={}, parts=parts)
        self.rechunkers = {name: Rechunker(block_rows) for name in PART_NAMES}
        self.open_shards: dict[PartName, _OpenShard] = {}
        self.blocks: Counter[str] = Counter()
        self.norm_sums: dict[str, np.ndarray] = {}

    def __enter__(self) -> "ShardSetWriter":
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is not None:
            self._abandon(exception)
        elif self._stored_manifest() != self.replaced_manifest:
            error = MongeError(f"another build finished in {self.folder} meanwhile; its shards are left as they are")
            self._abandon((MongeError, error, None))
            raise error
        else:
            self._commit()

    def _stored_manifest(self) -> bytes | None:
        return (self.folder / MANIFEST_NAME).read() if MANIFEST_NAME in self.folder.sizes() else None

    def _abandon(self, exception: tuple) -> None:
        for shard in self.open_shards.values():
            shard.tar.tarstream.fileobj.closed = True  # or the tar stream flushes into a closed file
            shard.stack.__exit__(*exception)
        for name in self._shard_names():
            (self.folder / name).remove()

    def _commit(self) -> None:
        for part, rechunker in self.rechunkers.items():
            for block in rechunker.remainder():
                self._write_block(part, block)
        for part in list(self.open_shards):
            self._finish_shard(part)
        self.manifest.norms = {field: float(total / count) for field, (total, count) in self.norm_sums.items()}
        self.manifest.write(self.folder)
        for name in set(self.folder.sizes()) - self._shard_names() - {MANIFEST_NAME}:
            if _OWN_FILE.fullmatch(name):
                (self.folder / name).remove()

    def add(self, part: PartName, rows: Rows) -> None:
        for field, column in rows.items():
            values = column.values if isinstance(column, Ragged) else column
            if values.ndim == 2:
                self.manifest.widths[field] = values.shape[1]
                if values is column and part != "test":
                    norms = np.linalg.norm(values.astype(np.float32), axis=1)
                    self.norm_sums[field] = self.norm_sums.get(field, 0) + np.array([norms.sum(), len(norms)], float)
        for block in self.rechunkers[part].push(rows):
            self._write_block(part, block)

    def _shard_names(self) -> set[str]:
        return {shard.name for part in self.manifest.parts.values() for shard in part.shards}

    def _write_block(self, part: PartName, block: Rows) -> None:
        described = self.manifest.parts[part]
        described.fields = list(block)
        if part not in self.open_shards:
            self.open_shards[part] = _OpenShard(self.folder / f"{part}-{self.tag}-{len(described.shards):06d}.tar")
        self.open_shards[part].add(f"{part}-{self.blocks[part]:09d}", block)
        self.blocks[part] += 1
        if self.open_shards[part].file.size >= self.shard_bytes:
            self._finish_shard(part)

    def _finish_shard(self, part: PartName) -> None:
        self.manifest.parts[part].shards.append(self.open_shards.pop(part).finish())
