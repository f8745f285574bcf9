"""A finished map on the user's own files."""

from functools import partial

from monge_dist.config.errors import MongeError
from monge_dist.config.trust import asked
from monge_dist.core.hardware import default_device
from monge_dist.data.storage import Location
from monge_dist.launch.export import map_file, open_map
from monge_dist.launch.kept_files import check_replaceable
from monge_dist.launch.kinds import KINDS


def apply(
    run: str, source: str, out: str, masks: str | None, network: str | None, at: float | None, inverse: bool
) -> str:
    """Returns what it wrote, in words."""
    if inverse and at is not None:
        raise MongeError("--inverse and --at cannot go together")
    transport = open_map(run, {"map": asked(network)}).to(default_device()).followed_to(at, inverse)
    check = partial(check_replaceable, map_file(run), [source, *filter(None, [masks])])
    check([Location.of(out)])
    if masks and transport.description.task != "inpainting":
        raise MongeError("--masks is for inpainting maps")
    return KINDS[transport.description.task].apply(transport, source, out, masks, check)
