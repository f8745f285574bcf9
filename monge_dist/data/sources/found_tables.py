"""Caption tables that lie among the photos, under a usual name."""

import io
import posixpath
from collections.abc import Collection, Iterable
from functools import partial

from monge_dist.data.photos import is_photo
from monge_dist.data.sources.caption_tables import TABLE_EXTENSIONS, CaptionFile
from monge_dist.data.sources.caption_text import NoCaptionTable
from monge_dist.data.sources.files import MOST_FILE_BYTES, File
from monge_dist.data.sources.matching import match_captions
from monge_dist.data.sources.samples import Listed, Reading
from monge_dist.data.sources.unit import Tally
from monge_dist.data.storage import Location

_NAMES = [stem + end for end in (*TABLE_EXTENSIONS, ".json", ".txt") for stem in ("captions", "metadata")]


def tables_among(names: Iterable[str], reading: Reading) -> list[str]:
    """The uppermost first."""
    found = [name for name in names if name.rpartition("/")[2].lower() in _NAMES and reading.wants_captions]
    return sorted(found, key=lambda name: (name.count("/"), _NAMES.index(name.rpartition("/")[2].lower())))


def may_be_passed_over(table: str, names: Collection[str], reading: Reading) -> bool:
    """A file that is no caption table is refused, unless it may well be something else, or captions lie elsewhere."""
    has_caption_files = any(reading.split(name)[1] in reading.caption_kinds for name in names)
    return has_caption_files or not table.lower().endswith(TABLE_EXTENSIONS)


def take_tables(files: dict[str, File], archive: Location, reading: Reading, skipped: Tally) -> Listed:
    """The captions that an archive's own tables give to the photos below them. Those tables leave `files`."""
    listed: dict[str, list[str]] = {}
    for name in tables_among(files, reading):
        folder = name[: name.rfind("/") + 1]
        photos = [photo for photo in files if photo.startswith(folder) and is_photo(photo) and photo not in listed]
        if not photos or (file := files[name]).size > MOST_FILE_BYTES:
            continue
        opener, suffix = partial(io.BytesIO, file.read()), posixpath.splitext(name)[1].lower()
        table = CaptionFile(f"{archive}: {name!r}", suffix, file.size, opener, reading.caption, reading.image)
        root = posixpath.basename(folder[:-1]) or archive.name.partition(".")[0]
        try:
            paths = [f"{root}/{photo.removeprefix(folder)}" for photo in photos]
            listed |= zip(photos, match_captions([table], paths, skipped), strict=True)
        except NoCaptionTable:
            if not may_be_passed_over(name, files, reading):
                raise
        else:
            del files[name]
    return listed
