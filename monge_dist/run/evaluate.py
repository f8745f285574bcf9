"""Score a text-to-image run on held-out pairs, beside the identity and the Gaussian map."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.core.gaussian import monge_matrix
from monge_dist.core.hardware import default_device
from monge_dist.core.ragged import Rows, concatenate, row_count
from monge_dist.data.batches import to_tensor
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables import check_embeddings, open_table
from monge_dist.data.thumbnails import from_thumbnail
from monge_dist.evaluation.metrics import paired_scores
from monge_dist.evaluation.pictures import picture_grid
from monge_dist.evaluation.report import Figure, Report
from monge_dist.networks.building import MapDescription
from monge_dist.run.export import ExportedMap
from monge_dist.run.folder import RunFolder
from monge_dist.run.pictures import DecodedPictures, NearestPictures, NoPictures, picture_source
from monge_dist.tasks.text_to_image import direction_moments, map_captions, text_fields

BASELINE_SHRINK = 0.1
_GRID_ROWS = 12


def evaluate(folder: RunFolder, decoder: str | None = None, pair_files: tuple[str, str] | None = None) -> Report:
    """`pair_files` are text and image embeddings, paired by row, to use in place of the shards' held-out part."""
    recipe, exported = folder.read_recipe(), ExportedMap(folder.path)
    if not isinstance(recipe, TextToImageRecipe):
        return Report.of_diagnosis(folder.path.name, exported.step, exported.diagnosis, [])  # written by training
    shards, device = ShardSet(recipe.data.shards), default_device()
    folder.check_same_data(shards.fingerprint)
    transport = exported.module.to(device)
    if pair_files:
        pairs = _read_pairs(pair_files, exported.description)
        mapped = map_captions(transport, [pairs])
    else:
        pairs = _held_out_pairs(shards)
        mapped = map_captions(transport, shards.part("test", text_fields(exported.description)).blocks())

    texts, images = functional.normalize(to_tensor(pairs["text"], device)), to_tensor(pairs["image"], device)
    outputs = {"ours": mapped, "gaussian": _gaussian_map(shards, texts), "identity": texts}
    figures, notes = [], list(exported.diagnosis.notes)
    if "caption" in pairs:
        try:
            pictures = picture_source(recipe, exported.description, decoder)
            figures.append(_grid(pairs, outputs, shards.manifest.norms["image"], pictures))
        except NoPictures as reason:
            notes.append(f"No pictures: {reason}.")
    report = Report(
        title=f"Text to image: {folder.path.name}",
        facts={"step": exported.step, "held_out_pairs": len(images), "gaussian_shrink": BASELINE_SHRINK},
        scores={name: paired_scores(output, images) for name, output in outputs.items()},
        diagnosis=exported.diagnosis.values,
        notes=notes,
        figures=figures,
    )
    report.write(folder.path)
    return report


def _held_out_pairs(shards: ShardSet) -> Rows:
    part = shards.manifest.parts["test"]
    if part.rows < 2:
        raise MongeError(f"{shards.folder} has {part.rows} held-out pairs; give pairs with --text-emb and --image-emb")
    return concatenate(list(shards.part("test", [field for field in part.fields if field != "tokens"]).blocks()))


def _read_pairs(files: tuple[str, str], description: MapDescription) -> Rows:
    if description.token_width:
        raise MongeError("this run's map reads token encodings, so it cannot be scored on pooled --text-emb")
    pairs: Rows = {}
    for field, url in zip(("text", "image"), files, strict=True):
        table = open_table(url)
        table.require_width(description.source_width)
        pairs[field] = np.concatenate(list(check_embeddings(table)))
    if len(pairs["text"]) != len(pairs["image"]) or row_count(pairs) < 2:
        counts = f"{files[0]} has {len(pairs['text'])} rows and {files[1]} has {len(pairs['image'])}"
        raise MongeError(f"{counts}; pairs need the same number, and at least 2")
    return pairs


def _gaussian_map(shards: ShardSet, texts: Tensor) -> Tensor:
    source, target = direction_moments(shards)
    linear = monge_matrix(source.shrunk(BASELINE_SHRINK), target.shrunk(BASELINE_SHRINK))
    return target.mean.to(texts) + (texts - source.mean.to(texts)) @ linear.to(texts)


def _grid(pairs: Rows, outputs: dict[str, Tensor], norm: float, pictures: DecodedPictures | NearestPictures) -> Figure:
    rows = np.sort(np.random.default_rng(0).permutation(row_count(pairs))[:_GRID_ROWS])
    # Decoders take raw embeddings, so every map's output gets the images' mean norm.
    columns = {
        name: list(pictures(norm * functional.normalize(output[torch.from_numpy(rows)])))
        for name, output in outputs.items()
    }
    if "thumbnail" in pairs:
        columns["true image"] = [from_thumbnail(text) for text in np.asarray(pairs["thumbnail"])[rows]]
    grid = picture_grid(np.asarray(pairs["caption"])[rows].tolist(), columns, f"{pictures.label} images")
    return Figure("grid", f"Held-out captions, drawn at random. {pictures.explanation}", grid)
