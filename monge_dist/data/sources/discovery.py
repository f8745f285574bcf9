"""From what the user typed as INPUT to units."""

from collections.abc import Iterator, Sequence
from functools import partial

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import FieldNames
from monge_dist.data.ownership import RECORDS_NAME
from monge_dist.data.photos import is_photo
from monge_dist.data.shard_folder import holds_shards
from monge_dist.data.sources.caption_tables import TABLE_EXTENSIONS
from monge_dist.data.sources.embedding_folders import embedding_units
from monge_dist.data.sources.parquet import holds_photos, parquet_chunks
from monge_dist.data.sources.photo_files import units_with_caption_files, units_with_caption_table
from monge_dist.data.sources.tars import TAR_EXTENSIONS, tar_chunks
from monge_dist.data.sources.unit import Unit, passing_over, stamp
from monge_dist.data.storage import Location, expand

_TABLE_NAMES = [stem + extension for stem in ("metadata", "captions") for extension in TABLE_EXTENSIONS]


def find_units(patterns: Sequence[str], names: FieldNames, caption_table: str | None = None) -> list[Unit]:
    units: list[Unit] = []
    for location in expand(patterns):
        if caption_table:
            if location.is_file():
                raise MongeError(f"a caption table goes with a folder of images, and {location} is a file")
            found = list(units_with_caption_table(location, Location.of(caption_table)))
        elif location.is_file():
            found = list(_file_units(location, location.info(), names, is_named=True))
        else:
            found = list(_folder_units(location, location, names))
        if not found:
            raise MongeError(f"{location} holds no tars, images, Parquet files with images, or img_emb folder")
        units += found
    return list({unit.identity: unit for unit in units}.values())


def _file_units(file: Location, info: dict, names: FieldNames, is_named: bool) -> Iterator[Unit]:
    if file.suffix == ".parquet":
        if holds_photos(file):
            yield Unit(f"{file} {stamp(info)}", partial(parquet_chunks, file))
    elif is_named or file.name.lower().endswith(TAR_EXTENSIONS):
        yield Unit(f"{file} {stamp(info)}", partial(tar_chunks, file, names))


def _folder_units(root: Location, folder: Location, names: FieldNames) -> Iterator[Unit]:
    entries = {name: info for name, info in sorted(folder.entries().items()) if not name.startswith((".", "__MACOSX"))}
    files = {name: info for name, info in entries.items() if info["type"] != "directory"}
    if {"img_emb", "text_emb"} & entries.keys():
        yield from embedding_units(folder)
        return
    if holds_shards(folder, files):
        return
    archives = [unit for name, info in files.items() for unit in _file_units(folder / name, info, names, False)]
    folders = sorted(entries.keys() - files.keys())
    if archives:  # what lies beside them is often their own content, unpacked
        yield from archives
        # An empty folder or a shard set may be this build's own --out.
        below = {folder / name: (folder / name).sizes().keys() - {RECORDS_NAME} for name in folders}
        filled = [place for place, found in below.items() if found and not holds_shards(place, found)]
        if others := sum(map(is_photo, files)) + len(filled):
            yield passing_over(f"folders or images beside the archives in {folder.name}; name them as INPUT", others)
    elif tables := [name for name in files if name.lower() in _TABLE_NAMES]:
        yield from units_with_caption_table(folder, folder / tables[0])
    else:
        yield from units_with_caption_files(root, folder, files)
        for name in folders:
            yield from _folder_units(root, folder / name, names)
