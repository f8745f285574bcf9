"""A colour map on photos of any size, through a lookup table."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.config.ranks import usable_cores
from monge_dist.data.photo_sets import OutputCheck, destinations, find_photos, read_photo, write_photo
from monge_dist.data.storage import Location

_COLOUR_BITS, _ALPHA_BITS = np.uint32(0x00FFFFFF), np.uint32(0xFF000000)  # of RGBA, as a little-endian word
_PIXELS_AT_ONCE = 2**20
_COLOURS_AT_ONCE = 1024


class ColourTable:
    """The map's value at each 8-bit colour, computed when a photo first shows it. Threads may share a table.

    Interpolating on a grid will not do: real maps bend too sharply, even for 65³ points.
    """

    def __init__(self, transport: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._transport, self._device = transport, device
        self._entries = np.zeros(256**3, "<u4")  # opaque once computed, so that black is not zero

    def relit(self, photo: Image.Image) -> Image.Image:
        mode, layout = ("RGBA", "RGBA") if photo.has_transparency_data else ("RGB", "RGBX")
        result = photo.convert(mode)
        pixels = np.frombuffer(result.tobytes("raw", layout), "<u4").copy()
        for start in range(0, len(pixels), _PIXELS_AT_ONCE):
            piece = pixels[start : start + _PIXELS_AT_ONCE]
            piece[:] = (self._look_up(piece & _COLOUR_BITS) & _COLOUR_BITS) | (piece & _ALPHA_BITS)
        result.frombytes(pixels.tobytes(), "raw", layout)
        return result

    def _look_up(self, colours: np.ndarray) -> np.ndarray:
        # With counts NumPy sorts, which here is much faster than its hashing.
        missing, _ = np.unique(colours[self._entries.take(colours) == 0], return_counts=True)
        for start in range(0, len(missing), _COLOURS_AT_ONCE):
            # Batches are of one size, or a colour's rounding would depend on which photos came before.
            batch = np.resize(missing[start : start + _COLOURS_AT_ONCE], _COLOURS_AT_ONCE)
            self._entries[batch] = self._mapped(batch)
        return self._entries.take(colours)

    @torch.no_grad()
    def _mapped(self, colours: np.ndarray) -> np.ndarray:
        levels = colours.astype("<u4").view(np.uint8).reshape(-1, 4)
        mapped = self._transport(torch.from_numpy(levels[:, :3]).to(self._device) / 255)
        levels[:, :3] = (255 * mapped.clamp(0, 1)).round().byte().cpu().numpy()
        return levels.view("<u4").ravel() | _ALPHA_BITS


def apply(transport: TransportMap, source: str, out: str, __: None, check: OutputCheck) -> str:
    photos = find_photos([source])
    files = destinations(list(photos), out, check)
    table = ColourTable(transport, transport.device)

    def convert(origin: Location, file: Location) -> None:
        # The pixels stay where they are, with their orientation tag, so that labels made for the photo still fit.
        photo = read_photo(origin, upright=False)
        profile = photo.info.get("icc_profile") if photo.mode.startswith("RGB") else None
        write_photo(table.relit(photo), file, exif=photo.getexif(), icc_profile=profile)

    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        return f"{len(list(pool.map(convert, photos.values(), files)))} photos"
