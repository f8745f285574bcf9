"""The batch, the rates and the steps that suit a number of GPUs. `python -m benchmarks.pooled` measures the rule."""

import math
from collections.abc import Collection

from monge_dist.config.recipe import Recipe

LR_EXPONENT = 0.5  # of the batch's growth
LEAST_STEPS = 150  # some margin: at 75 steps a map was still about as good, and at 38 it was not
SCALED_KEYS = ("train.batch", "train.steps", "map.lr", "potential.lr")


def follows_gpus(recipe: Recipe, stated: Collection[str]) -> bool:
    """Whether the recipe leaves its batch to the GPUs. `stated` are the keys that the user overrides."""
    return recipe.train.batch == recipe.train.base_batch and "train.batch" not in stated


def settings_for_gpus(recipe: Recipe, stated: Collection[str], gpus: int) -> dict[str, float]:
    """The keys to change. Each GPU gets the recipe's batch, and the rates rise by as much as the steps fall."""
    if gpus <= 1 or not follows_gpus(recipe, stated):
        return {}
    steps = recipe.train.steps
    speed_up = min(gpus**LR_EXPONENT, steps / LEAST_STEPS)
    settings: dict[str, float] = {"train.batch": gpus * recipe.train.batch}
    if speed_up <= 1 or "map.lr" in stated or "potential.lr" in stated:
        return settings  # fewer steps at the same rates would learn less
    if "train.steps" not in stated:
        settings["train.steps"] = math.ceil(round(steps / speed_up, 6))
    return settings | raised_rates(recipe, stated, speed_up)


def raised_rates(recipe: Recipe, stated: Collection[str], factor: float) -> dict[str, float]:
    rates = {"map.lr": recipe.map.lr, "potential.lr": recipe.potential.lr}
    return {key: float(f"{rate * factor:.3g}") for key, rate in rates.items() if key not in stated}
