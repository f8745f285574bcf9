"""The finished map as one safetensors file, which needs neither the run nor DeepSpeed."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter
from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import RECIPE_TYPES
from monge_dist.core.serialization import DamagedFile, deserialize, serialize
from monge_dist.data.ownership import Ledger
from monge_dist.data.records import Damaged, parsing, read_record
from monge_dist.data.storage import Location
from monge_dist.evaluation.diagnosis import Diagnosis
from monge_dist.networks.building import MapDescription, build_map
from monge_dist.run.folder import MAP_NAME, RECIPE_NAME, RunFolder, read_outline
from monge_dist.run.saved import Progress
from monge_dist.training.checkpoints import Checkpoints, is_checkpoint, read_checkpoint

_TO_EXPORT_AGAIN = "copy it again, or repeat its `train` or `fit` command, which exports it from the last checkpoint"


def save_map(
    transport: nn.Module, description: MapDescription, step: int, diagnosis: Diagnosis, location: Location, steps: int
) -> None:
    """The weights are those of `step`, in a run that finished with `steps` as its train.steps."""
    state: dict[str, object] = {
        "description": description.model_dump(mode="json"),
        "step": step,
        "steps": steps,
        "weights": transport.state_dict(),
    }
    state["diagnosis"] = asdict(diagnosis)
    location.write(serialize("map", state))


class ExportedMap:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        """`run` is a run folder, an exported file or a checkpoint, as a path or an fsspec URL."""
        named = Location.of(run)
        self.location = location = named if named.is_file() else named / MAP_NAME
        if location != named and not location.exists():
            cause = "has no map yet; its `train` command, run again, finishes it"
            raise MongeError(f"{named} {cause if (named / RECIPE_NAME).exists() else 'is not a run folder'}")
        state = _of_checkpoint(location) if is_checkpoint(location) else _of_map(location)
        with parsing(location, _TO_EXPORT_AGAIN):  # formats 1 and 2 have no checksum
            self.description = MapDescription.model_validate(state["description"])
            if self.description.task not in RECIPE_TYPES:
                raise MongeError("its task is unknown")
            self.step, self.steps = int(state["step"]), state.get("steps")
            self.diagnosis = TypeAdapter(Diagnosis).validate_python(state["diagnosis"])
            self.module = build_map(self.description).requires_grad_(False).eval()
            self.module.load_state_dict(state["weights"])
        if location != named and (steps := self._unreached_steps()):
            raise MongeError(
                f"{named} was extended to train.steps={steps} and is not finished; its `train` command, run again, "
                f"finishes it. Until then `apply` and `load` take the earlier map by its file, {location}"
            )
        if location == named and location.is_local and location.name == MAP_NAME:
            with suppress(MongeError):  # the file stands alone
                if steps := self._unreached_steps():
                    print(f"note: {location} is from before its run was extended to {steps} steps", file=sys.stderr)

    def _unreached_steps(self) -> int | None:
        """Those of the run around the map, if it has been given more since the export."""
        folder = self.location.parent
        is_run = RunFolder(folder.path).is_run() if folder.is_local else (folder / "data.json").exists()
        if not (is_run and (recipe := read_outline(folder))) or recipe.train.max_seconds:
            return None
        reached = self.steps or max(self.step, _finished_step(folder, recipe.train.steps))
        return recipe.train.steps if reached < recipe.train.steps else None


def _finished_step(folder: Location, unknown: int) -> int:
    """At which the run last finished, which a map of format 1 or 2 does not say. 0 if it has gone on since."""
    with suppress(Damaged):
        if progress := read_record(folder / "progress.json", Progress, ""):
            return progress.step * (progress.state == "finished")
    return max((step for step, _ in Checkpoints(Ledger(folder / "checkpoints"), 1).newest_first()), default=unknown)


def _of_map(location: Location) -> dict[str, Any]:
    content = location.read()
    try:
        return deserialize("map", content, str(location))
    except DamagedFile as error:
        raise MongeError(f"{error}; {_TO_EXPORT_AGAIN}") from error


def _of_checkpoint(location: Location) -> dict[str, Any]:
    if not (content := read_checkpoint(location)):
        raise MongeError(f"{location} is damaged: its checksum differs from the one in its name")
    state = deserialize("checkpoint", content, str(location))
    if state["description"] is None:
        raise MongeError(f"{location} has format version 1, which does not describe its map; resume the run instead")
    return state | {
        "weights": {name.removeprefix("map."): w for name, w in state["average"].items() if name.startswith("map.")},
        "diagnosis": {"values": {}, "notes": ["A checkpoint has no error estimate."]},
    }
