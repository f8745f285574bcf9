"""Small copies of the held-out photos, kept in the shards as base64 JPEG for reports."""

import base64
import io

from PIL import Image, ImageOps

LONGEST_SIDE = 128


def to_thumbnail(image: Image.Image) -> str:
    if max(image.size) > LONGEST_SIDE:
        image = ImageOps.contain(image, (LONGEST_SIDE, LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()


def from_thumbnail(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["JPEG"])
