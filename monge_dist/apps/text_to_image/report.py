"""Our map beside the baselines, on the same held-out pairs."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monge_dist import TransportMap
from monge_dist.apps.text_to_image.paired_prior import LEAST_IMAGES, paired_prior_outputs
from monge_dist.apps.text_to_image.pictures import NoPictures
from monge_dist.apps.text_to_image.showing import Gallery, failing_together
from monge_dist.apps.text_to_image.training import embedding_problem
from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.hashing import vector_hashes
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.data.batches import to_tensor
from monge_dist.data.manifest import PartName
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables import check_embeddings, open_embeddings
from monge_dist.distributions.captions import CaptionReader
from monge_dist.engines.world import World
from monge_dist.metrics import charts
from monge_dist.metrics.baselines import KERNEL_ROWS, gaussian_map, kernel_map
from monge_dist.metrics.estimates import Estimate, Scores, values_of
from monge_dist.metrics.image_metrics import default_image_count
from monge_dist.metrics.paired import PairedScorer
from monge_dist.metrics.report import Report
from monge_dist.nn.building import MapDescription

_SETTINGS = {"gaussian": 0.1, "kernel": 0.1}  # the covariances' shrinkage, and the kernel regression's ridge
_SWEEPS = {"gaussian": (0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9), "kernel": (0.0001, 0.01, 0.1, 1, 10)}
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

    outputs = {}
    if world.is_main:
        mapped = {"ours": reader.map(transport, blocks())}
        if len(set(vector_hashes(np.asarray(pairs["image"])))) >= LEAST_IMAGES:
            with found.attempt("paired_prior"):
                mapped["paired_prior"] = _finite(paired_prior_outputs(recipe, description, reader, blocks))
                found.notes.append(
                    f"The paired prior maps each half of the {len(order)} pairs after training on the other."
                )
        else:
            found.not_computed["paired_prior"] = f"it needs {LEAST_IMAGES} held-out images"
        mapped = {name: output[torch.from_numpy(order)] for name, output in mapped.items()}
        outputs = _compare(mapped, pairs, shards, recipe.evaluate.sweep, found)
        # Every map's output gets the images' mean length, and the true embeddings keep their own.
        true = to_tensor(pairs["image"], world.device)[:shown]
        norm = shards.manifest.norms.get("image") or true.norm(dim=1).mean()
        outputs = {name: norm * output[:shown] for name, output in outputs.items()} | {"true": true}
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
            found.figures.sort(key=lambda figure: figure.name != "grid")
    return found


def _compare(mapped: dict[str, Tensor], pairs: Rows, shards: ShardSet, sweep: bool, found: Report) -> dict[str, Tensor]:
    """Scores the maps' outputs with the baselines', and returns them all as unit vectors."""
    device = mapped["ours"].device
    texts, images = (functional.normalize(to_tensor(pairs[side], device)) for side in ("text", "image"))
    baselines, unpaired = _unpaired_baselines(shards, texts), {}
    for name, baseline in baselines.items():
        with found.attempt(name):
            unpaired[name] = baseline(_SETTINGS[name])
    outputs = {"ours": mapped["ours"], "identity": texts} | unpaired | mapped
    outputs = {name: functional.normalize(output) for name, output in outputs.items()}

    scorer, unrelated = PairedScorer(images), texts.roll(1, 0)
    for name, output in (outputs | {"true": images}).items():
        with found.attempt(f"the scores of {name}"):
            found.scores[name] = scorer(output) | {"cosine_unrelated": Estimate.of_mean((output * unrelated).sum(1))}
    found.facts |= {
        "held_out_pairs": len(images),
        "gaussian_shrink": _SETTINGS["gaussian"],
        "kernel_ridge": _SETTINGS["kernel"],
    }
    found.notes.append("“identity” is the raw text embedding, and “true” the image's own. ± gives a 95 % interval.")

    clouds = {name: output.cpu().numpy() for name, output in outputs.items()}
    cosines = {
        title: {name: (output * others).sum(dim=1).cpu().numpy() for name, output in outputs.items()}
        for title, others in (("the true image", images), ("an unrelated caption", unrelated))
    }
    curves: dict[str, list[Scores]] = {
        name: [s] for name, s in found.scores.items() if name not in ("identity", "true")
    }
    for name, values in _SWEEPS.items() if sweep else ():
        with found.attempt(f"the sweep of {name}"):
            curves[name] = [scorer(baselines[name](value)) for value in values]
            swept = [{"setting": value} | values_of(s) for value, s in zip(values, curves[name], strict=True)]
            found.details.setdefault("sweep", {})[name] = swept
    found.draw(
        "pca",
        "Each map's outputs over the true images, in grey, on those images' two principal axes.",
        lambda: charts.principal_plane(images.cpu().numpy(), clouds),
    )
    found.draw(
        "cosines",
        "Each map's output against its own image, and another caption.",
        lambda: charts.cosine_histograms(cosines),
    )
    found.draw(
        "tradeoff",
        "A map that averages images gains cosine and loses the distribution.",
        lambda: charts.cosine_against_energy(curves),
    )
    return outputs


def _unpaired_baselines(shards: ShardSet, texts: Tensor) -> dict[str, Callable[[float], Tensor]]:
    """Each maps `texts`, given its setting."""
    moments = cache(lambda: embedding_problem(shards).moments)

    @cache
    def sample(side: PartName) -> Tensor:
        rows = shards.part(side, [side]).scattered_sample(KERNEL_ROWS)
        return functional.normalize(to_tensor(rows[side], texts.device))

    return {
        "gaussian": lambda shrink: _finite(gaussian_map(*moments(), shrink, texts)),
        "kernel": lambda ridge: _finite(kernel_map(sample("text"), sample("image"), ridge, texts)),
    }


def _finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise MongeError("its output is not finite")
    return output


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
