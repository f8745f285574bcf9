"""The one rule by which named files become samples. Every file ends up in a sample, or is counted."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from monge_dist.config.specs import FieldNames
from monge_dist.data.photos import PHOTO_EXTENSIONS
from monge_dist.data.sources.files import MOST_FILE_BYTES, File
from monge_dist.data.sources.unit import Tally

Listed = Mapping[str, list[str]]
"""The captions that a table gives, by the photo's name. A photo that it leaves out has an empty list."""

Members = dict[str, File]
"""One sample's files by kind, which is what follows the sample's name: `jpg`, `jpg.txt`, `text.npy`."""

_CAPTION_KINDS = ("txt", "caption", "caption.txt", "json")
_PHOTO_RANKS = {extension: rank for rank, extension in enumerate(PHOTO_EXTENSIONS)}
_NOTES = re.compile(r"(^|/)(readme|licen[cs]e|notes?|classes|labels|captions|metadata|info)[^/\d]*$", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    """What is wanted of the input, and under which names."""

    caption: str | None = None  # the kind of file, the JSON key or the column that the user named
    image: str | None = None  # likewise
    arrays: tuple[tuple[str, str], ...] = ()  # each stored field, and the kind of file that holds it
    wants_captions: bool = True

    @staticmethod
    def of(names: FieldNames, unwanted: Iterable[str] = ()) -> "Reading":
        caption, image = (getattr(names, f) if f in names.model_fields_set else None for f in ("caption", "image"))
        arrays = [(field, getattr(names, field)) for field in ("text", "tokens", "image") if field not in unwanted]
        return Reading(caption, image, tuple(a for a in arrays if not _is_photo_kind(a[1])), "caption" not in unwanted)

    @cached_property
    def caption_kinds(self) -> tuple[str, ...]:
        """In the order in which they are tried."""
        named = (self.caption,) if (self.caption or "").endswith("json") else (self.caption, "json")
        return () if not self.wants_captions else tuple(map(str, named)) if self.caption else _CAPTION_KINDS

    @cached_property
    def _long_endings(self) -> tuple[str, ...]:
        kinds = [*self.caption_kinds, *(kind for _, kind in self.arrays), self.image or ""]
        return tuple(sorted((f".{kind}" for kind in kinds if "." in kind), key=len, reverse=True))

    def split(self, name: str) -> tuple[str, str]:
        """A file's stem and kind."""
        if (lower := name.lower()).endswith(self._long_endings):
            ending = next(ending for ending in self._long_endings if lower.endswith(ending))
            return name[: -len(ending)], ending[1:]
        stem, _, extension = name.rpartition(".")
        return (stem, extension.lower()) if stem and "/" not in extension else (name, "")

    def sample_of(self, name: str) -> str:
        """Equal for all files that may belong to one sample."""
        stem = self.split(name)[0]
        return [stem, *_shorter_stems(stem)][-1] if "." in stem else stem


class Sample(NamedTuple):
    stem: str
    photo: File | None
    arrays: dict[str, File]  # by field
    texts: list[File]  # that may hold its captions, the best first
    captions: list[str] | None  # from a table


def group(files: Iterable[File], reading: Reading, listed: Listed, in_tar: bool, skipped: Tally) -> Iterator[Sample]:
    """Only in a tar, which is a list of samples, can a caption stand alone."""
    for stem, members in _by_stem(files, reading, listed, skipped).items():
        arrays = {field: members.pop(kind) for field, kind in reading.arrays if kind in members}
        photos = [] if "image" in arrays else _photo_kinds(members, reading, listed)
        is_captioned = bool(arrays) or any(kind in members for kind in reading.caption_kinds)
        for number, kind in enumerate(photos):
            photo = members.pop(kind)
            captions = listed.get(photo.name)
            has_own = bool(captions) or any(f"{kind}.{end}" in members for end in reading.caption_kinds)
            prefixes = [f"{kind}."] if has_own and len(photos) > 1 else ["", f"{kind}."]
            ends = reading.caption_kinds if captions is None else ()
            texts = [members.pop(p + end) for end in ends for p in prefixes if p + end in members]
            if number and not (texts or captions) and (is_captioned or ("." in kind and "." not in photos[0])):
                skipped["image is a second one of its sample, such as a mask; see --field image"] += 1
            else:
                yield Sample(stem, photo, {} if number else arrays, texts, captions)
        if not photos and (arrays or (in_tar and is_captioned and not _NOTES.search(stem))):
            yield Sample(stem, None, arrays, [members.pop(k) for k in reading.caption_kinds if k in members], None)
        for file in members.values():
            count_unread(file.name, skipped)


def count_unread(name: str, skipped: Tally) -> None:
    extension = posixpath.splitext(name)[1].lower()
    kind = f"{extension} file" if re.fullmatch(r"\.[a-z][a-z0-9]{0,10}", extension) else "file of no known kind"
    skipped[f"{kind} is not read"] += 1


def _by_stem(files: Iterable[File], reading: Reading, listed: Listed, skipped: Tally) -> dict[str, Members]:
    """`a.jpg.txt` and `a.mask.png` join `a`. `a.b.jpg` with a caption of its own, and `a.1.jpg`, do not."""
    samples: dict[str, Members] = {}

    def add(stem: str, kind: str, file: File) -> None:
        if samples.setdefault(stem, {}).setdefault(kind, file) is not file:
            skipped["file's name differs from another's only in the case of its ending"] += 1

    for file in files:
        if file.size > MOST_FILE_BYTES:
            skipped[f"file is larger than {MOST_FILE_BYTES >> 30} GiB"] += 1
        else:
            add(*reading.split(file.name), file)
    for stem in sorted((stem for stem in samples if "." in stem), key=len, reverse=True):
        members = samples[stem]
        photos = [file for kind, file in members.items() if _is_photo_kind(kind)]
        has_caption = len(members) > len(photos) or any(listed.get(photo.name) for photo in photos)
        if (photos and has_caption) or any(kind in members for _, kind in reading.arrays):
            continue
        if parent := next((shorter for shorter in _shorter_stems(stem) if shorter in samples), None):
            for kind, file in samples.pop(stem).items():
                add(parent, f"{stem[len(parent) + 1 :].lower()}.{kind}", file)
    return samples


def _shorter_stems(stem: str) -> Iterator[str]:
    """Without its last dotted words, one after another. A number is part of the name."""
    for _ in range(8):
        stem, dot, word = stem.rpartition(".")
        if not (dot and word[:1].isalpha()) or "/" in word:
            return
        yield stem


def _is_photo_kind(kind: str) -> bool:
    return kind.rpartition(".")[2] in _PHOTO_RANKS


def _photo_kinds(members: Members, reading: Reading, listed: Listed) -> list[str]:
    kinds = [k for k in members if _is_photo_kind(k) and (reading.image in (None, k) or members[k].name in listed)]
    return kinds if len(kinds) < 2 else sorted(kinds, key=lambda k: ("." in k, _PHOTO_RANKS[k.rpartition(".")[2]], k))
