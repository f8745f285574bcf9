"""A saved run's recipe, for looking at its map: what may change, and what has to be asked for again."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import flatten, override, parse_recipe
from monge_dist.config.recipe import Recipe
from monge_dist.config.trust import Asked, asked, needs_asking
from monge_dist.launch.folder import RunFolder

DATA_PLACES = ("data.shards", "data.source", "data.target", "data.land", "data.mask_files")
_CODE = ("cost.name", "map.kind", "potential.kind")
_OVERRIDABLE = ("evaluate.", "decoder.", "engine.device", *_CODE, "data.skip_budget", *DATA_PLACES)
_OF_TRAINING_ALONE = ("data.cache", "data.held_out_conditions", "checkpoint.url", "train.init")


def recipe_for_use(folder: RunFolder, overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe, with other settings for looking at its map. Only `overrides` can ask for code."""
    stated = dict(flatten(overrides))
    if refused := [key for key in stated if not key.startswith(_OVERRIDABLE)]:
        raise MongeError(
            f"{refused[0]} cannot change after training; "
            f"only evaluate.*, decoder.*, engine.device, data.skip_budget and {', '.join(DATA_PLACES)} can"
        )
    saved = dict(flatten(folder.read_tables()))
    for key in stated.keys() & _CODE:
        if not (":" in str(stated[key]) and ":" in str(saved.get(key))):
            what = key.partition(".")[0]
            raise MongeError(f"the {what} cannot change after training; name it only if the run's is a module:callable")
    if "data.shards" in stated:
        saved.pop("data.weights", None)  # they were for the run's own sets, and change no held-out pair
    saved = {key: value for key, value in saved.items() if key not in (*_OF_TRAINING_ALONE, *stated)}
    if saved.get("engine.device") == "cuda":  # a map from a GPU can be looked at anywhere
        del saved["engine.device"]
    for key, value in saved.items():
        if needs_asking(value):
            raise MongeError(
                f"the run's {key} is of a protocol that may run code, and a run folder alone never does; "
                f"if you trust it, add {shlex.quote(_word(key, value))} to this command"
            )
    return parse_recipe(override({}, saved | asked(stated)))


def words_to_evaluate(recipe: Recipe) -> list[str]:
    """What `evaluate` takes only from its command line, for a job that follows the user's own run."""
    values = {key: value for key, value in flatten(recipe.model_dump()) if key.startswith(_OVERRIDABLE)}
    return [_word(key, value) for key, value in values.items() if isinstance(value, Asked) or needs_asking(value)]


def _word(key: str, value: str | list[str]) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def is_code(setting: tuple[str, Any]) -> bool:
    return setting[0] in (*_CODE, "objective") and isinstance(setting[1], Asked)


def stated_network(recipe: Recipe, name: str = "map") -> str | None:
    return kind if isinstance(kind := getattr(recipe, name).kind, Asked) else None
