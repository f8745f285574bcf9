"""The folder of a shard set: which files in it are ours, and replacing one set by another.

A build records its tag, which is in the name of each of its files. Once it is finished, the manifest is the record.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from monge_dist.config.errors import MongeError
from monge_dist.data.manifest import MANIFEST_NAME, Manifest
from monge_dist.data.ownership import Ledger
from monge_dist.data.records import Damaged
from monge_dist.data.storage import Location, final_name

_OF_A_BUILD = re.compile(
    r"(text|image|source|target|test|pairs|unit)-([0-9a-f]{8})-\d{6,}(?:-\d{3,})?\.(tar|scan|done)"
)
_NPY_MAGIC = b"\x93NUMPY"


class ShardFolder:
    def __init__(self, folder: Location) -> None:
        self.folder, self.ledger = folder, Ledger(folder, self._proven, _key)

    def check_free(self, overwrite: bool) -> None:
        if self.folder.is_file():
            raise MongeError(f"{self.folder} is a file; --out must name a folder")
        own, others = self.ledger.sort()
        if MANIFEST_NAME in own | others and not self._manifest():
            raise MongeError(
                f"{self.folder / MANIFEST_NAME} is damaged, or is no shard set's; --out must be a new or empty folder"
            )
        if others:
            raise MongeError(f"{self.folder} holds other files ({min(others)}); --out must be a new or empty folder")
        if MANIFEST_NAME in own and not overwrite:
            raise MongeError(f"{self.folder} already holds a shard set; choose another --out, or pass --overwrite")

    def stored_manifest(self) -> bytes:
        return (self.folder / MANIFEST_NAME).read() if MANIFEST_NAME in self.folder.sizes() else b""

    def begin(self, tag: str) -> None:
        self.ledger.record(_key_of_tag(tag))

    def commit(self, manifest: Manifest, replaced: bytes) -> None:
        """The manifest comes last, so the `replaced` set stays whole until now."""
        if self.stored_manifest() != replaced:
            raise MongeError(f"another build finished in {self.folder} meanwhile; its shards are left as they are")
        self.ledger.claim(MANIFEST_NAME)  # which records the replaced set too, while its manifest still proves it
        manifest.write(self.folder)
        kept = {MANIFEST_NAME, *(shard.name for shard in manifest.shards)}
        self.ledger.remove(lambda name: name not in kept)
        self.ledger.forget(*self.ledger.recorded())

    def discard(self, tag: str) -> None:
        """What this build has written, unless its twin has made a set of that."""
        kept = {shard.name for shard in manifest.shards} if (manifest := self._manifest()) else set()
        self.ledger.remove(lambda name: _key(final_name(name)) == _key_of_tag(tag) and name not in kept)
        self.ledger.forget(_key_of_tag(tag))

    def _manifest(self) -> Manifest | None:
        with suppress(Damaged):
            return Manifest.stored(self.folder)
        return None

    def _proven(self) -> Iterator[str]:
        names, proven = sorted(self.folder.sizes()), self.ledger.recorded()
        if MANIFEST_NAME in names and (manifest := self._manifest()):
            proven |= {MANIFEST_NAME, *(_key(shard.name) for shard in manifest.shards)}
        for name in names:
            if (key := _key(final_name(name))) not in proven and self._is_unfinished_work(name):
                proven |= {key, MANIFEST_NAME}
        return iter(proven)

    def _is_unfinished_work(self, name: str) -> bool:
        """Version 0.2.0 and earlier kept no records. A build of theirs shows by its scans, or by a shard's draft."""
        match, is_draft = _OF_A_BUILD.fullmatch(final_name(name)), name != final_name(name)
        if not match or not (is_draft or match[3] == "scan"):
            return False
        with suppress(OSError):
            start = (self.folder / name).read(0, 16)
            return start.startswith((_NPY_MAGIC, f"{match[1]}-0".encode())) or (is_draft and not start)
        return False


def holds_shards(folder: Location, names: Iterable[str]) -> bool:
    """Of a set that is finished or under way. `names` are those in the folder."""
    return any(map(_OF_A_BUILD.match, names)) and any(map(_OF_A_BUILD.match, ShardFolder(folder).ledger.sort()[0]))


def _key(name: str) -> str:
    return _key_of_tag(match[2]) if (match := _OF_A_BUILD.fullmatch(name)) else name


def _key_of_tag(tag: str) -> str:
    return f"build-{tag}"
