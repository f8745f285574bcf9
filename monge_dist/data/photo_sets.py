"""The user's photos as files: found, read and written under their own names."""

import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from monge_dist.config.errors import MongeError
from monge_dist.data.photos import BadPhoto, is_photo, open_photo
from monge_dist.data.storage import Location, expand

OutputCheck = Callable[[Sequence[Location]], None]
"""Refuses files that must not be written."""

_MARK = "made by monge-dist apply"
_XMP = {"xmp": f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{_MARK}"/>'.encode()}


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


def destinations(names: Sequence[str], out: str, check: OutputCheck) -> list[Location]:
    """The user names the folder and not its files, so only earlier results are written over."""
    if (folder := Location.of(out)).is_file():
        raise MongeError(f"{folder} is a file; --out must name a folder")
    files = [folder / name for name in names]
    if len(set(files)) < len(files):
        raise MongeError(f"two images would both be written as {max(names, key=names.count)}; rename one")
    if not folder.exists():
        return files
    check(files)
    if foreign := next((file for file in files if file.exists() and _MARK.encode() not in file.read()), None):
        raise MongeError(
            f"--out would overwrite {foreign}, and nothing shows that `apply` wrote it; choose another folder"
        )
    return files


def write_photo(image: Image.Image, file: Location, **options: Any) -> None:
    """It carries a mark, where a record beside it would trouble the programs that read folders of images."""
    kind = Image.registered_extensions()[file.suffix]
    settings: dict[str, Any] = {"quality": 95} if kind in ("JPEG", "WEBP", "AVIF") else {"compress_level": 1}
    (text := PngInfo()).add_text("Comment", _MARK)
    marks: dict[str, dict[str, Any]] = {
        "PNG": {"pnginfo": text},
        "TIFF": {"software": _MARK},
        "WEBP": _XMP,
        "AVIF": _XMP,
    }
    settings |= marks.get(kind, {"comment": _MARK})
    with file.writing() as stream:
        (image.convert("RGB") if kind == "JPEG" else image).save(stream, kind, **settings, **options)
