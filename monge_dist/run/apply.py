"""A finished map on the user's own files."""

from functools import partial

from monge_dist.config.errors import MongeError
from monge_dist.core.hardware import default_device
from monge_dist.data.storage import Location
from monge_dist.run.export import ExportedMap
from monge_dist.run.kept_files import check_replaceable
from monge_dist.run.kinds import KINDS


def apply(run: str, source: str, out: str, masks: str | None = None) -> str:
    """Returns what it wrote, in words."""
    exported = ExportedMap(run)
    check = partial(check_replaceable, exported.location, [source, *filter(None, [masks])])
    check([Location.of(out)])
    description = exported.description
    if masks and description.task != "inpainting":
        raise MongeError("--masks is for inpainting maps")
    return KINDS[description.task].apply(exported.module.to(default_device()), description, source, out, masks, check)
