"""Captions to CLIP image embeddings, without pairs, under the cosine cost."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.config.specs import CostSpec
from monge_dist.core.costs import cosine, resolve_cost
from monge_dist.core.gaussian import Gaussian, embedding_shrink
from monge_dist.core.points import Points, vectors, with_vectors
from monge_dist.core.protocols import Stream, Task, Verdict
from monge_dist.core.ragged import Column, Rows, rechunk, row_count
from monge_dist.data.batches import text_points, to_tensor
from monge_dist.data.noise import PositionNoise
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import BatchShare, BlockStream
from monge_dist.evaluation.diagnosis import Diagnosis, diagnose
from monge_dist.evaluation.duality import Game
from monge_dist.evaluation.metrics import paired_scores
from monge_dist.evaluation.two_sample import MismatchWatch, two_sample_test
from monge_dist.networks.building import MapDescription, build_standard_map, vector_network
from monge_dist.networks.standard import StandardPotential, begin_at, cosine_start
from monge_dist.objectives.saddle import saddle_phases
from monge_dist.tasks.job import Job

MOMENT_ROWS = 50_000
SCORED_PAIRS = 2_000
LEAST_DIAGNOSED_ROWS = 32
_INFERENCE_ROWS = 512
_CPU = torch.device("cpu")


def describe_map(recipe: TextToImageRecipe, shards: ShardSet) -> MapDescription:
    widths = shards.manifest.widths
    return MapDescription(
        network=recipe.map,
        on_sphere=True,
        source_width=widths["text"],
        target_width=widths["image"],
        token_width=widths["tokens"] if recipe.map.kind == "transformer" else None,
        clip=shards.manifest.clip,
    )


def text_fields(description: MapDescription) -> list[str]:
    return ["text", "tokens"] if description.token_width else ["text"]


def direction_moments(shards: ShardSet) -> tuple[Gaussian, Gaussian]:
    """Of the training captions' and images' unit vectors."""
    moments = []
    for part in ("text", "image"):
        blocks = shards.part(part, [part]).spread_blocks(MOMENT_ROWS)
        moments.append(Gaussian.fit(functional.normalize(to_tensor(block[part], _CPU)) for block in blocks))
        if moments[-1].spread < 1e-6:
            raise MongeError(f"all {part} embeddings in {shards.folder} point the same way; there is nothing to learn")
    return moments[0], moments[1]


@torch.no_grad()
def map_captions(transport: nn.Module, chunks: Iterable[Rows]) -> Tensor:
    device = next(transport.parameters()).device
    return torch.cat([transport(text_points(rows, device)) for rows in rechunk(chunks, _INFERENCE_ROWS)])


def build_job(recipe: TextToImageRecipe, shards: ShardSet, share: BatchShare, device: torch.device) -> Job:
    description = describe_map(recipe, shards)
    width, seed, fields = description.target_width, recipe.train.seed, text_fields(description)
    texts, images = direction_moments(shards)
    transport = build_standard_map(description)
    transport.source.match(texts)
    transport.target.match(images, shards.manifest.norms["image"])
    potential = StandardPotential(vector_network(recipe.potential, width, 1), width, on_sphere=True)
    start = cosine_start(texts, images, recipe.start.shrink or max(map(embedding_shrink, (texts, images))))
    begin_at(start, transport, potential, warm=recipe.start.kind == "gaussian")

    noise = PositionNoise(width, (seed, 2), device)

    def blurred(values: Tensor, keys: Column, size: float) -> Tensor:
        return functional.normalize(values).add_(noise(np.asarray(keys)), alpha=size)

    def noisy_captions(rows: Rows) -> Points:
        points = text_points(rows, device)
        return with_vectors(points, blurred(vectors(points), rows["position"], recipe.data.noise * texts.spread))

    def embeddings(rows: Rows) -> Points:
        keys = ~np.asarray(rows["position"])  # apart from the captions' keys
        return blurred(to_tensor(rows["image"], device), keys, recipe.data.target_noise * images.spread)

    mix = recipe.data.mix_blocks
    streams: dict[str, Stream] = {
        "source": BlockStream(shards.part("text", fields), share, (seed, 0), mix, noisy_captions),
        "target": BlockStream(shards.part("image", ["image"]), share, (seed, 1), mix, embeddings),
    }

    @cache
    def pairs() -> Rows:
        return shards.part("test", [*fields, "image"]).scattered_sample(SCORED_PAIRS)

    def score(candidate: nn.Module) -> dict[str, float]:
        if shards.manifest.parts["test"].rows < 2:
            return {}
        return paired_scores(map_captions(candidate, [pairs()]), to_tensor(pairs()["image"], device))

    phases = saddle_phases(transport, potential, cosine, (streams["source"], streams["target"]), recipe)
    judge = _divergence_judge(deepcopy(transport).to(device), shards, fields)
    task = Task({"map": transport, "potential": potential}, phases, streams, score, judge)
    return Job(task, description, lambda networks: _diagnose(networks, shards, fields, device))


def _divergence_judge(first_map: nn.Module, shards: ShardSet, fields: list[str]) -> Callable[[nn.ModuleDict], Verdict]:
    """It has no error terms, so the latest sound weights are kept."""
    texts = shards.part("text", fields).scattered_sample(MismatchWatch.ROWS)
    images = functional.normalize(
        to_tensor(shards.part("image", ["image"]).scattered_sample(MismatchWatch.ROWS)["image"], _CPU)
    )

    def mismatch(transport: nn.Module) -> float:
        return two_sample_test(functional.normalize(map_captions(transport, [texts])), images, 0).mismatch

    watch = MismatchWatch(mismatch, min(row_count(texts), len(images)), first_map)
    return lambda networks: Verdict((), watch.fault(networks["map"]))


def _diagnose(networks: nn.ModuleDict, shards: ShardSet, fields: list[str], device: torch.device) -> Diagnosis:
    is_held_out = shards.manifest.parts["test"].rows >= LEAST_DIAGNOSED_ROWS
    texts = shards.part("test" if is_held_out else "text", fields).scattered_sample(SCORED_PAIRS)
    images = shards.part("test" if is_held_out else "image", ["image"]).scattered_sample(SCORED_PAIRS)
    x, mapped, y = (
        to_tensor(texts["text"], device),
        map_captions(networks["map"], [texts]),
        to_tensor(images["image"], device),
    )
    x, mapped, y = (functional.normalize(rows) for rows in (x, mapped, y))
    # The estimates need independent samples, so no caption may stand beside its own image.
    order = torch.randperm(min(len(x), len(y)), generator=torch.Generator().manual_seed(0))
    x, mapped, y = x[order[::2]], mapped[order[::2]], y[order[1::2]]
    gaps = Game(cosine, networks["potential"], x, mapped, y, functional.normalize).gaps()
    cost = resolve_cost(CostSpec(name="cosine"))
    found = diagnose(cost, float(cosine(x, mapped).mean()), two_sample_test(mapped, y), gaps, same_width=True)
    return found if is_held_out else replace(found, notes=[*found.notes, "The estimates are made on training rows."])
