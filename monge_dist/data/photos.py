"""Photos as people have them, and the small copies of held-out ones that shards keep for reports."""

import base64
import io
import posixpath
import warnings

import numpy as np
from PIL import Image, ImageOps

PHOTO_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "jfif", "avif", "heic")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
THUMBNAIL_SIDE = 128
_MOST_PIXELS_IN_FULL = 2**24
_MOST_ELONGATION = 8

warnings.filterwarnings("ignore", module="PIL")  # of large photos and odd EXIF data, which web data is full of


class BadPhoto(Exception):
    """Its message is the cause."""


def is_photo(name: str) -> bool:
    is_hidden = posixpath.basename(name).startswith(".")
    return posixpath.splitext(name)[1][1:].lower() in PHOTO_EXTENSIONS and not is_hidden


def open_photo(content: bytes, may_shrink: bool = False, upright: bool = True) -> Image.Image:
    """With 8 bits a channel."""
    try:
        # Pillow would hand an EPS file to Ghostscript, whatever its name.
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if may_shrink and image.width * image.height > _MOST_PIXELS_IN_FULL:
            image.draft(None, (1024, 1024))
        image.load()
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise BadPhoto("image has too many pixels") from error
    except Exception as error:  # Pillow's readers raise all sorts on damaged files
        raise BadPhoto("image cannot be decoded") from error
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode.startswith("I") else image


def on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_photo(content: bytes) -> Image.Image:
    """For a model that looks at the central square."""
    image = open_photo(content, may_shrink=True)
    # Scaled to the model's size, a banner of one pixel's height would fill the memory.
    width, height = (min(side, _MOST_ELONGATION * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return on_white(image.crop((left, top, left + width, top + height)))


def shrunk(image: Image.Image) -> Image.Image:
    return ImageOps.contain(image, (THUMBNAIL_SIDE,) * 2) if max(image.size) > THUMBNAIL_SIDE else image


def to_thumbnail(image: Image.Image) -> str:
    buffer = io.BytesIO()
    shrunk(image).save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()


def from_thumbnail(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["JPEG"])
