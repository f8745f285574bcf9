"""A finished map on the user's own files."""

import sys
import warnings
from functools import partial
from typing import Any

from monge_dist.apps.arrays.apply import holds_captions
from monge_dist.config.errors import MongeError, printable
from monge_dist.config.trust import asked
from monge_dist.core.hardware import default_device
from monge_dist.data.storage import Location
from monge_dist.data.tables import open_sheet
from monge_dist.launch.kept_files import check_replaceable
from monge_dist.launch.kinds import KINDS
from monge_dist.launch.map_files import map_file, open_map
from monge_dist.maps.conditional import ConditionalMap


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
    condition: str | None = None,
) -> str:
    """Returns what it wrote, in words. `draws` are the stated arguments of `sample`."""
    if inverse + (at is not None) + bool(draws) + mean > 1:
        raise MongeError("--inverse, --at, --mean and the options for draws cannot go together")
    transport = open_map(run, {"map": asked(network)}).to(default_device())
    if isinstance(transport, ConditionalMap):
        transport = _given(transport, condition, source, inverse)
    elif condition is not None:
        raise MongeError("this map takes no condition; fit one with --target-condition")
    transport = transport.followed_to(at, inverse)
    if not transport.epsilon and draws:
        raise MongeError("this map is deterministic, so it has no draws to set; fit one with --epsilon")
    if transport.epsilon and at is None:
        transport = transport.averaging() if mean else transport.drawing(**{"seed": 0} | draws)
    check = partial(check_replaceable, map_file(run), [source, *filter(None, [masks])])
    check([Location.of(out)])
    if masks and transport.description.task != "inpainting":
        raise MongeError("--masks is for inpainting maps")
    return KINDS[transport.description.task].apply(transport, source, out, masks, check)


def _given(transport: ConditionalMap, condition: str | None, source: str, inverse: bool) -> ConditionalMap:
    about = transport.description
    is_table = Location.of(source).is_file() and not holds_captions(Location.of(source), about)
    sheet = open_sheet(source, about.source_names, about.representation) if is_table else None
    with warnings.catch_warnings(record=True, action="always") as caught:
        view = transport.given(condition, sheet, transport.anchors.names if inverse else None)
    for warning in caught:
        print(f"warning: {printable(str(warning.message))}", file=sys.stderr)
    return view
