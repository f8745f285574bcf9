"""A finished map on the user's own files."""

from functools import partial
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.trust import asked
from monge_dist.core.hardware import default_device
from monge_dist.data.storage import Location
from monge_dist.launch.export import map_file, open_map
from monge_dist.launch.kept_files import check_replaceable
from monge_dist.launch.kinds import KINDS


def apply(
    run: str,
    source: str,
    out: str,
    masks: str | None,
    network: str | None,
    at: float | None,
    inverse: bool,
    draws: dict[str, Any],
    mean: bool,
) -> str:
    """Returns what it wrote, in words. `draws` are the stated arguments of `sample`."""
    if inverse + (at is not None) + bool(draws) + mean > 1:
        raise MongeError("--inverse, --at, --mean and the options for draws cannot go together")
    transport = open_map(run, {"map": asked(network)}).to(default_device()).followed_to(at, inverse)
    if not transport.epsilon and draws:
        raise MongeError("this map is deterministic, so it has no draws to set; fit one with --epsilon")
    if transport.epsilon and at is None:
        transport = transport.averaging() if mean else transport.drawing(**{"seed": 0} | draws)
    check = partial(check_replaceable, map_file(run), [source, *filter(None, [masks])])
    check([Location.of(out)])
    if masks and transport.description.task != "inpainting":
        raise MongeError("--masks is for inpainting maps")
    return KINDS[transport.description.task].apply(transport, source, out, masks, check)
