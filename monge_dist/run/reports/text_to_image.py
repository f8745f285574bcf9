"""Our map beside the baselines, on the same held-out pairs."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.hashing import vector_hashes
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.data.batches import to_tensor
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables import check_embeddings, open_embeddings
from monge_dist.engines.world import World
from monge_dist.evaluation import charts
from monge_dist.evaluation.baselines import KERNEL_ROWS, gaussian_map, kernel_map
from monge_dist.evaluation.estimates import Estimate, Scores, values_of
from monge_dist.evaluation.image_metrics import default_image_count
from monge_dist.evaluation.metrics import PairedScorer
from monge_dist.evaluation.report import Figure, Report
from monge_dist.networks.building import MapDescription
from monge_dist.networks.standard import StandardMap
from monge_dist.run.reports.paired_prior import LEAST_IMAGES, paired_prior_outputs
from monge_dist.tasks.text_to_image.captions import CaptionReader
from monge_dist.tasks.text_to_image.job import direction_moments
from monge_dist.tasks.text_to_image.pictures import NoPictures
from monge_dist.tasks.text_to_image.showing import Gallery

_SETTINGS = {"gaussian": 0.1, "kernel": 0.1}  # the covariances' shrinkage, and the kernel regression's ridge
_SWEEPS = {"gaussian": (0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9), "kernel": (0.0001, 0.01, 0.1, 1, 10)}
_GRID_ROWS = 12


def report(
    recipe: TextToImageRecipe, shards: ShardSet, transport: nn.Module, description: MapDescription, world: World
) -> Report:
    reader, found = CaptionReader(description, world.device, shards.manifest), Report("Text to image")
    pairs, blocks = _held_out_pairs(recipe, shards, description, reader)
    order = np.random.default_rng(0).permutation(row_count(pairs))
    pairs, shown = take(pairs, order), max(_GRID_ROWS, default_image_count(recipe.evaluate, world.device))
    try:
        gallery = Gallery(recipe, description, shards, pairs, world)
    except NoPictures as reason:
        gallery = None
        found.notes.append(f"No pictures: {reason}.")

    outputs = {}
    if world.is_main:
        assert isinstance(transport, StandardMap)
        mapped = {"ours": reader.map(transport, blocks())}
        if len(set(vector_hashes(np.asarray(pairs["image"])))) >= LEAST_IMAGES:
            mapped["paired_prior"] = paired_prior_outputs(recipe, description, transport, reader, blocks)
            found.notes.append(
                f"The paired prior maps each half of the {len(order)} pairs after training on the other."
            )
        else:
            found.not_computed["paired_prior"] = f"it needs {LEAST_IMAGES} held-out images"
        mapped = {name: output[torch.from_numpy(order)] for name, output in mapped.items()}
        outputs = _compare(mapped, pairs, shards, recipe.evaluate.sweep, found)
        # Every map's output gets the images' mean length, and the true embeddings keep their own.
        norm, true = shards.manifest.norms["image"], to_tensor(pairs["image"], world.device)[:shown]
        outputs = {name: norm * output[:shown] for name, output in outputs.items()} | {"true": true}
    if gallery:
        outputs = deserialize("outputs", world.share(serialize("outputs", outputs)), "the main rank")
        count = min(len(order), default_image_count(recipe.evaluate, world.device))
        scores, missing = gallery.scores(outputs, count)
        found.not_computed |= missing
        if world.is_main:
            for name, own in scores.items():
                found.scores[name] |= own
            found.facts["decoded_images"] = count * recipe.decoder.samples * bool(scores)
            caption = f"Held-out captions, drawn at random. {gallery.pictures.explanation}"
            found.figures.insert(0, Figure("grid", caption, gallery.grid(outputs, _GRID_ROWS)))
    return found


def _compare(mapped: dict[str, Tensor], pairs: Rows, shards: ShardSet, sweep: bool, found: Report) -> dict[str, Tensor]:
    """Scores the maps' outputs with the baselines', and returns them all as unit vectors."""
    device = mapped["ours"].device
    texts, images = (functional.normalize(to_tensor(pairs[side], device)) for side in ("text", "image"))
    moments = direction_moments(shards)
    a, b = (
        functional.normalize(to_tensor(shards.part(side, [side]).scattered_sample(KERNEL_ROWS)[side], device))
        for side in ("text", "image")
    )
    baselines: dict[str, Callable[[float], Tensor]] = {
        "gaussian": lambda shrink: gaussian_map(*moments, shrink, texts),
        "kernel": lambda ridge: kernel_map(a, b, ridge, texts),
    }
    unpaired = {name: baseline(_SETTINGS[name]) for name, baseline in baselines.items()}
    outputs = {"ours": mapped["ours"], "identity": texts} | unpaired | mapped
    outputs = {name: functional.normalize(output) for name, output in outputs.items()}

    scorer, unrelated = PairedScorer(images), texts.roll(1, 0)
    for name, output in (outputs | {"true": images}).items():
        found.scores[name] = scorer(output) | {"cosine_unrelated": Estimate.of_mean((output * unrelated).sum(dim=1))}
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
    curves: dict[str, list[Scores]] = {name: [found.scores[name]] for name in outputs if name != "identity"}
    if sweep:
        curves |= {name: [scorer(baselines[name](value)) for value in values] for name, values in _SWEEPS.items()}
        found.details["sweep"] = {
            name: [{"setting": value} | values_of(s) for value, s in zip(values, curves[name], strict=True)]
            for name, values in _SWEEPS.items()
        }
    plane = charts.principal_plane(images.cpu().numpy(), clouds)
    found.figures += [
        Figure("pca", "Each map's outputs over the true images, in grey, on those images' two principal axes.", plane),
        Figure(
            "cosines",
            "Each map's output against its own image, and another caption.",
            charts.cosine_histograms(cosines),
        ),
        Figure(
            "tradeoff",
            "A map that averages images gains cosine and loses the distribution.",
            charts.cosine_against_energy(curves),
        ),
    ]
    return outputs


def _held_out_pairs(
    recipe: TextToImageRecipe, shards: ShardSet, description: MapDescription, reader: CaptionReader
) -> tuple[Rows, Callable[[], Iterable[Rows]]]:
    """All but their tokens, which can be large; and a way to read them again with what the map needs."""
    if recipe.evaluate.text_emb and recipe.evaluate.image_emb:
        pairs = _read_pairs((recipe.evaluate.text_emb, recipe.evaluate.image_emb), description)
        return pairs, lambda: [pairs]
    part = shards.manifest.parts["test"]
    if part.rows < 2:
        raise MongeError(f"{shards.folder} has {part.rows} held-out pairs; give pairs with --text-emb and --image-emb")
    light = shards.part("test", [field for field in part.fields if not field.startswith("token")])
    return concatenate(list(light.blocks())), shards.part("test", [*reader.fields, "image"]).blocks


def _read_pairs(files: tuple[str, str], description: MapDescription) -> Rows:
    if description.token_width:
        raise MongeError("this run's map reads token encodings, so it cannot be scored on pooled --text-emb")
    pairs: Rows = {}
    for field, url in zip(("text", "image"), files, strict=True):
        table = open_embeddings(url)
        table.require_width(description.source_width)
        pairs[field] = np.concatenate(list(check_embeddings(table)))
    if len(pairs["text"]) != len(pairs["image"]) or row_count(pairs) < 2:
        counts = f"{files[0]} has {len(pairs['text'])} rows and {files[1]} has {len(pairs['image'])}"
        raise MongeError(f"{counts}; pairs need the same number, and at least 2")
    return pairs
