"""What can be refused before any rank starts. Shards are checked without importing torch."""

import re
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from monge_dist.config.build import BuildSpec
from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import ArraysRecipe, InpaintingRecipe, Recipe, TextToImageRecipe
from monge_dist.config.signals import STOPPED_EXIT_CODE, on_stop_signal
from monge_dist.config.specs import ShardDataSpec
from monge_dist.data.decoder_files import DecoderFiles
from monge_dist.data.manifest import MANIFEST_NAME, PartName
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.run.folder import RunFolder
from monge_dist.run.kinds import KINDS

if TYPE_CHECKING:
    from monge_dist.tasks.array_inputs import ArrayInputs

LEAST_ROWS = 16
_TAR = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)


class Inputs(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the data."""


def open_inputs(recipe: Recipe, folder: RunFolder) -> Inputs:
    """The recipe's data, checked against it."""
    return KINDS[recipe.task].open_inputs(recipe, folder)


def open_arrays(recipe: ArraysRecipe, _: RunFolder) -> "ArrayInputs":
    data = recipe.data
    inputs = array_inputs((data.source, data.source_weights), (data.target, data.target_weights), recipe)
    if is_main_process():
        print(inputs.account)
    return inputs


def array_inputs(
    source: tuple[Any, Any], target: tuple[Any, Any], recipe: ArraysRecipe, function: Callable | None = None
) -> "ArrayInputs":
    """Each side is its data and its weights. `function`, if given, is the cost."""
    from monge_dist.data.samples import Samples

    cost, data = recipe.cost, recipe.data
    x, y = Samples.read(*source, "source", data.source_columns), Samples.read(*target, "target", data.target_columns)

    from monge_dist.core.costs import NamedCost, resolve_cost
    from monge_dist.tasks.array_inputs import ArrayInputs

    named = NamedCost.of_function(function, cost.name) if function else resolve_cost(cost)
    return ArrayInputs(x, y if data.target_columns else y.aligned_to(x, by_position=named.is_builtin), named)


def open_pixels(recipe: InpaintingRecipe, _: RunFolder) -> ShardSet:
    shards = ShardSet(recipe.data.shards, recipe.data)
    if not shards.manifest.pixels:
        raise MongeError(f"{shards.folder} holds CLIP encodings, and inpainting needs shards built with --pixels")
    _check_shards(shards, {"source": "images to fill", "target": "intact images"})
    if recipe.data.mask_files:
        from monge_dist.data.masks import read_masks

        read_masks(recipe.data.mask_files, shards.manifest.pixels[1])
    return shards


def open_encodings(recipe: TextToImageRecipe, folder: RunFolder) -> ShardSet:
    shards = ShardSet(_shard_set_url(recipe.data, folder), recipe.data)
    manifest, where = shards.manifest, shards.folder
    if manifest.pixels:
        raise MongeError(f"{where} holds pixels, and text to image needs shards built without --pixels")
    _check_shards(shards, {"text": "captions", "image": "images"})
    if manifest.widths["text"] != manifest.widths["image"]:
        raise MongeError(
            f"the cosine cost needs equal widths, but {where} has text embeddings of width {manifest.widths['text']} "
            f"and image embeddings of width {manifest.widths['image']}"
        )
    if recipe.map.kind == "transformer" and not {"tokens", "token_ids"} & set(manifest.parts["text"].fields):
        raise MongeError(
            f"map.kind=transformer needs token encodings, and {where} has pooled embeddings only; "
            "use the recipe `embeddings`, or build the shards from captions, with --tokens encodings"
        )
    if recipe.decoder.name:
        DecoderFiles.find(recipe.decoder, manifest.clip, manifest.widths["image"])
    return shards


def _check_shards(shards: ShardSet, contents: dict[PartName, str]) -> None:
    for part, content in contents.items():
        if (rows := shards.manifest.parts[part].rows) < LEAST_ROWS:
            raise MongeError(
                f"{shards.folder} has {rows} training {content}; training needs at least {LEAST_ROWS} of each side"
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


def _repacking(data: ShardDataSpec, folder: RunFolder) -> tuple[str, Callable[[], None] | None]:
    """Where the shard set is, and any work that is left before it is there.

    Tars with one row for each sample are too slow to train from, so they are repacked into the run folder, once.
    """
    if isinstance(data.shards, str) and not _names_plain_tars(Location.of(data.shards)):
        return data.shards, None
    from monge_dist.run.build import repacking

    patterns = [data.shards] if isinstance(data.shards, str) else data.shards
    url, repack = repacking(BuildSpec(inputs=patterns, fields=data.fields), folder.path)
    return url, None if (Location.of(url) / MANIFEST_NAME).exists() else repack


def is_still_to_repack(data: ShardDataSpec, folder: RunFolder) -> bool:
    return _repacking(data, folder)[1] is not None


def _shard_set_url(data: ShardDataSpec, folder: RunFolder) -> str:
    url, repack = _repacking(data, folder)
    if repack is None:
        return url
    # The work goes on where it stopped, so a warning may end it at once.
    with on_stop_signal(lambda _: sys.exit(STOPPED_EXIT_CODE)):
        if is_main_process():
            folder.check_is_ours()
            print(f"repacking the tars into {url}", file=sys.stderr)
            repack()
        while MANIFEST_NAME not in Location.of(url).sizes():  # if the first rank fails, its launcher ends this one
            time.sleep(1)
    return url
