"""A run's batch, rates and steps: from its GPUs when it begins, and from its own record after that."""

import sys
from collections.abc import Collection

from monge_dist.config.loading import public_values, with_values
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import Recipe
from monge_dist.config.scaling import SCALED_KEYS, follows_gpus, settings_for_gpus
from monge_dist.launch.claiming import recipe_so_far
from monge_dist.launch.folder import RunFolder


def sized(recipe: Recipe, stated: Collection[str], gpus: int, folder: RunFolder) -> Recipe:
    """`stated` are the keys that the user overrides, and `gpus` is 0 for ranks on CPUs."""
    if not follows_gpus(recipe, stated):
        return recipe
    if (begun := recipe_so_far(folder, recipe.checkpoint.url)) is None:
        settings = settings_for_gpus(recipe, stated, gpus)
        cause = f"for {gpus} GPUs, since train.batch is not set"
    else:
        saved = public_values(begun) if begun.train.batch != recipe.train.batch else {}
        settings = {key: saved[key] for key in SCALED_KEYS if saved and key not in stated}
        cause = "as when this run began"
    if not settings:
        return recipe
    if is_main_process():
        print(f"{cause}: {' '.join(f'{key}={value}' for key, value in settings.items())}", file=sys.stderr)
    return with_values(recipe, settings)
