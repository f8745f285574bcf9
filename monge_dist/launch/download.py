"""`download`: fetch now what a job will load, for nodes that have no network."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import load_recipe, parse_overrides
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.needs import needs, open_if_ready
from monge_dist.launch.reuse import recipe_for_use
from monge_dist.pretrained.clip_files import clip_weights
from monge_dist.pretrained.weights import Weights


def weights_of(name: str, overrides: Sequence[str]) -> list[Weights]:
    """For training, `evaluate` and `generate`. `name` is a recipe or a run folder."""
    with TemporaryDirectory() as scratch:
        # A folder of data may well have a shipped recipe's name.
        is_run = Path(name).is_dir() and (RunFolder(name).recipe_file.exists() or Path(name).name != name)
        folder = RunFolder(name if is_run else scratch)
        recipe = recipe_for_use(folder, parse_overrides(overrides)) if is_run else load_recipe(name, overrides)
        shards = open_if_ready(recipe, folder) if isinstance(recipe, TextToImageRecipe) else None
    manifest = shards.manifest if shards else None
    found = [need.weights for need in needs(recipe, manifest, trains=True, evaluates=True)]
    return found + ([clip_weights(manifest.clip)] if manifest and manifest.clip else [])


def weights_of_clip(name: str, pretrained: str | None) -> Weights:
    from monge_dist.nn.clip import identify_clip

    return clip_weights(identify_clip(name, pretrained))


def download(wanted: Sequence[Weights]) -> None:
    """One that fails does not keep the others from coming."""
    faults = []
    for weights in {weights.name: weights for weights in wanted}.values():
        try:
            weights.download()
            print(f"ready: {weights.name}")
        except MongeError as error:
            faults.append(str(error))
    if faults:
        raise MongeError("\n".join(faults))
    if not wanted:
        print("there is nothing to download")
