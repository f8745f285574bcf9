"""Copies of shard members on a node's own disk, shared by its ranks.

Training reads a set in cycles, so replacing the least recently used member would never score a hit. The cache holds
the set's first bytes instead, up to its limit. That needs no lock and no bookkeeping.
"""

import os
import re
import stat
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from monge_dist.config.errors import MongeError
from monge_dist.data.recycling import Content, Recycler, read_local

_SET_FOLDER = re.compile(r"monge-dist-\d+-[0-9a-f]{16}-(\d+)")
_COPY = re.compile(r"\d+|[0-9a-f]{32}")  # or its draft


class NodeCache:
    def __init__(self, folder: str, limit: int, fingerprint: str, set_bytes: int) -> None:
        root = Path(os.path.expanduser(os.path.expandvars(folder)))
        if "$" in str(root):
            raise MongeError(f"data.cache={folder} names a variable that is not set on this node")
        self.reserved = min(limit, set_bytes)
        self.folder = root / f"monge-dist-{os.getuid()}-{fingerprint[:16]}-{self.reserved}"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            print(f"warning: going on without the cache: {error}", file=sys.stderr)
            self.reserved = 0
            return
        room = limit - self.reserved
        for other in root.iterdir():
            if other != self.folder and (match := _SET_FOLDER.fullmatch(other.name)):
                room -= int(match[1])
                if room < 0:
                    _evict(other)

    def fetch(
        self,
        start: int,
        size: int,
        is_whole: Callable[[Content], bool],
        read: Callable[[], Content],
        recycler: Recycler | None,
    ) -> Content:
        """`start` counts from the beginning of the whole set."""
        if start + size > self.reserved:
            return read()
        file = self.folder / str(start)
        with suppress(OSError):
            if is_whole(copy := read_local(file, 0, size, recycler)):
                return copy
        content, draft = read(), self.folder / uuid.uuid4().hex
        try:
            draft.write_bytes(content)
            draft.replace(file)
        except OSError:  # a full disk, or another set took the room: the run goes on without
            with suppress(OSError):
                draft.unlink()
        return content


def _evict(folder: Path) -> None:
    """Only from a private folder of this user's, as the cache makes them, and only the copies."""
    with suppress(OSError):
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            for file in folder.iterdir():
                if _COPY.fullmatch(file.name):
                    file.unlink(missing_ok=True)
            folder.rmdir()
