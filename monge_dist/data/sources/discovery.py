"""From what the user typed as INPUT to units."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from monge_dist.config.errors import MongeError
from monge_dist.data.photos import is_photo
from monge_dist.data.shard_folder import holds_shards
from monge_dist.data.sources.caption_tables import TABLE_EXTENSIONS, CaptionFile
from monge_dist.data.sources.caption_text import NoCaptionTable
from monge_dist.data.sources.embedding_folders import SUBFOLDERS, embedding_units
from monge_dist.data.sources.files import TAR_EXTENSIONS, File, list_folder, list_tar, list_zip
from monge_dist.data.sources.found_tables import may_be_passed_over, tables_among
from monge_dist.data.sources.matching import match_captions
from monge_dist.data.sources.parquet import parquet_chunks, photos_in
from monge_dist.data.sources.sample_units import FileSet, first_kinds, tar_unit
from monge_dist.data.sources.samples import Listed, Reading, count_unread
from monge_dist.data.sources.unit import Tally, Unit, counting, stamp
from monge_dist.data.storage import Location, expand

_OF_IMG2DATASET = re.compile(r"(\d+)(\.parquet|_stats\.json)")


def find_units(
    patterns: Sequence[str], reading: Reading, caption_table: str | None = None, read_elsewhere: Sequence[str] = ()
) -> list[Unit]:
    """Files that are `read_elsewhere` may lie in the input, and are not counted as unread."""
    search, places = _Search(reading, set(map(Location.of, read_elsewhere))), expand(patterns)
    if caption_table:
        units = search.with_tables(places, [Location.of(caption_table)])
    else:
        named = {place for place in places if place.name.lower().endswith(TAR_EXTENSIONS)}
        tars = {(tar.parent, tar.name.partition(".")[0]) for tar in named}
        places = [place for place in places if (place.parent, _described_by(place.name)) not in tars]
        units = [unit for place in places for unit in search.of_input(place)]
    units = list({unit.identity: unit for unit in units}.values())
    return [counting(unit, search.skipped) for unit in units[:1]] + units[1:]


def _described_by(name: str) -> str | None:
    """The tar or folder whose downloads this file of img2dataset's records."""
    return found[1] if (found := _OF_IMG2DATASET.fullmatch(name)) else None


class _Place(NamedTuple):
    """A folder's own files, or an archive's."""

    location: Location
    path: str  # below the folder that was named, with a slash at its end
    files: dict[str, File]
    kind: str = "folder"


