"""A finished map on the user's own files."""

from monge_dist.config.errors import MongeError
from monge_dist.core.hardware import default_device
from monge_dist.data.storage import Location
from monge_dist.run.export import ExportedMap
from monge_dist.run.kinds import KINDS


def apply(run: str, source: str, out: str, masks: str | None = None) -> str:
    """Returns what it wrote, in words."""
    exported, destination = ExportedMap(run), Location.of(out)
    if destination in (Location.of(source), exported.location, masks and Location.of(masks)):
        raise MongeError(f"--out would overwrite {destination}, which is being read; choose another")
    description = exported.description
    if masks and description.task != "inpainting":
        raise MongeError("--masks is for inpainting maps")
    return KINDS[description.task].apply(exported.module.to(default_device()), description, source, out, masks)
