"""A colour map on photos of any size, through a lookup table."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image, ImageFilter
from torch import Tensor, nn

from monge_dist.config.ranks import usable_cores
from monge_dist.data.photo_sets import destinations, find_photos, read_photo, write_photo
from monge_dist.data.storage import Location
from monge_dist.networks.building import MapDescription

_TABLE_SIDE = 65  # the most that Pillow takes


@torch.no_grad()
def colour_table(transport: Callable[[Tensor], Tensor], device: torch.device) -> ImageFilter.Color3DLUT:
    levels = torch.linspace(0, 1, _TABLE_SIDE, device=device)
    colours = torch.cartesian_prod(levels, levels, levels).flip(1)  # red changes fastest
    mapped = torch.cat([transport(piece) for piece in colours.split(4096)])
    return ImageFilter.Color3DLUT(_TABLE_SIDE, mapped.clamp(0, 1).float().cpu().numpy().ravel())


def relit(photo: Image.Image, table: ImageFilter.Color3DLUT) -> Image.Image:
    return photo.convert("RGBA" if photo.has_transparency_data else "RGB").filter(table)


def apply(transport: nn.Module, _: MapDescription, source: str, out: str, __: None) -> str:
    photos = find_photos([source])
    files = destinations(list(photos), list(photos.values()), out)
    table = colour_table(transport, next(transport.parameters()).device)

    def convert(origin: Location, file: Location) -> None:
        # The pixels stay where they are, with their orientation tag, so that labels made for the photo still fit.
        photo = read_photo(origin, upright=False)
        profile = photo.info.get("icc_profile") if photo.mode.startswith("RGB") else None
        write_photo(relit(photo, table), file, exif=photo.getexif(), icc_profile=profile)

    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        return f"{len(list(pool.map(convert, photos.values(), files)))} photos"
