"""A finished map as one safetensors file, which needs neither the run nor DeepSpeed."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import RECIPE_TYPES
from monge_dist.core.serialization import DamagedFile, deserialize, serialize
from monge_dist.data.records import parsing
from monge_dist.data.storage import Location
from monge_dist.metrics.diagnosis import Diagnosis
from monge_dist.nn.building import MapDescription
from monge_dist.training.checkpoints import is_checkpoint, read_checkpoint

TO_EXPORT_AGAIN = "copy it again, or repeat its `train` or `fit` command, which exports it from the last checkpoint"


@dataclass(frozen=True)
class SavedMap:
    description: MapDescription
    weights: dict[str, dict[str, Tensor]]  # of the `map`, and of any `potential` and rules for the `columns`
    diagnosis: Diagnosis
    step: int  # whose weights these are
    steps: int | None = None  # the run's train.steps when it finished

    def content(self) -> bytes:
        state = {"description": self.description.model_dump(mode="json"), "step": self.step, "steps": self.steps}
        weights = {"weights": self.weights["map"], "potential": self.weights.get("potential")}
        weights["columns"] = self.weights.get("columns")
        return serialize("map", state | weights | {"diagnosis": asdict(self.diagnosis)})

    @staticmethod
    def read(file: Location) -> "SavedMap":
        """Of an exported map or a checkpoint."""
        state = _of_checkpoint(file) if is_checkpoint(file) else _of_map(file)
        with parsing(file, TO_EXPORT_AGAIN):  # formats 1 and 2 have no checksum
            description = MapDescription.model_validate(state["description"])
            if description.task not in RECIPE_TYPES:
                raise MongeError("its task is unknown")
            weights = {"map": state["weights"]} | ({"potential": state["potential"]} if description.potential else {})
            weights |= {"columns": state["columns"]} if state.get("columns") else {}
            diagnosis = TypeAdapter(Diagnosis).validate_python(state["diagnosis"])
            return SavedMap(description, weights, diagnosis, int(state["step"]), state.get("steps"))


def _of_map(file: Location) -> dict[str, Any]:
    content = file.read()
    try:
        return deserialize("map", content, str(file))
    except DamagedFile as error:
        raise MongeError(f"{error}; {TO_EXPORT_AGAIN}") from error


def _of_checkpoint(file: Location) -> dict[str, Any]:
    if not (content := read_checkpoint(file)):
        raise MongeError(f"{file} is damaged: its checksum differs from the one in its name")
    state = deserialize("checkpoint", content, str(file))
    if state["description"] is None:
        raise MongeError(f"{file} has format version 1, which does not describe its map; resume the run instead")
    weights = {
        key: {name.removeprefix(prefix): w for name, w in state["average"].items() if name.startswith(prefix)}
        for key, prefix in (("weights", "map."), ("potential", "potential."))
    }
    notes = ["A checkpoint has no error estimate."]
    if state["description"].get("stochastic"):
        notes.append("Only the end of a run tunes a variety below 1, and corrects the map by a few pairs.")
    return state | weights | {"diagnosis": {"values": {}, "notes": notes}}
