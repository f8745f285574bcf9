"""What can be refused before any rank starts. Nothing here imports torch."""

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import Recipe, TextToImageRecipe
from monge_dist.data.manifest import Manifest
from monge_dist.data.shard_reader import ShardSet
from monge_dist.run.decoders import check_decoder

LEAST_ROWS = 16


def preflight(recipe: Recipe, ranks: int) -> str:
    """Check the recipe against the ranks and the data. Returns the data's fingerprint."""
    if fault := recipe.check_ranks(ranks):
        raise MongeError(fault)
    assert isinstance(recipe, TextToImageRecipe)
    shards = ShardSet(recipe.data.shards)
    _check_fit(recipe, shards.manifest, str(shards.folder))
    return check_shards(shards)


def check_shards(shards: ShardSet) -> str:
    if faults := shards.missing_shards():
        raise MongeError(faults[0] + (f" (and {len(faults) - 1} more)" if faults[1:] else ""))
    return shards.manifest.fingerprint


def _check_fit(recipe: TextToImageRecipe, manifest: Manifest, where: str) -> None:
    for part, content in (("text", "captions"), ("image", "images")):
        if (rows := manifest.parts[part].rows) < LEAST_ROWS:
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
