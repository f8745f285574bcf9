"""Score a finished run, and write its report."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import flatten, override, parse_recipe
from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.run.folder import RunFolder
from monge_dist.run.kinds import KINDS
from monge_dist.run.launcher import on_ranks
from monge_dist.run.needs import meet, needs

_OVERRIDABLE = ("evaluate.", "decoder.", "engine.device", "data.shards", "data.source", "data.target", "data.land")
_PATIENCE_SECONDS = 86_400  # the other ranks wait while the first fits the baselines


def recipe_for_use(folder: RunFolder, overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe, with other settings for looking at its map."""
    if refused := [key for key, _ in flatten(overrides) if not key.startswith(_OVERRIDABLE)]:
        raise MongeError(
            f"{refused[0]} cannot change after training; "
            "only evaluate.*, decoder.*, engine.device and the data's place can"
        )
    tables = folder.read_tables()
    tables.get("data", {}).pop("cache", None)  # it belongs to the nodes that trained
    if tables.get("engine", {}).get("device") == "cuda":  # a map from a GPU can be looked at anywhere
        del tables["engine"]["device"]
    return parse_recipe(override(tables, overrides))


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
                report.write(folder.path)
            print(f"{report}\nreport: {folder.path / 'report.html'}")
    return True
