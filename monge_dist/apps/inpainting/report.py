"""The fills of held-out images, beside the mean image's and classical inpainting's."""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from skimage.restoration import inpaint_biharmonic
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.apps.inpainting.images import MaskedImages, fill, hole_psnr
from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import InpaintingRecipe
from monge_dist.data.shard_reader import ShardSet
from monge_dist.engines.world import World
from monge_dist.metrics.estimates import Estimate
from monge_dist.metrics.image_metrics import ImageScorer, default_image_count
from monge_dist.metrics.pictures import picture_grid
from monge_dist.metrics.report import Report
from monge_dist.nn.images import composite

_SCORED_PIXELS = 2**21
_MEAN_IMAGES = 2000
_GRID_ROWS = 10


def report(recipe: InpaintingRecipe, shards: ShardSet, transport: TransportMap, world: World) -> Report:
    if shards.manifest.parts["test"].rows < 2:
        raise MongeError(f"{shards} has no held-out images; train a new run on shards built with --held-out or --test")
    count = default_image_count(recipe.evaluate, world.device)
    stored = MaskedImages(shards, "target", recipe.data)
    images, known = stored.sample_of("test", max(count, _SCORED_PIXELS // stored.dim), world.device)
    found, fills = Report("Inpainting"), {}
    with found.attempt("mean_image"):
        mean = stored.sample_of("target", _MEAN_IMAGES, world.device)[0].mean(dim=0)
        fills["mean_image"] = composite(images, known, mean)
    with found.attempt("biharmonic"):
        fills["biharmonic"] = torch.stack(list(map(_biharmonic, images, known)))
    fills["ours"] = fill(transport, images, known)
    found.scores = {name: {"hole_psnr": Estimate(hole_psnr(filled, images, known))} for name, filled in fills.items()}
    if count > 1:
        with found.attempt("image metrics"):
            scorer = ImageScorer(recipe.evaluate, world.device)
            real = scorer.features(as_pictures(images[:count]))
            for name, filled in fills.items():
                found.scores[name] |= scorer.scores(scorer.features(as_pictures(filled[:count])), real)
            found.not_computed.update(scorer.missing)
    found.draw(
        "grid",
        "Held-out images, drawn at random.",
        lambda: _grid({"masked": images * known} | fills | {"real": images}),
    )
    found.facts.update(images_for_psnr=len(images), images_for_distances=min(count, len(images)))
    return found


def as_pictures(images: Tensor) -> Iterator[Image.Image]:
    levels = ((images.clamp(-1, 1) + 1) * 127.5).round().byte().expand(-1, 3, -1, -1)
    return map(Image.fromarray, levels.permute(0, 2, 3, 1).cpu().numpy())


def _grid(shown: dict[str, Tensor]) -> Image.Image:
    columns = {name: list(as_pictures(images[:_GRID_ROWS])) for name, images in shown.items()}
    return picture_grid([""] * len(columns["real"]), columns, "")


def _biharmonic(image: Tensor, known: Tensor) -> Tensor:
    filled = inpaint_biharmonic((image * known).cpu().numpy(), known[0].cpu().numpy() == 0, channel_axis=0)
    return torch.from_numpy(np.asarray(filled)).to(image)
