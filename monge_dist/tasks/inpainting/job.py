"""The networks, streams and judge of an inpainting run."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.recipe import InpaintingRecipe
from monge_dist.core.hashing import uniform
from monge_dist.core.layout import HostArrays
from monge_dist.core.protocols import Stream, Task, Verdict
from monge_dist.core.ragged import Rows, row_count
from monge_dist.data.batches import transfer
from monge_dist.data.manifest import PartName
from monge_dist.data.masks import Masks, mask_maker
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import BatchShare, BlockStream
from monge_dist.evaluation.diagnosis import Diagnosis
from monge_dist.networks.building import MapDescription
from monge_dist.networks.images import ImagePotential, Inpainter
from monge_dist.objectives.inpainting import Masked, inpainting_phases, mean_square
from monge_dist.tasks.job import Job

_SCORED_IMAGES = 256
_AT_ONCE = 64
_WORST_PSNR = 3  # a fill of plain grey has at least 6 dB
_LEEWAY_DECIBELS = 4  # a perfectly real fill has twice the squared error of the best blurry one, which is 3 dB


def _with_masks(rows: Rows, shape: tuple[int, ...], masks: Masks) -> HostArrays:
    keys = np.asarray(rows.get("position", np.arange(row_count(rows))))
    return {"pixels": np.asarray(rows["pixels"]).reshape(-1, *shape), "known": masks(keys)}


def _masked(tensors: dict[str, Tensor]) -> Masked:
    return tensors["pixels"] / 127.5 - 1, tensors["known"].float()


def masked_images(rows: Rows, shape: tuple[int, ...], masks: Masks, device: torch.device) -> Masked:
    return _masked(*transfer([_with_masks(rows, shape, masks)], device))


def sample_of(part: PartName, count: int, recipe: InpaintingRecipe, shards: ShardSet, device: torch.device) -> Masked:
    """The same images and masks, whatever the run's seed."""
    assert shards.manifest.pixels
    masks = mask_maker(recipe.data, shards.manifest.pixels[1], 0)
    return masked_images(shards.part(part, ["pixels"]).scattered_sample(count), shards.manifest.pixels, masks, device)


@torch.no_grad()
def fill(transport: nn.Module, images: Tensor, known: Tensor) -> Tensor:
    return torch.cat(list(map(transport, images.split(_AT_ONCE), known.split(_AT_ONCE))))


def hole_psnr(filled: Tensor, images: Tensor, known: Tensor) -> float:
    """Of all the holes' pixels together. Pixels span a range of 2."""
    return 10 * float((4 * (1 - known).mean() / mean_square(filled, images, 1 - known).mean().clamp(min=1e-12)).log10())


def build_job(recipe: InpaintingRecipe, shards: ShardSet, share: BatchShare, device: torch.device) -> Job:
    shape, seed = shards.manifest.pixels, recipe.train.seed
    assert shape
    transport, potential = Inpainter(recipe.map, shape[0]), ImagePotential(recipe.potential, *shape[:2])

    def stream(part: PartName, number: int) -> Stream:
        salt = 4 * seed + 2 * number + 1
        masks = mask_maker(recipe.data, shape[1], salt)

        def prepare(rows: Rows) -> HostArrays:
            return _with_masks(rows | {"pixels": _varied(rows, shape, recipe, salt + 1)}, shape, masks)

        def finish(tensors: dict[str, Tensor]) -> Masked:
            images, known = _masked(tensors)
            return images * known if part == "source" else images, known

        blocks = shards.part(part, ["pixels"])
        return BlockStream(blocks, share, (seed, number), recipe.data.mix_blocks, prepare, finish)

    @cache
    def sample(part: PartName) -> Masked:
        return sample_of(part, _SCORED_IMAGES, recipe, shards, device)

    def psnr(network: nn.Module, part: PartName) -> float:
        return hole_psnr(fill(network, *sample(part)), *sample(part))

    def judge(networks: nn.ModuleDict) -> Verdict:
        found = psnr(networks["map"], "target")
        fault = None if found > _WORST_PSNR else f"the fills have left the images ({found:.2g} dB)"
        return Verdict(-found, fault, leeway=_LEEWAY_DECIBELS)

    def diagnose(networks: nn.ModuleDict) -> Diagnosis:
        return Diagnosis({}, ["The masked cost does not decide the map, so there is no error estimate."])

    streams = {"source": stream("source", 0), "target": stream("target", 1)}
    task = Task(
        {"map": transport, "potential": potential},
        inpainting_phases(transport, potential, (streams["source"], streams["target"]), recipe),
        streams,
        {"scores": lambda network: {"hole_psnr": psnr(network, "test")}} if shards.manifest.parts["test"].rows else {},
        judge,
        shards.skip_budget,
    )
    width = shards.manifest.widths["pixels"]
    description = MapDescription(
        task="inpainting", network=recipe.map, source_width=width, target_width=width, on_sphere=False, shape=shape
    )
    return Job(task, description, diagnose)


def _varied(rows: Rows, shape: tuple[int, int, int], recipe: InpaintingRecipe, salt: int) -> np.ndarray:
    """Mirrored and shifted at random, with the edges repeated."""
    pixels, most = np.asarray(rows["pixels"]).reshape(-1, *shape), recipe.data.shift
    mirror, *shifts = uniform(np.asarray(rows["position"]), salt, 3)
    down, across = (
        (np.arange(shape[1]) + (s * (2 * most + 1)).astype(int)[:, None] - most).clip(0, shape[1] - 1) for s in shifts
    )
    across = np.where((mirror[:, None] < 0.5) & recipe.data.mirror, across[:, ::-1], across)
    return np.take_along_axis(np.take_along_axis(pixels, down[:, None, :, None], 2), across[:, None, None, :], 3)
