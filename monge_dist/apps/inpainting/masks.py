"""Which pixels of an image are known. A mask is a function of the sample's position in its stream."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import PixelDataSpec
from monge_dist.core.hashing import uniform
from monge_dist.data.photo_sets import find_photos, read_photo
from monge_dist.data.storage import Location

Masks = Callable[[np.ndarray], np.ndarray]
"""From keys [rows] to masks [rows, 1, side, side], which are True on the known pixels."""


def read_hole(file: Location) -> np.ndarray:
    """True where the mask is white. In one with transparency and no white strokes, the transparent part is the hole."""
    levels, alpha = np.moveaxis(np.asarray(read_photo(file).convert("RGBA").convert("LA")), 2, 0)
    white, opaque = levels > (0 if levels.max() == 1 else 127), alpha >= 128
    return white & opaque if opaque.all() or (opaque.any() and white[opaque].all()) else ~opaque


def known_at(hole: np.ndarray, side: int) -> np.ndarray:
    """At another size. A pixel that covers any of the hole is not known."""
    return np.asarray(Image.fromarray(hole.astype(np.float32)).resize((side, side), Image.Resampling.BOX)) == 0


def read_masks(url: str, side: int) -> np.ndarray:
    masks = {file: known_at(read_hole(file), side) for file in find_photos([url]).values()}
    for file, known in masks.items():
        if known.all() or not known.any():
            raise MongeError(f"the mask {file} must have a hole, in white, and known pixels, in black")
    return np.stack(list(masks.values()))[:, None]


def mask_maker(spec: PixelDataSpec, side: int, salt: int) -> Masks:
    if spec.mask_files:
        given = read_masks(spec.mask_files, side)
        return lambda keys: given[(uniform(keys, salt, 1)[0] * len(given)).astype(int) % len(given)]
    hole = min(side - 1, max(1, round(spec.hole * side)))

    def squares(keys: np.ndarray) -> np.ndarray:
        places = uniform(keys, salt, 2) if spec.masks == "random" else np.full((2, len(keys)), 0.5)
        offsets = np.arange(side) - (places * (side - hole + 1)).astype(int)[..., None]
        rows, columns = (offsets >= 0) & (offsets < hole)
        return ~(rows[:, None, :, None] & columns[:, None, None, :])

    return squares
