"""Photos as files, with captions in text files of the same name or in a table."""

import hashlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows
from monge_dist.data.photos import is_photo
from monge_dist.data.sources.caption_tables import read_caption_table
from monge_dist.data.sources.parquet import count_failed_downloads
from monge_dist.data.sources.unit import Tally, Unit, in_chunks, photo_sample, stamp
from monge_dist.data.storage import Location

_UNIT_FILES = 4096


def units_with_caption_files(root: Location, folder: Location, files: dict[str, dict]) -> Iterator[Unit]:
    """`files` are the details of one folder's. The units list it again, so that memory does not grow with the set."""
    digest = hashlib.sha256(repr([(name, stamp(info)) for name, info in sorted(files.items())]).encode()).hexdigest()
    for start in range(0, sum(map(is_photo, files)), _UNIT_FILES):
        yield Unit(f"{folder} {start} {digest}", partial(_beside_their_captions, root, folder, digest, start))


@lru_cache(maxsize=1)
def _listing(folder: Location, digest: str) -> tuple[list[str], dict[str, str]]:
    names = sorted(folder.sizes())
    texts = {stem: name for name in names for stem, end in [posixpath.splitext(name)] if end.lower() == ".txt"}
    return list(filter(is_photo, names)), texts


def _beside_their_captions(root: Location, folder: Location, digest: str, start: int, skipped: Tally) -> Iterator[Rows]:
    photos, texts = _listing(folder, digest)
    if not start:
        count_failed_downloads(folder.parent / f"{folder.name}.parquet", skipped)

    def sample(name: str) -> dict:
        text = texts.get(posixpath.splitext(name)[0]) or texts.get(name)
        key = posixpath.relpath((folder / name).path, root.path)
        return photo_sample(key, (folder / text).read() if text else None, (folder / name).read(), skipped)

    return in_chunks(map(sample, photos[start : start + _UNIT_FILES]), skipped)


def units_with_caption_table(root: Location, table: Location) -> Iterator[Unit]:
    files = {posixpath.relpath(file.path, root.path): info for file, info in root.files_below().items()}
    photos = [name for name in files if is_photo(name)]
    spellings: dict[str, set[str]] = defaultdict(set)
    for photo in photos:
        for spelling in (photo, posixpath.basename(photo)):
            spellings[spelling.casefold()].add(photo)
            spellings[posixpath.splitext(spelling)[0].casefold()].add(photo)

    pairs: list[tuple[str, str]] = []
    unmatched: Tally = Counter()
    for name, caption in read_caption_table(table):
        path = posixpath.normpath(name.replace("\\", "/"))
        found = {path} if path in files else _longest_match(path.casefold(), spellings, root.path.casefold())
        if len(found) > 1:
            raise MongeError(f"{table}: {name} may be {' or '.join(sorted(found)[:2])}; give the path below {root}")
        pairs += [(photo, caption) for photo in found]
        unmatched["the caption table names an image that is not there"] += not found
    if not pairs:
        raise MongeError(f"no row of {table} names an image in {root}")
    pairs += [(photo, "") for photo in sorted(set(photos) - {photo for photo, _ in pairs})]
    for start in range(0, len(pairs), _UNIT_FILES):
        own = pairs[start : start + _UNIT_FILES]
        digest = hashlib.sha256(repr([(pair, stamp(files[pair[0]])) for pair in own]).encode()).hexdigest()
        yield Unit(f"{root} {digest}", partial(_listed, root, own, Counter() if start else unmatched))


def _longest_match(path: str, spellings: dict[str, set[str]], root: str) -> set[str]:
    """A table may give a bare name, or a path from a folder further up."""
    parts = path.split("/")
    for count in range(len(parts)):
        is_below_root = not count or parts[count - 1] == posixpath.basename(root)
        if is_below_root and (found := spellings.get(tail := "/".join(parts[count:]))):
            return {photo for photo in found if not count or photo.casefold().startswith(tail)}
    return set()


def _listed(root: Location, pairs: Sequence[tuple[str, str]], unmatched: Tally, skipped: Tally) -> Iterator[Rows]:
    skipped.update(unmatched)
    return in_chunks((photo_sample(name, text, (root / name).read(), skipped) for name, text in pairs), skipped)
