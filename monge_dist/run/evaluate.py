"""Score a finished run, and write its report."""

import json
import shlex
from collections.abc import Mapping
from functools import partial
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import flatten, override, parse_recipe
from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.config.trust import Asked, asked, needs_asking
from monge_dist.run.folder import RunFolder
from monge_dist.run.kinds import KINDS
from monge_dist.run.launcher import on_ranks
from monge_dist.run.needs import meet, needs

_DATA_PLACES = ("data.shards", "data.source", "data.target", "data.land", "data.mask_files")
_OVERRIDABLE = ("evaluate.", "decoder.", "engine.device", "cost.name", "data.skip_budget", *_DATA_PLACES)
_OF_TRAINING_ALONE = ("data.cache", "checkpoint.url")
_PATIENCE_SECONDS = 86_400  # the other ranks wait while the first fits the baselines


def recipe_for_use(folder: RunFolder, overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe, with other settings for looking at its map. Only `overrides` can ask for code."""
    stated = dict(flatten(overrides))
    if refused := [key for key in stated if not key.startswith(_OVERRIDABLE)]:
        raise MongeError(
            f"{refused[0]} cannot change after training; "
            f"only evaluate.*, decoder.*, engine.device, cost.name, data.skip_budget and {', '.join(_DATA_PLACES)} can"
        )
    saved = dict(flatten(folder.read_tables()))
    if "cost.name" in stated and not (":" in str(stated["cost.name"]) and ":" in str(saved.get("cost.name"))):
        raise MongeError("the cost cannot change after training; name it only if the run's is a module:callable")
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


def evaluate(folder: RunFolder, overrides: Mapping[str, Any], nproc: int | None = None) -> None:
    recipe = recipe_for_use(folder, overrides)
    on_ranks(partial(_evaluate_here, folder, recipe), nproc, recipe.engine.device)


def _evaluate_here(folder: RunFolder, recipe: Recipe) -> bool:
    from monge_dist.engines.world import join_world
    from monge_dist.evaluation.report import Report
    from monge_dist.run.export import ExportedMap

    exported, kind = ExportedMap(folder.path), KINDS[recipe.task]
    with join_world(EngineSpec(device=recipe.engine.device, timeout=_PATIENCE_SECONDS)) as world:
        if not (world.is_main or kind.reports_on_all_ranks):
            return True
        report = Report("Monge map")  # without a report of its own, a task wrote this one when training ended
        if kind.report:
            inputs = kind.open_inputs(recipe, folder)
            folder.check_same_data(inputs.fingerprint)
            # The report itself says which metrics lack their weights.
            meet(needs(recipe, getattr(inputs, "manifest", None), trains=False, evaluates=True), fetches=True)
            report = kind.report(recipe, inputs, exported.module.to(world.device), exported.description, world)
        if world.is_main:
            report = report.of_run(folder.path.name, exported.step, exported.diagnosis)
            if kind.report:
                folder.write(report.files())
            print(f"{report}\nreport: {folder.path / 'report.html'}")
    return True
