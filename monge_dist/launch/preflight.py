"""What can be refused before any rank starts. Shards are checked without importing torch."""

import re
import sys
import time
from collections.abc import Callable
from typing import Protocol

from monge_dist.config.build import BuildSpec
from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import ArraysRecipe, InpaintingRecipe, Recipe, TextToImageRecipe
from monge_dist.config.signals import STOPPED_EXIT_CODE, on_stop_signal
from monge_dist.config.specs import ShardDataSpec
from monge_dist.data.manifest import MANIFEST_NAME, PartName, is_shard_set
from monge_dist.data.shard_mix import open_shards
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.kinds import KINDS
from monge_dist.pretrained.decoder_files import DecoderFiles

LEAST_ROWS = 16
_TAR = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)


class Inputs(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the data."""


def open_inputs(recipe: Recipe, folder: RunFolder) -> Inputs:
    """The recipe's data, checked against it."""
    return KINDS[recipe.task].open_inputs(recipe, folder)


def open_arrays(recipe: ArraysRecipe, _: RunFolder) -> Inputs:
    from monge_dist.apps.arrays.training import open_problem

    problem = open_problem(recipe)
    if is_main_process():
        print(problem.account)
    return problem


def open_pixels(recipe: InpaintingRecipe, _: RunFolder) -> ShardSet:
    shards = ShardSet(recipe.data.shards, recipe.data)
    if not shards.manifest.pixels:
        raise MongeError(f"{shards} holds CLIP encodings, and inpainting needs shards built with --pixels")
    _check_shards(shards, {"source": "images to fill", "target": "intact images"})
    if recipe.data.mask_files:
        from monge_dist.apps.inpainting.masks import read_masks

        read_masks(recipe.data.mask_files, shards.manifest.pixels[1])
    return shards


def open_encodings(recipe: TextToImageRecipe, folder: RunFolder) -> ShardSet:
    shards = open_shards(_shard_set_urls(recipe.data, folder), recipe.data.weights, recipe.data)
    manifest = shards.manifest
    if manifest.pixels:
        raise MongeError(f"{shards} holds pixels, and text to image needs shards built without --pixels")
    _check_shards(shards, {"text": "captions", "image": "images"})
    if manifest.dims["text"] != manifest.dims["image"] and ":" not in recipe.cost.name:
        raise MongeError(
            f"the {recipe.cost.name} cost needs equal dimensions, but {shards} has text embeddings of dimension "
            f"{manifest.dims['text']} and image embeddings of dimension {manifest.dims['image']}"
        )
    if recipe.map.kind == "transformer" and not {"tokens", "token_ids"} & set(manifest.parts["text"].fields):
        raise MongeError(
            f"map.kind=transformer needs token encodings, and {shards} has pooled embeddings only; "
            "use the recipe `embeddings`, or build the shards from captions, with --tokens encodings"
        )
    if recipe.decoder.name:
        DecoderFiles.find(recipe.decoder, manifest.clip, manifest.dims["image"])
    return shards


def _check_shards(shards: ShardSet, contents: dict[PartName, str]) -> None:
    for part, content in contents.items():
        if (rows := shards.manifest.parts[part].rows) < LEAST_ROWS:
            raise MongeError(
                f"{shards} has {rows} training {content}; training needs at least {LEAST_ROWS} of each side"
            )
    for damage in shards.missing_shards() if is_main_process() else ():
        shards.skip_budget.spend(damage)


def _names_plain_tars(location: Location) -> bool:
    if _TAR.search(location.name):
        return True
    if (location / MANIFEST_NAME).exists():
        return False
    names = location.sizes()
    is_unfinished_build = any(name.endswith(".scan") for name in names)
    return any(mark in location.path for mark in "{*") or (any(map(_TAR.search, names)) and not is_unfinished_build)


def _repacking(data: ShardDataSpec, folder: RunFolder) -> tuple[list[str], Callable[[], None] | None]:
    """Where the shard set is, and any work that is left before it is there.

    Tars with one row for each sample are too slow to train from, so they are repacked into the run folder, once.
    """
    patterns = [data.shards] if isinstance(data.shards, str) else data.shards
    if not any(are_tars := [_names_plain_tars(Location.of(pattern)) for pattern in patterns]):
        return patterns, None
    if sets := [p for p, is_tars in zip(patterns, are_tars, strict=True) if not is_tars and is_shard_set(p)]:
        raise MongeError(f"data.shards lists the shard set {sets[0]} among plain tars; give those to `shards build`")
    from monge_dist.launch.build import repacking

    url, repack = repacking(BuildSpec(inputs=patterns, fields=data.fields), folder.path)
    return [url], None if is_shard_set(url) else repack


def is_still_to_repack(data: ShardDataSpec, folder: RunFolder) -> bool:
    return _repacking(data, folder)[1] is not None


def _shard_set_urls(data: ShardDataSpec, folder: RunFolder) -> list[str]:
    urls, repack = _repacking(data, folder)
    if repack is None:
        return urls
    # The work goes on where it stopped, so a warning may end it at once.
    with on_stop_signal(lambda _: sys.exit(STOPPED_EXIT_CODE)):
        if is_main_process():
            folder.check_is_ours()
            print(f"repacking the tars into {urls[0]}", file=sys.stderr)
            repack()
        while MANIFEST_NAME not in Location.of(urls[0]).sizes():  # if the first rank fails, its launcher ends this one
            time.sleep(1)
    return urls
