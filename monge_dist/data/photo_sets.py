"""The user's photos as files: found, read and written under their own names."""

import posixpath
from collections.abc import Sequence
from typing import Any

from PIL import Image

from monge_dist.config.errors import MongeError
from monge_dist.data.photos import BadPhoto, is_photo, open_photo
from monge_dist.data.storage import Location, expand


def find_photos(patterns: Sequence[str]) -> dict[str, Location]:
    """By their path below the folder that was named."""
    found: dict[str, Location] = {}
    for place in expand(patterns):
        root, files = (place.parent, [place]) if place.is_file() else (place, list(place.files_below()))
        for file in (file for file in files if is_photo(file.name)):
            name = posixpath.relpath(file.path, root.path)
            while found.setdefault(name, file) != file:  # the same name in two folders
                root = root.parent
                name = posixpath.relpath(file.path, root.path)
    if not found:
        raise MongeError(f"there are no images in {', '.join(patterns)}")
    return found


def read_photo(file: Location, upright: bool = True) -> Image.Image:
    try:
        return open_photo(file.read(), upright=upright)
    except BadPhoto as fault:
        raise MongeError(f"{file}: {fault}") from fault


def destinations(names: Sequence[str], sources: Sequence[Location], out: str) -> list[Location]:
    """Refuses to write over what is being read, or twice to one file."""
    if (folder := Location.of(out)).is_file():
        raise MongeError(f"{folder} is a file; --out must name a folder")
    files = [folder / name for name in names]
    if clashes := set(map(_real, files)) & set(map(_real, sources)):
        raise MongeError(f"--out would overwrite {min(map(str, clashes))}, which is being read; choose another folder")
    if len(set(files)) < len(files):
        raise MongeError(f"two images would both be written as {max(names, key=names.count)}; rename one")
    return files


def _real(file: Location) -> Location:
    return Location(file.fs, posixpath.realpath(file.path)) if file.is_local else file


def write_photo(image: Image.Image, file: Location, **options: Any) -> None:
    kind = Image.registered_extensions()[file.suffix]
    settings: dict[str, Any] = {"quality": 95} if kind in ("JPEG", "WEBP", "AVIF") else {"compress_level": 1}
    with file.writing() as stream:
        (image.convert("RGB") if kind == "JPEG" else image).save(stream, kind, **settings, **options)
