"""What can be refused before any rank starts. Shards are checked without importing torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import ArraysRecipe, Recipe, TextToImageRecipe
from monge_dist.config.specs import CostSpec
from monge_dist.data.manifest import Manifest
from monge_dist.data.shard_reader import ShardSet
from monge_dist.run.decoders import check_decoder

if TYPE_CHECKING:
    from monge_dist.tasks.array_inputs import ArrayInputs

    Inputs = ShardSet | ArrayInputs

LEAST_ROWS = 16


def open_inputs(recipe: Recipe) -> "Inputs":
    """The recipe's data, checked against it."""
    if isinstance(recipe, ArraysRecipe):
        data = recipe.data
        return array_inputs((data.source, data.source_weights), (data.target, data.target_weights), recipe.cost)
    assert isinstance(recipe, TextToImageRecipe)
    shards = ShardSet(recipe.data.shards)
    _check_fit(recipe, shards.manifest, str(shards.folder))
    check_shards(shards)
    return shards


def array_inputs(
    source: tuple[Any, Any], target: tuple[Any, Any], cost: CostSpec, function: Callable | None = None
) -> "ArrayInputs":
    """Each side is its data and its weights. `function`, if given, is the cost."""
    from monge_dist.data.samples import Samples

    sides = Samples.read(*source, "source"), Samples.read(*target, "target")

    from monge_dist.core.costs import NamedCost, resolve_cost
    from monge_dist.tasks.array_inputs import ArrayInputs

    named = NamedCost.of_function(function, cost.name) if function else resolve_cost(cost)
    return ArrayInputs(sides[0], sides[1].aligned_to(sides[0]), named)


def check_shards(shards: ShardSet) -> None:
    if faults := shards.missing_shards():
        raise MongeError(faults[0] + (f" (and {len(faults) - 1} more)" if faults[1:] else ""))


def _check_fit(recipe: TextToImageRecipe, manifest: Manifest, where: str) -> None:
    for rows, content in ((manifest.parts["text"].rows, "captions"), (manifest.parts["image"].rows, "images")):
        if rows < LEAST_ROWS:
            raise MongeError(
                f"{where} has {rows} training {content}; training needs at least {LEAST_ROWS} of each side"
            )
    if manifest.widths["text"] != manifest.widths["image"]:
        raise MongeError(
            f"the cosine cost needs equal widths, but {where} has text embeddings of width {manifest.widths['text']} "
            f"and image embeddings of width {manifest.widths['image']}"
        )
    if recipe.map.kind == "transformer" and "tokens" not in manifest.parts["text"].fields:
        raise MongeError(
            f"map.kind=transformer needs token encodings, and {where} has pooled embeddings only; "
            "use the recipe `embeddings`, or build the shards from captions"
        )
    if recipe.decoder.name:
        check_decoder(recipe.decoder.name, manifest.clip, manifest.widths["image"])
