"""The networks, streams and judges of a text-to-image run."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.config.specs import CostSpec
from monge_dist.core.costs import cosine, resolve_cost
from monge_dist.core.gaussian import Gaussian, embedding_shrink
from monge_dist.core.layout import HostArrays
from monge_dist.core.points import Points, vectors, with_vectors
from monge_dist.core.protocols import Score, Stream, Task, Verdict
from monge_dist.core.ragged import Rows, row_count, take
from monge_dist.data.batches import to_tensor
from monge_dist.data.noise import PositionNoise
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import BatchShare, BlockStream
from monge_dist.engines.world import World
from monge_dist.evaluation.diagnosis import Diagnosis, diagnose
from monge_dist.evaluation.duality import Game
from monge_dist.evaluation.estimates import values_of
from monge_dist.evaluation.metrics import PairedScorer
from monge_dist.evaluation.two_sample import MOST_ROWS, MismatchWatch, two_sample_test
from monge_dist.networks.building import MapDescription, build_standard_map, vector_network
from monge_dist.networks.standard import StandardPotential, begin_at, cosine_start
from monge_dist.objectives.saddle import saddle_phases
from monge_dist.tasks.job import Job
from monge_dist.tasks.text_to_image.captions import CaptionReader, lay_out, stored_token_width
from monge_dist.tasks.text_to_image.showing import Gallery

MOMENT_ROWS = 50_000
SCORED_PAIRS = 2_000
LEAST_DIAGNOSED_ROWS = 32
_GRID_ROWS = 4
_CPU = torch.device("cpu")


def describe_map(recipe: TextToImageRecipe, shards: ShardSet) -> MapDescription:
    widths = shards.manifest.widths
    return MapDescription(
        network=recipe.map,
        on_sphere=True,
        source_width=widths["text"],
        target_width=widths["image"],
        token_width=stored_token_width(shards.manifest) if recipe.map.kind == "transformer" else None,
        clip=shards.manifest.clip,
    )


def direction_moments(shards: ShardSet) -> tuple[Gaussian, Gaussian]:
    """Of the training captions' and images' unit vectors."""
    moments = []
    for part in ("text", "image"):
        blocks = shards.part(part, [part]).spread_blocks(MOMENT_ROWS)
        moments.append(Gaussian.fit(functional.normalize(to_tensor(block[part], _CPU)) for block in blocks))
        if moments[-1].spread < 1e-6:
            raise MongeError(f"all {part} embeddings in {shards.folder} point the same way; there is nothing to learn")
    return moments[0], moments[1]


def build_job(recipe: TextToImageRecipe, shards: ShardSet, share: BatchShare, device: torch.device) -> Job:
    description = describe_map(recipe, shards)
    width, seed, reader = (
        description.target_width,
        recipe.train.seed,
        CaptionReader(description, device, shards.manifest),
    )
    texts, images = direction_moments(shards)
    transport = build_standard_map(description)
    transport.source.match(texts)
    transport.target.match(images, shards.manifest.norms["image"])
    potential = StandardPotential(vector_network(recipe.potential, width, 1), width, on_sphere=True)
    start = cosine_start(texts, images, recipe.start.shrink or max(map(embedding_shrink, (texts, images))))
    begin_at(start, transport, potential, warm=recipe.start.kind == "gaussian")
    if "token_ids" in reader.fields:
        reader.encoder  # noqa: B018  # loaded now, since a compiled loss could not

    noise = PositionNoise(width, (seed, 2), device)

    caption_noise, image_noise = recipe.data.noise * texts.spread, recipe.data.target_noise * images.spread

    def blurred(values: Tensor, offsets: Tensor, size: float) -> Tensor:
        return functional.normalize(values).add(noise(offsets), alpha=size)

    def caption_arrays(rows: Rows) -> HostArrays:
        return lay_out(rows) | {"noise": noise.offsets(np.asarray(rows["position"]))}

    def noisy_captions(tensors: dict[str, Tensor]) -> Points:
        points = reader.assemble(tensors)
        return with_vectors(points, blurred(vectors(points), tensors["noise"], caption_noise))

    def image_arrays(rows: Rows) -> HostArrays:
        keys = ~np.asarray(rows["position"])  # apart from the captions' keys
        return {"image": np.asarray(rows["image"]), "noise": noise.offsets(keys)}

    def noisy_images(tensors: dict[str, Tensor]) -> Tensor:
        return blurred(tensors["image"].float(), tensors["noise"], image_noise)

    mix = recipe.data.mix_blocks
    streams: dict[str, Stream] = {
        "source": BlockStream(
            shards.part("text", reader.fields), share, (seed, 0), mix, caption_arrays, noisy_captions
        ),
        "target": BlockStream(shards.part("image", ["image"]), share, (seed, 1), mix, image_arrays, noisy_images),
    }
    task = Task(
        {"map": transport, "potential": potential},
        saddle_phases(transport, potential, cosine, (streams["source"], streams["target"]), recipe),
        streams,
        _scores(recipe, description, shards, reader) if shards.manifest.parts["test"].rows > 1 else {},
        None if share.rank else _mismatch_judge(deepcopy(transport).to(device), shards, reader),
        shards.skip_budget,
        is_static=True,
    )

    def diagnosis(networks: nn.ModuleDict) -> Diagnosis:
        try:
            return _diagnose(networks, shards, reader)
        except Exception as error:  # the trained map is worth more than its estimate
            return Diagnosis({}, [f"The error estimate failed: {describe(error)}"])

    return Job(task, description, diagnosis, has_closed_form_start=recipe.start.kind == "gaussian")


def _scores(
    recipe: TextToImageRecipe, description: MapDescription, shards: ShardSet, reader: CaptionReader
) -> dict[str, Score]:
    stored = shards.manifest.parts["test"].fields
    shown = [field for field in ("caption", "thumbnail") if field in stored]

    @cache
    def held_out() -> tuple[Rows, PairedScorer]:
        pairs = shards.part("test", [*reader.fields, "image", *shown]).scattered_sample(SCORED_PAIRS)
        return pairs, PairedScorer(to_tensor(pairs["image"], reader.device))

    @cache
    def gallery() -> Gallery:
        return Gallery(recipe, description, shards, held_out()[0], World(reader.device))

    def numbers(transport: nn.Module) -> dict[str, Any]:
        pairs, scorer = held_out()
        return dict(values_of(scorer(reader.map(transport, [pairs]))))

    def pictures(transport: nn.Module) -> dict[str, Any]:
        outputs = {"ours": reader.map(transport, [take(held_out()[0], slice(max(_GRID_ROWS, recipe.log.images)))])}
        scores = gallery().scores(outputs, recipe.log.images)[0].get("ours", {})
        return {"grid": gallery().grid(outputs, _GRID_ROWS), **values_of(scores)}

    has_pictures = recipe.log.pictures and (recipe.decoder.name or "thumbnail" in stored)
    return {"scores": numbers} | ({"pictures": pictures} if has_pictures else {})


def _mismatch_judge(
    first_map: nn.Module, shards: ShardSet, reader: CaptionReader
) -> Callable[[nn.ModuleDict], Verdict]:
    """On training rows, since the held-out pairs are only ever scored."""
    texts = shards.part("text", reader.fields).scattered_sample(MOST_ROWS)
    images = to_tensor(shards.part("image", ["image"]).scattered_sample(MOST_ROWS)["image"], _CPU)

    def mapped_by(transport: nn.Module) -> Tensor:
        return functional.normalize(reader.map(transport, [texts]))

    watch = MismatchWatch(mapped_by, functional.normalize(images), first_map)
    return lambda networks: watch.judge(networks["map"])


def _diagnose(networks: nn.ModuleDict, shards: ShardSet, reader: CaptionReader) -> Diagnosis:
    is_held_out = shards.manifest.parts["test"].rows >= LEAST_DIAGNOSED_ROWS
    texts = shards.part("test" if is_held_out else "text", reader.fields).scattered_sample(SCORED_PAIRS)
    images = shards.part("test" if is_held_out else "image", ["image"]).scattered_sample(SCORED_PAIRS)
    # The estimates need independent samples, so no caption may stand beside its own image.
    rows = min(row_count(texts), row_count(images))
    texts, images = take(texts, np.arange(0, rows, 2)), take(images, np.arange(1, rows, 2))
    x, y = (functional.normalize(to_tensor(side, reader.device)) for side in (texts["text"], images["image"]))
    mapped = functional.normalize(reader.map(networks["map"], [texts]))
    gaps = Game(cosine, networks["potential"], x, mapped, y, functional.normalize).gaps()
    cost = resolve_cost(CostSpec(name="cosine"))
    found = diagnose(cost, float(cosine(x, mapped).mean()), two_sample_test(mapped, y), gaps, same_width=True)
    return found if is_held_out else replace(found, notes=[*found.notes, "The estimates are made on training rows."])
