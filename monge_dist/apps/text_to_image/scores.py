"""Scores and pictures of the held-out pairs, for the training curves."""

from functools import cache
from typing import Any

import torch
from torch import nn

from monge_dist.apps.text_to_image.showing import Gallery
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.protocols import Score
from monge_dist.core.ragged import Rows, take
from monge_dist.data.batches import to_tensor
from monge_dist.engines.world import World
from monge_dist.metrics.estimates import values_of
from monge_dist.metrics.paired import PairedScorer

_SCORED_PAIRS = 2_000
_GRID_ROWS = 4


def held_out_scores(recipe: TextToImageRecipe, texts: Any, device: torch.device) -> dict[str, Score]:
    shards, reader, test = texts.set, texts.reader(device), texts.set.manifest.parts["test"]
    shown = [field for field in ("caption", "thumbnail") if field in test.fields]

    @cache
    def held_out() -> tuple[Rows, PairedScorer]:
        pairs = shards.part("test", [*reader.fields, "image", *shown]).scattered_sample(_SCORED_PAIRS)
        return pairs, PairedScorer(to_tensor(pairs["image"], device))

    @cache
    def gallery() -> Gallery:
        return Gallery(recipe, shards, held_out()[0], World(device))

    def numbers(transport: nn.Module) -> dict[str, Any]:
        pairs, scorer = held_out()
        return dict(values_of(scorer(reader.map(transport, [pairs]))))

    def pictures(transport: nn.Module) -> dict[str, Any]:
        outputs = {"ours": reader.map(transport, [take(held_out()[0], slice(max(_GRID_ROWS, recipe.log.images)))])}
        scores = gallery().scores(outputs, recipe.log.images)[0].get("ours", {})
        return {"grid": gallery().grid(outputs, _GRID_ROWS), **values_of(scores)}

    has_pictures = recipe.log.pictures and (recipe.decoder.name or "thumbnail" in shown)
    return {"scores": numbers} | ({"pictures": pictures} if has_pictures else {}) if test.rows > 1 else {}