@dataclass
class _Search:
    reading: Reading
    read_elsewhere: set[Location]
    skipped: Tally = field(default_factory=Tally)

    def of_input(self, place: Location) -> list[Unit]:
        before = self.skipped.copy()
        info = place.info()
        units = self._of_file(place, info) if info.get("type") == "file" else self._of_folder(place, "", frozenset())
        if not units:
            causes = "".join(f"; {count}: {cause}" for cause, count in (self.skipped - before).most_common(3))
            raise MongeError(f"{place} holds no images, archives, Parquet files with images, or img_emb folder{causes}")
        return units

    def _of_file(self, file: Location, info: dict) -> list[Unit]:
        if file.suffix == ".zip":
            return self._units(_Place(file, "", list_zip(file, self.skipped), "zip"))
        if file.suffix == ".parquet" and photos_in(file, self.reading) == "bytes":
            return [self._parquet_unit(file, stamp(info))]
        if file.suffix == ".parquet":
            return self.with_tables([file.parent], [file], is_picked=True)
        if is_photo(file.name) or file.suffix in (*TABLE_EXTENSIONS, ".json", ".txt", ".npy"):
            raise MongeError(
                f"{file} is no archive; INPUT is the images' folder, a file of captions goes in --captions, "
                "and an array in --text-emb or --image-emb"
            )
        return [tar_unit(file, self.reading, {}, stamp(info))]

    def _of_folder(self, folder: Location, path: str, above: frozenset[str]) -> list[Unit]:
        """Of the first that there is: embeddings, a caption table, tars and Parquet files, loose files, zips."""
        files, folders, above = self._listing(folder, above, own := Tally())
        if {"img_emb", "text_emb"} & set(folders):
            self._pass_over(folder, files, [name for name in folders if name not in (*SUBFOLDERS, "stats")])
            return embedding_units(folder, self.reading, self.skipped)
        tars = [name for name in files if name.lower().endswith(TAR_EXTENSIONS)]
        parquets = {n: photos_in(folder / n, self.reading) for n in files if n.lower().endswith(".parquet")}
        by_path = [name for name, kind in parquets.items() if kind == "paths" and self.reading.wants_captions]
        with_photos = [name for name, kind in parquets.items() if kind == "bytes"]
        for tables in filter(None, [by_path, *([name] for name in tables_among(files, self.reading))]):
            if with_photos or (tars and self._is_captioned(folder / tars[0])):
                break
            if units := self._with_found_tables(folder, path, tables):
                return units
        self.skipped.update(own)
        if tars or with_photos:  # what lies beside them is often their own content, unpacked
            units = [tar_unit(folder / name, self.reading, {}, files.pop(name).stamp) for name in tars]
            units += [self._parquet_unit(folder / name, files.pop(name).stamp) for name in with_photos]
            self._pass_over(folder, files, folders)
            return units
        zips = [files.pop(name).name for name in list(files) if name.lower().endswith(".zip")]
        units = self._units(_Place(folder, path, files))
        units += [unit for name in folders for unit in self._of_folder(folder / name, f"{path}{name}/", above)]
        if units:
            self.skipped["zip lies beside other input; name it as INPUT"] += len(zips)
            return units
        places = (_Place(folder / n, f"{path}{n}/", list_zip(folder / n, self.skipped), "zip") for n in zips)
        return [unit for place in places for unit in self._units(place)]

    def _listing(
        self, folder: Location, above: frozenset[str], skipped: Tally
    ) -> tuple[dict[str, File], list[str], frozenset[str]]:
        """Empty for a shard set, which may be this build's own --out, and where a link leads in a circle."""
        if (real := os.path.realpath(folder.path) if folder.is_local else folder.path) in above:
            return {}, [], above
        files, folders = list_folder(folder, own := Tally())
        if holds_shards(folder, files):
            return {}, [], above
        skipped.update(own)
        for file in self.read_elsewhere:
            if file.parent == folder:
                files.pop(file.name, None)
        parts = {*folders, *(name.partition(".")[0] for name in files if name.lower().endswith(TAR_EXTENSIONS))}
        return {name: file for name, file in files.items() if _described_by(name) not in parts}, folders, above | {real}

    def _pass_over(self, folder: Location, files: dict[str, File], folders: list[str]) -> None:
        filled = [name for name in folders if any(self._listing(folder / name, frozenset(), Tally())[:2])]
        cause = f"folders or images beside the archives or embeddings in {folder.name}; name them as INPUT"
        self.skipped[cause] += sum(map(is_photo, files)) + len(filled)
        for name in files:
            if not is_photo(name):
                count_unread(name, self.skipped)

    def _is_captioned(self, tar: Location) -> bool:
        own = (*self.reading.caption_kinds, *(kind for _, kind in self.reading.arrays))
        return any(kind.endswith(own) for kind in first_kinds(tar, self.reading))

    def _with_found_tables(self, folder: Location, path: str, names: list[str]) -> list[Unit]:
        trial = _Search(self.reading, set(self.read_elsewhere))
        try:
            units = trial.with_tables([folder], [folder / name for name in names], path)
        except NoCaptionTable:
            below = {name for place in trial._below(folder, "") for name in place.files}
            if may_be_passed_over(names[0], below, self.reading):
                return []
            raise
        self.skipped.update(trial.skipped)
        return units

    def with_tables(
        self, roots: Sequence[Location], tables: list[Location], path: str = "", is_picked: bool = False
    ) -> list[Unit]:
        self.read_elsewhere.update(tables)
        places = [(root, place) for root in roots for place in self._with_photos(root)]
        photos = [(root, place, name) for root, place in places for name in place.files if is_photo(name)]
        if not photos:
            advice = "give the images' folder as INPUT, and this file as --captions"
            if tables[0].parent != roots[0]:
                advice = "other input brings its own captions, so leave out --captions"
            raise NoCaptionTable(f"{roots[0]} holds no image files for {tables[0]} to name; {advice}")
        files = [CaptionFile.at(table, self.reading.caption, self.reading.image) for table in tables]
        captions = iter(match_captions(files, [_path_for_tables(*photo) for photo in photos], self.skipped))
        units = []
        for _, place in places:
            listed = {name: next(captions) for name in place.files if is_photo(name)}
            units += self._units(place._replace(path=path + place.path), listed, is_picked)
        return units

    def _with_photos(self, root: Location) -> list[_Place]:
        """Its folders, and where they have no photos, its archives."""
        if root.is_file():
            return [] if root.suffix == ".parquet" or is_photo(root.name) else [self._archive(root, "")]
        places = list(self._below(root, ""))
        if not any(is_photo(name) for place in places for name in place.files):
            for folder in places.copy():
                names = [name for name in folder.files if name.lower().endswith((".zip", *TAR_EXTENSIONS))]
                places += [
                    self._archive(folder.location / folder.files.pop(n).name, f"{folder.path}{n}/") for n in names
                ]
        return places

    def _below(self, folder: Location, path: str, above: frozenset[str] = frozenset()) -> Iterator[_Place]:
        files, folders, above = self._listing(folder, above, self.skipped)
        yield _Place(folder, path, files)
        for name in folders:
            yield from self._below(folder / name, f"{path}{name}/", above)

    def _archive(self, file: Location, path: str) -> _Place:
        if file.suffix == ".zip":
            return _Place(file, path, list_zip(file, self.skipped), "zip")
        names = [name for run, _ in list_tar(file, self.reading.sample_of, Tally()) for name in run]
        return _Place(file, path, {name: File(name, 0, bytes) for name in names}, "tar")

    def _units(self, place: _Place, listed: Listed | None = None, is_picked: bool = False) -> list[Unit]:
        if place.kind == "tar":
            return [tar_unit(place.location, self.reading, listed or {})]
        files = FileSet(place.location, place.path, place.kind == "zip", self.reading, listed or {}, is_picked)
        return list(files.units(place.files, self.skipped))

    def _parquet_unit(self, file: Location, content: str) -> Unit:
        return Unit(f"{file} {content}", partial(parquet_chunks, file, self.reading))


def _path_for_tables(root: Location, place: _Place, name: str) -> str:
    """An archive stands for the folder that it would unpack into."""
    folder = f"{root.name}/{place.path}".rstrip("/")
    if place.kind == "folder":
        return f"{folder}/{name}"
    folder = re.sub(r"(\.tar)?\.\w+$", "", folder, flags=re.IGNORECASE)
    return f"{folder}/{name.removeprefix(folder.rpartition('/')[2] + '/')}"
