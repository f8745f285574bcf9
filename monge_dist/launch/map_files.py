"""Finding a run's finished map, and opening it."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from monge_dist.config.errors import MongeError
from monge_dist.config.trust import Given
from monge_dist.core.costs import Cost
from monge_dist.data.ownership import Ledger
from monge_dist.data.records import Damaged, parsing, read_record
from monge_dist.data.storage import Location
from monge_dist.launch.folder import MAP_NAME, RECIPE_NAME, RunFolder, read_outline
from monge_dist.launch.saved import Progress
from monge_dist.maps.conditional import restore
from monge_dist.maps.saved import TO_EXPORT_AGAIN, SavedMap
from monge_dist.maps.transport_map import TransportMap
from monge_dist.training.checkpoints import Checkpoints

Run = str | os.PathLike[str]
"""A run folder, an exported file or a checkpoint, as a path or an fsspec URL."""


def map_file(run: Run) -> Location:
    if (named := Location.of(run)).is_file():
        return named
    if not (named / MAP_NAME).exists():
        cause = "has no map yet; its `train` command, run again, finishes it"
        raise MongeError(f"{named} {cause if (named / RECIPE_NAME).exists() else 'is not a run folder'}")
    return named / MAP_NAME


def read_map(run: Run) -> SavedMap:
    if isinstance(run, Given):
        return run.value.as_saved()
    saved, named = SavedMap.read(file := map_file(run)), Location.of(run)
    if file != named and (steps := _unreached_steps(saved, named)):
        raise MongeError(
            f"{named} was extended to train.steps={steps} and is not finished; its `train` command, run again, "
            f"finishes it. Until then `apply` and `load` take the earlier map by its file, {file}"
        )
    if file == named and file.is_local and file.name == MAP_NAME:
        with suppress(MongeError):  # the file stands alone
            if steps := _unreached_steps(saved, file.parent):
                print(f"note: {file} is from before its run was extended to {steps} steps", file=sys.stderr)
    return saved


def open_map(run: Run, kinds: Mapping[str, str | None] | None = None, cost: Cost | None = None) -> TransportMap:
    """`kinds` are the user's own networks, as `map` and `potential`. A file alone never imports them."""
    saved, changes = read_map(run), {}
    for name, field in (("map", "network"), ("potential", "potential")):
        spec, kind = getattr(saved.description, field), (kinds or {}).get(name)
        if spec and ":" in spec.kind and kind:
            changes[field] = spec.model_copy(update={"kind": kind})
    if ":" in (own := saved.description.network.kind) and "network" not in changes:
        raise MongeError(
            f"the map's network is the Python code {own}, and a file alone never imports code; if you trust it, "
            "name it: as map= to `load`, --map to `apply`, and map.kind= to `evaluate` and `generate`"
        )
    advice = "give it the network that it was trained with" if changes else TO_EXPORT_AGAIN
    with parsing(map_file(run), advice):
        return restore(replace(saved, description=saved.description.model_copy(update=changes)), cost)


def _unreached_steps(saved: SavedMap, folder: Location) -> int | None:
    """Those of the run around the map, if it has been given more since the export."""
    is_run = RunFolder(folder.path).is_run() if folder.is_local else (folder / "data.json").exists()
    if not (is_run and (recipe := read_outline(folder))) or recipe.train.max_seconds:
        return None
    reached = saved.steps or max(saved.step, _finished_step(folder, recipe.train.steps))
    return recipe.train.steps if reached < recipe.train.steps else None


def _finished_step(folder: Location, unknown: int) -> int:
    """At which the run last finished, which a map of format 1 or 2 does not say. 0 if it has gone on since."""
    with suppress(Damaged):
        if progress := read_record(folder / "progress.json", Progress, ""):
            return progress.step * (progress.state == "finished")
    return max((step for step, _ in Checkpoints(Ledger(folder / "checkpoints"), 1).newest_first()), default=unknown)
