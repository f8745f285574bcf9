"""The finished map as one safetensors file, which needs neither the run nor DeepSpeed."""

import os
from dataclasses import asdict
from typing import Any

from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.data.storage import Location
from monge_dist.evaluation.diagnosis import Diagnosis
from monge_dist.networks.building import MapDescription, build_map
from monge_dist.run.folder import MAP_NAME
from monge_dist.training.checkpoints import is_checkpoint, read_checkpoint


def save_map(
    transport: nn.Module, description: MapDescription, step: int, diagnosis: Diagnosis, location: Location
) -> None:
    state: dict[str, object] = {
        "description": description.model_dump(mode="json"),
        "step": step,
        "weights": transport.state_dict(),
    }
    state["diagnosis"] = asdict(diagnosis)
    location.write(serialize("map", state))


class ExportedMap:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        """`run` is a run folder, an exported file or a checkpoint, as a path or an fsspec URL."""
        location = Location.of(run)
        if not location.is_file():
            folder, location = location, location / MAP_NAME
            if not location.exists():
                cause = "has no map yet; its `train` command, run again, finishes it"
                raise MongeError(f"{folder} {cause if (folder / 'recipe.toml').exists() else 'is not a run folder'}")
        self.location = location
        state = (
            _of_checkpoint(location) if is_checkpoint(location) else deserialize("map", location.read(), str(location))
        )
        self.description = MapDescription.model_validate(state["description"])
        self.step: int = state["step"]
        self.diagnosis = Diagnosis(**state["diagnosis"])
        self.module = build_map(self.description).requires_grad_(False).eval()
        self.module.load_state_dict(state["weights"])


def _of_checkpoint(location: Location) -> dict[str, Any]:
    state = deserialize("checkpoint", read_checkpoint(location) or b"", str(location))
    if state["description"] is None:
        raise MongeError(f"{location} has format version 1, which does not describe its map; resume the run instead")
    return state | {
        "weights": {name.removeprefix("map."): w for name, w in state["average"].items() if name.startswith("map.")},
        "diagnosis": {"values": {}, "notes": ["A checkpoint has no error estimate."]},
    }
