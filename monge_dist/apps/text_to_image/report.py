"""Our map beside the baselines, on the same held-out pairs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.apps.text_to_image.comparison import Comparison, finite
from monge_dist.apps.text_to_image.paired_prior import train_paired_prior
from monge_dist.apps.text_to_image.pictures import NoPictures
from monge_dist.apps.text_to_image.showing import Gallery, failing_together
from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.points import Points, vectors
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.data.batches import to_tensor
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables import check_embeddings, open_embeddings
from monge_dist.distributions.captions import CaptionReader
from monge_dist.engines.world import World
from monge_dist.maps.draws import Draws
from monge_dist.metrics import charts
from monge_dist.metrics.estimates import values_of
from monge_dist.metrics.image_metrics import default_image_count
from monge_dist.metrics.report import Report
from monge_dist.nn.building import MapDescription
from monge_dist.nn.stochastic import StochasticMap, row_hashes

_DRAWS, _SHOWN_DRAWS = 8, 5
_VARIETIES = (0, 0.25, 0.5, 0.75, 1)
_GRID_ROWS = 12


def report(recipe: TextToImageRecipe, shards: ShardSet, transport: TransportMap, world: World) -> Report:
    reader, found, description = transport.caption_reader(shards), Report("Text to image"), transport.description
    pairs, blocks = _held_out_pairs(recipe, shards, description, reader)
    order = np.random.default_rng(0).permutation(row_count(pairs))
    pairs, shown = take(pairs, order), max(_GRID_ROWS, default_image_count(recipe.evaluate, world.device))
    gallery = None
    with found.attempt("pictures"):
        try:
            with failing_together(world):
                opened = Gallery(recipe, shards, pairs, world)
            gallery = opened
        except NoPictures as reason:
            found.notes.append(f"No pictures: {reason}.")

    def on_pairs(function: Callable[[Points], Tensor]) -> Tensor:
        return finite(reader.map(function, blocks()))[torch.from_numpy(order)]

    outputs, several = {}, {}
    if world.is_main:
        network: Any = transport.network if transport.epsilon else transport
        comparison, mapped = Comparison(pairs, shards, world.device, found), _outputs("ours", network, on_pairs)
        if transport.epsilon:
            mapped["ours_faithful"] = on_pairs(partial(_draws, network, 1, 0))
            several = {f"draw {n + 1}": mapped["ours"][:_GRID_ROWS, n] for n in range(_SHOWN_DRAWS)}
            several = {"variety 0": mapped["ours_faithful"][:_GRID_ROWS, 0]} | several
            found.facts["epsilon"] = transport.epsilon
            found.notes.append("“ours” is one draw, “ours_mean” their mean, and “ours_faithful” has variety 0.")
            with found.attempt("variety"):
                _show_variety(lambda variety: on_pairs(partial(_draws, network, 4, variety)), comparison, found)
        if pair_count := shards.manifest.kept_pairs:
            with found.attempt("paired_prior"):
                reads = (lambda points: points) if transport.epsilon else vectors
                prior = train_paired_prior(recipe, shards, world.device)
                mapped |= _outputs("paired_prior", prior, lambda function: on_pairs(lambda x: function(reads(x))))
                found.notes.append(f"The paired prior was trained on {pair_count:,} true pairs.")
        else:
            found.not_computed["paired_prior"] = (
                "the shards keep no pairs to train it on; see --pairs of `shards build`"
            )
        outputs = comparison.compare(mapped, recipe.evaluate.sweep)
        # Every map's output gets the images' mean length, and the true embeddings keep their own.
        true = to_tensor(pairs["image"], world.device)[:shown]
        norm = shards.manifest.norms.get("image") or true.norm(dim=1).mean()
        outputs = {name: norm * output[:shown] for name, output in outputs.items() if not name.endswith("_mean")}
        outputs["true"] = true
    if gallery:
        outputs = deserialize("outputs", world.share(serialize("outputs", outputs)), "the main rank")
        count = min(len(order), default_image_count(recipe.evaluate, world.device))
        with found.attempt("image metrics"):
            scores, missing = gallery.scores(outputs, count)
            found.not_computed |= missing
            for name, own in scores.items():
                found.scores.setdefault(name, {}).update(own)
            found.facts["decoded_images"] = count * recipe.decoder.samples * bool(scores)
        if world.is_main:
            caption = f"Held-out captions, drawn at random. {gallery.pictures.explanation}"
            found.draw("grid", caption, lambda: gallery.grid(outputs, _GRID_ROWS))
            if several:
                caption = f"Several draws for each caption. {gallery.pictures.explanation}"
                found.draw("draws", caption, lambda: gallery.grid(several, _GRID_ROWS))
            found.figures.sort(key=lambda figure: figure.name not in ("grid", "draws"))
    return found


def _outputs(name: str, network: Any, on_pairs: Callable[[Callable], Tensor]) -> dict[str, Tensor]:
    """Draws [pairs, n, dim], and the mean of a stochastic map."""
    if not isinstance(network, StochasticMap):
        return {name: on_pairs(network)[:, None]}
    return {name: on_pairs(partial(_draws, network, _DRAWS, 1)), f"{name}_mean": on_pairs(network.mean)[:, None]}


def _draws(network: StochasticMap, count: int, variety: float, points: Points) -> Tensor:
    return Draws(count, 0, variety).in_turn(network.sample, row_hashes(vectors(points)))(points)


def _show_variety(draws: Callable[[float], Tensor], comparison: Comparison, found: Report) -> None:
    scores = {variety: comparison.score(draws(variety)) for variety in _VARIETIES}
    found.details["variety"] = [{"variety": variety} | values_of(own) for variety, own in scores.items()]
    caption = "The dial `variety`: draws that differ less from each other keep more of their caption."
    found.draw("variety", caption, lambda: charts.against_variety(scores))


def _held_out_pairs(
    recipe: TextToImageRecipe, shards: ShardSet, description: MapDescription, reader: CaptionReader
) -> tuple[Rows, Callable[[], Iterable[Rows]]]:
    """All but their tokens, which can be large; and a way to read them again with what the map needs."""
    if recipe.evaluate.text_emb and recipe.evaluate.image_emb:
        pairs = _read_pairs((recipe.evaluate.text_emb, recipe.evaluate.image_emb), description)
        return pairs, lambda: [pairs]
    part = shards.manifest.parts["test"]
    if part.rows < 2:
        anew = "build shards with --held-out or --test, and train a new run on them"
        advice = anew if description.token_dim else "give pairs with --text-emb and --image-emb"
        raise MongeError(f"{shards} has {part.rows} held-out pairs; {advice}")
    light = shards.part("test", [field for field in part.fields if not field.startswith("token")])
    return concatenate(list(light.blocks())), shards.part("test", [*reader.fields, "image"]).blocks


def _read_pairs(files: tuple[str, str], description: MapDescription) -> Rows:
    if description.token_dim:
        raise MongeError("this run's map reads token encodings, so it cannot be scored on pooled --text-emb")
    pairs: Rows = {}
    for field, url in zip(("text", "image"), files, strict=True):
        table = open_embeddings(url)
        table.require_dim(description.source_dim)
        pairs[field] = np.concatenate(list(check_embeddings(table)))
    if len(pairs["text"]) != len(pairs["image"]) or row_count(pairs) < 2:
        counts = f"{files[0]} has {len(pairs['text'])} rows and {files[1]} has {len(pairs['image'])}"
        raise MongeError(f"{counts}; pairs need the same number, and at least 2")
    return pairs
