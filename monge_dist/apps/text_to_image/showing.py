"""Held-out captions as pictures: a grid of them, and their scores as images."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from monge_dist.apps.text_to_image.pictures import DecodedPictures, picture_source
from monge_dist.config.errors import MongeError, describe
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.ragged import Rows
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.data.batches import to_tensor
from monge_dist.data.photos import from_thumbnail
from monge_dist.data.shard_reader import ShardSet
from monge_dist.engines.world import World
from monge_dist.metrics.estimates import Scores
from monge_dist.metrics.image_metrics import ImageScorer
from monge_dist.metrics.pictures import picture_grid


@contextmanager
def failing_together(world: World) -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that none waits for another in a later exchange."""
    try:
        yield
    except Exception as error:
        world.gather(f"rank {world.rank}: {describe(error)}".encode())
        raise
    if fault := next(filter(None, world.gather(b"")), None):
        raise MongeError(fault.decode())


class Gallery:
    """`pairs` are held-out rows in random order, and each map's `outputs` are of the same rows."""

    def __init__(self, recipe: TextToImageRecipe, shards: ShardSet, pairs: Rows, world: World) -> None:
        self.recipe, self.pairs, self.world = recipe, pairs, world
        self.pictures = picture_source(recipe.decoder, shards, world.device)

    @cached_property
    def scorer(self) -> ImageScorer:
        assert isinstance(self.pictures, DecodedPictures)
        scorer = ImageScorer(self.recipe.evaluate, self.world.device)
        scorer.add_clip(self.pictures.clip)
        return scorer

    def grid(self, outputs: Mapping[str, Tensor], rows: int) -> Image.Image:
        captions = np.asarray(self.pairs.get("caption", self.pairs.get("key", np.full(len(self.pairs["text"]), ""))))
        seeds = [self._seed(row, 0) for row in range(min(rows, len(captions)))]
        columns = {name: list(self.pictures(output[:rows], seeds)) for name, output in outputs.items()}
        if "thumbnail" in self.pairs:
            columns["real image"] = list(map(from_thumbnail, np.asarray(self.pairs["thumbnail"])[:rows]))
        return picture_grid(captions[:rows].tolist(), columns, f"{self.pictures.label} images")

    def scores(self, outputs: Mapping[str, Tensor], count: int) -> tuple[dict[str, Scores], dict[str, str]]:
        """By map, and why any metric was not computed. Every rank must call it, and each decodes its share."""
        if not isinstance(self.pictures, DecodedPictures):
            return {}, {"image metrics": "there is no decoder"}
        if (count := min(count, len(self.pairs["text"]))) < 2:
            return {}, {"image metrics": "evaluate.images is 0"}
        samples = self.recipe.decoder.samples
        own = np.array_split(np.arange(count), self.world.size)[self.world.rank]
        seeds = [self._seed(row, sample) for row in own.tolist() for sample in range(samples)]
        rows = torch.from_numpy(own).repeat_interleave(samples)
        decoded = {name: self._features(self.pictures(output[rows], seeds)) for name, output in outputs.items()}
        real, missing = {}, {}
        if "thumbnail" in self.pairs:
            real = self._features(map(from_thumbnail, np.asarray(self.pairs["thumbnail"])[own]))
        else:
            missing["distances to the real images"] = "the shards hold no photos of the held-out pairs"
        texts = to_tensor(np.asarray(self.pairs["text"])[:count], torch.device("cpu")).repeat_interleave(samples, dim=0)
        scores = {name: self.scorer.scores(found, real, texts) for name, found in decoded.items()}
        return scores, self.scorer.missing | missing

    def _seed(self, row: int, sample: int) -> int:
        return self.recipe.decoder.seed + row * self.recipe.decoder.samples + sample

    def _features(self, images: Iterable[Image.Image]) -> dict[str, Tensor]:
        """Of all ranks' images."""
        with failing_together(self.world):
            features = self.scorer.features(images)
        shares = [
            deserialize("features", share, "a rank") for share in self.world.gather(serialize("features", features))
        ]
        return {name: torch.cat([share[name] for share in shares if share]) for name in shares[0]}
