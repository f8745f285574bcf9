"""Captioned photos from tars in img2dataset's layout."""

import io
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from braceexpand import braceexpand
from PIL import Image, ImageOps
from webdataset.tariterators import group_by_keys, tar_file_expander

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp")
TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class Sample:
    key: str
    caption: str | None
    image: bytes | None


def find_tars(inputs: Sequence[str]) -> list[Location]:
    """Each input is a tar, a folder of tars, a glob or a brace pattern."""
    tars = []
    try:
        urls = [url for pattern in inputs for url in braceexpand(pattern, escape=False)]
    except ValueError as error:
        raise MongeError(f"a pattern in INPUT has unbalanced braces: {error}") from error
    for url in urls:
        location = Location.of(url)
        if location.fs.isdir(location.path):
            found = [location / name for name in sorted(location.sizes()) if name.lower().endswith(TAR_EXTENSIONS)]
        elif location.exists():
            found = [location]
        elif not (found := [Location(location.fs, path) for path in sorted(location.fs.glob(location.path))]):
            raise MongeError(f"{location} does not exist")
        if not found:
            raise MongeError(f"{location} holds no tar files")
        tars += found
    return list(dict.fromkeys(tars))


def read_samples(tars: Sequence[Location], skipped: Counter[str]) -> Iterator[Sample]:
    """Every sample with a caption or an image. What is left out is counted in `skipped`, by cause."""
    for tar in tars:
        for fields in _read_tar(tar):
            image = next((fields[extension] for extension in IMAGE_EXTENSIONS if extension in fields), None)
            try:
                caption = fields.get("txt", b"").decode("utf-8-sig").strip() or None
            except UnicodeDecodeError:
                skipped["caption is not UTF-8"] += 1
                caption = None
            if caption is None and image is None:
                skipped["neither image nor caption"] += 1
            else:
                yield Sample(fields["__key__"], caption, image)


def _read_tar(tar: Location) -> Iterator[dict]:
    try:
        with tar.open() as file:
            yield from group_by_keys(tar_file_expander([{"url": str(tar), "stream": file}]))
    except (tarfile.TarError, ValueError, EOFError, zlib.error) as error:
        cause = str(error.args[0]).partition(" @ ")[0].splitlines()[0]
        raise MongeError(f"{tar} is not a readable tar: {cause}") from error
    # A tar that is cut between two members reads without an error, but lacks the closing zero blocks.
    if tar.suffix == ".tar" and any(tar.read(-2 * tarfile.BLOCKSIZE)):
        raise MongeError(f"{tar} is cut short: it has no end-of-archive mark")


def decode_photo(content: bytes) -> Image.Image | None:
    """The photo upright, in RGB and on white where it is transparent; None if it is broken or too large."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
