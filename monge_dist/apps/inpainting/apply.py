"""Fill the holes of the user's images. The results are PNG files, so every known pixel stays exactly as it was."""

import posixpath

import numpy as np
import torch
from PIL import Image

from monge_dist import TransportMap
from monge_dist.apps.inpainting.masks import known_at, read_hole
from monge_dist.config.errors import MongeError
from monge_dist.data.photo_sets import OutputCheck, destinations, find_photos, read_photo, write_photo
from monge_dist.data.storage import Location


@torch.no_grad()
def apply(transport: TransportMap, source: str, out: str, masks: str | None, check: OutputCheck) -> str:
    photos = find_photos([source])
    holes = _masks_of(photos, masks)
    files = destinations([f"{_stem(name)}.png" for name in photos], out, check)
    for origin, mask, file in zip(photos.values(), holes, files, strict=True):
        photo = read_photo(origin)
        if not masks and not photo.has_transparency_data:
            raise MongeError(f"{origin} has no transparent hole; pass --masks")
        hole = read_hole(mask) if masks else np.asarray(photo.convert("RGBA"))[..., 3] < 128
        if hole.shape[::-1] != photo.size:
            raise MongeError(
                f"the mask {mask} is {hole.shape[1]} × {hole.shape[0]}, and {origin} is {photo.width} × {photo.height}"
            )
        write_photo(_filled(transport, transport.description.shape or (), photo, hole), file)
    return f"{len(files)} images"


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _masks_of(photos: dict[str, Location], masks: str | None) -> list[Location]:
    if masks is None or Location.of(masks).is_file():
        return [Location.of(masks or photo) for photo in photos.values()]
    by_stem = {_stem(name).casefold(): file for name, file in find_photos([masks]).items()}
    if lacking := [name for name in photos if _stem(name).casefold() not in by_stem]:
        raise MongeError(f"{masks} has no mask named like {lacking[0]}")
    return [by_stem[_stem(name).casefold()] for name in photos]


def _filled(transport: TransportMap, shape: tuple[int, ...], photo: Image.Image, hole: np.ndarray) -> Image.Image:
    """The fill is made at the size of training, and scaled back."""
    result = photo.convert("RGBA" if photo.has_transparency_data else "L" if photo.mode == "L" else "RGB")
    if not hole.any():
        return result
    (channels, side, _), device = shape, transport.device
    (left, right), (top, bottom) = (_span(hole.max(axis=axis), min(photo.size)) for axis in (0, 1))
    part, hole = (
        photo.crop((left, top, right, bottom)).convert("L" if channels == 1 else "RGB"),
        hole[top:bottom, left:right],
    )
    # A box filter, so that nothing of the hole leaks into a pixel that counts as known.
    small = np.atleast_3d(np.asarray(part.resize((side, side), Image.Resampling.BOX))).transpose(2, 0, 1)
    images, known = torch.tensor(small, device=device) / 127.5 - 1, torch.tensor(known_at(hole, side), device=device)
    levels = ((transport(images[None], known[None, None])[0] + 1) * 127.5).round().byte()
    fill = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy()).resize(part.size, Image.Resampling.BICUBIC)
    result.paste(fill.convert(result.mode), (left, top), Image.fromarray(hole))
    return result


def _span(has_hole: np.ndarray, side: int) -> tuple[int, int]:
    """Of the central square, which is what training saw, moved or stretched to take in the hole."""
    first, last = np.flatnonzero(has_hole)[[0, -1]].tolist()
    start = min(first, max((len(has_hole) - side) // 2, last + 1 - side))
    return start, max(start + side, last + 1)
