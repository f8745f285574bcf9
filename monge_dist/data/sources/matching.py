"""Which photo a table's row means. A name is only looked up among files that were listed, and never opened."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from monge_dist.config.errors import MongeError
from monge_dist.data.photos import is_photo
from monge_dist.data.sources.caption_tables import CaptionFile
from monge_dist.data.sources.caption_text import NoCaptionTable, is_url, listing
from monge_dist.data.sources.unit import Tally


def match_captions(tables: Iterable[CaptionFile], paths: Sequence[str], skipped: Tally) -> list[list[str]]:
    """The captions of each photo. A path starts with the name of the folder that was searched."""
    index, captions = _Index(paths), [list[str]() for _ in paths]
    for table in tables:
        matches, missing, counts = 0, list[str](), Tally()
        for name, texts in table.rows(needs_names=True):
            if len(found := index.find(name)) > 1:
                first, second = sorted(paths[n] for n in found)[:2]
                raise MongeError(f"{table.origin}: {name!r} may be {first!r} or {second!r}; write it out like that")
            if not found:
                missing += [name] * (len(missing) < 2)
                counts["the caption table names an image that is not there"] += 1
                continue
            matches += 1
            captions[found[0]] += texts
            counts["the caption table's row has no caption"] += not texts
        if not matches:
            advice = "URLs are not fetched; " * any(map(is_url, missing))
            raise NoCaptionTable(
                f"no row of {table.origin} names an image: it has {listing(missing)}, and the images are such as "
                f"{listing(paths[:2])}; {advice}name the right column with --field image=NAME, "
                "or give the file as --captions with --unpaired"
            )
        skipped.update(counts)
    return captions


class _Index:
    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.by_ending: dict[str, list[int]] = defaultdict(list)
        self.by_number: dict[str, list[int]] = defaultdict(list)
        for number, path in enumerate(paths):
            parts = _folded(path).rpartition(".")[0].split("/")
            for start in range(len(parts)):
                self.by_ending["/".join(parts[start:])].append(number)
            if parts[-1].isdigit():
                self.by_number[parts[-1].lstrip("0")].append(number)

    def find(self, name: str) -> list[int]:
        """A table may give a bare name, a path from any folder on the way, or a number without its zeros."""
        path = posixpath.normpath(re.sub(r"#\d+$", "", name).replace("\\", "/"))
        stem, extension = posixpath.splitext(_folded(path)) if is_photo(path) else (_folded(path), "")
        found = self.by_ending.get(stem) or (self.by_number.get(stem.lstrip("0"), []) if stem.isdigit() else [])
        parts = stem.split("/")
        for start in range(max(1, len(parts) - 32), 0 if found else len(parts) - 1):  # from further up
            ending = "/".join(parts[start:])
            found = found or [
                n for n in self.by_ending.get(ending, ()) if self.paths[n].count("/") == ending.count("/")
            ]
        found = [n for n in found if self.paths[n].casefold().endswith(extension)]
        if len(found) > 1:
            below = ((n, self.paths[n].partition("/")[2]) for n in found)
            found = [n for n, own in below if path in (own, own.rpartition(".")[0], self.paths[n])] or found
        return found


def _folded(path: str) -> str:
    """macOS spells accented letters in file names another way."""
    return unicodedata.normalize("NFC", path).casefold()
