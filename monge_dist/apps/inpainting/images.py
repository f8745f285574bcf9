"""Stored images as a distribution of pairs: the pixels, and which of them are known."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist import ShardDistribution
from monge_dist.apps.inpainting.masks import mask_maker
from monge_dist.config.specs import PixelDataSpec
from monge_dist.core.hashing import uniform
from monge_dist.core.layout import HostArrays
from monge_dist.core.ragged import Rows, row_count
from monge_dist.data.manifest import PartName
from monge_dist.data.shard_reader import ShardSet
from monge_dist.nn.fine_detail import detail_of, shifted

_AT_ONCE = 64
_SLACK, _CELL = 2, 4  # in pixels; a window is three cells across

Masked = tuple[Tensor, Tensor]
"""Images between −1 and 1, and masks that are 1 on the known pixels."""


class MaskedImages(ShardDistribution):
    """In a stream they are mirrored and shifted at random. Elsewhere they are the same whatever the run's seed."""

    holds_vectors = False

    def __init__(self, shards: ShardSet, part: PartName, spec: PixelDataSpec, seed: int = 0) -> None:
        super().__init__(shards, part)
        assert shards.manifest.pixels
        self.spec, self.shape, self.salt = spec, shards.manifest.pixels, 4 * seed + 2 * (part == "target") + 1
        self.drawn_masks, self.fixed_masks = (mask_maker(spec, self.shape[1], salt) for salt in (self.salt, 0))

    def lay_out(self, rows: Rows) -> HostArrays:
        pixels = np.asarray(rows["pixels"]).reshape(-1, *self.shape)
        if "position" not in rows:
            return {"pixels": pixels, "known": self.fixed_masks(np.arange(row_count(rows)))}
        keys = np.asarray(rows["position"])
        return {"pixels": self._varied(pixels, keys), "known": self.drawn_masks(keys)}

    def assembler(self, device: torch.device) -> Callable[[dict[str, Tensor]], Masked]:
        return lambda tensors: (tensors["pixels"] / 127.5 - 1, tensors["known"].float())

    def sample_of(self, part: PartName, count: int, device: torch.device) -> Any:
        return self.points(self.set.part(part, ["pixels"]).scattered_sample(count), device)

    def _varied(self, pixels: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """With the edges repeated."""
        (mirror, *shifts), most, side = uniform(keys, self.salt + 1, 3), self.spec.shift, self.shape[1]
        down, across = (
            (np.arange(side) + (s * (2 * most + 1)).astype(int)[:, None] - most).clip(0, side - 1) for s in shifts
        )
        across = np.where((mirror[:, None] < 0.5) & self.spec.mirror, across[:, ::-1], across)
        return np.take_along_axis(np.take_along_axis(pixels, down[:, None, :, None], 2), across[:, None, None, :], 3)


def mean_square(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    return ((a - b) * mask).square().mean(dim=(1, 2, 3))


def detail_error(filled: Tensor, images: Tensor) -> Tensor:
    """At each window's best shift. Pixel by pixel, a blur would beat an eye that is slightly off."""
    errors = (detail_of(filled)[:, :, None] - shifted(detail_of(images), _SLACK, _SLACK)).abs().mean(dim=1)
    cells = functional.avg_pool2d(errors, _CELL, ceil_mode=True)
    return functional.avg_pool2d(cells, 3, 1, 1).amin(dim=1).mean(dim=(1, 2))


@torch.no_grad()
def fill(transport: nn.Module, images: Tensor, known: Tensor) -> Tensor:
    return torch.cat(list(map(transport, images.split(_AT_ONCE), known.split(_AT_ONCE))))


def hole_psnr(filled: Tensor, images: Tensor, known: Tensor) -> float:
    """Of all the holes' pixels together. Pixels span a range of 2."""
    return 10 * float((4 * (1 - known).mean() / mean_square(filled, images, 1 - known).mean().clamp(min=1e-12)).log10())
