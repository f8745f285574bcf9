"""A finished map as one safetensors file, which needs neither the run nor DeepSpeed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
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

_EXTRAS = ("columns", "mass")
TO_EXPORT_AGAIN = "copy it again, or repeat its `train` or `fit` command, which exports it from the last checkpoint"


@dataclass(frozen=True)
class SavedMap:
    description: MapDescription
    weights: dict[str, dict[str, Tensor]]  # of the `map`, and any `potential`, `mass` and rules for the `columns`
    diagnosis: Diagnosis
    step: int  # whose weights these are
    steps: int | None = None  # the run's train.steps when it finished

    def content(self) -> bytes:
        state = {"description": self.description.model_dump(mode="json"), "step": self.step, "steps": self.steps}
        weights = {"weights": self.weights["map"], "potential": self.weights.get("potential")}
        weights |= {name: self.weights.get(name) for name in _EXTRAS}
        return serialize("map", state | weights | {"diagnosis": asdict(self.diagnosis)})

    def parts(self) -> Iterator["SavedMap"]:
        """Of a conditional map: the one at each anchor."""
        about = self.description
        weights: dict[str, dict] = defaultdict(lambda: defaultdict(dict))
        for name, tensors in self.weights.items():
            for key, tensor in tensors.items():
                number, _, own_key = key.partition(".")
                weights[number][name][own_key] = tensor
        for place, part in enumerate(about.parts):
            own = about.model_copy(update={"anchors": None, "parts": [], "stochastic": part.stochastic})
            own = own.of_form(part.closed_form) if part.closed_form else own
            yield replace(self, description=own, weights=dict(weights[str(place)]))

    @staticmethod
    def joined_weights(parts: Sequence[dict[str, dict[str, Tensor]]]) -> dict[str, dict[str, Tensor]]:
        return {
            name: {f"{n}.{key}": w for n, part in enumerate(parts) for key, w in part.get(name, {}).items()}
            for name in dict.fromkeys(name for part in parts for name in part)
        }

    @staticmethod
    def read(file: Location) -> "SavedMap":
        """Of an exported map or a checkpoint."""
        state = _of_checkpoint(file) if is_checkpoint(file) else _of_map(file)
        with parsing(file, TO_EXPORT_AGAIN):  # formats 1 and 2 have no checksum
            description = MapDescription.model_validate(state["description"])
            if description.task not in RECIPE_TYPES:
                raise MongeError("its task is unknown")
            weights = {"map": state["weights"]} | ({"potential": state["potential"]} if description.potential else {})
            weights |= {name: state[name] for name in _EXTRAS if state.get(name)}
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
