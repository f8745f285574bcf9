"""The report of a map between two sets of vectors."""

from collections.abc import Callable
from contextlib import suppress

import torch
from PIL import Image

from monge_dist import MongeError, Problem, TransportMap, Validator
from monge_dist.core.points import vectors
from monge_dist.engines.world import World
from monge_dist.metrics.report import Report


def with_figure(transport: Callable, validator: Validator) -> Report:
    @torch.no_grad()
    def picture() -> Image.Image:
        from monge_dist.metrics.canvas import rendered
        from monge_dist.metrics.scatter import draw_map

        (x, y), project = validator.shown_rows(), validator.problem.cost.project
        return rendered(draw_map(*(project(side).cpu().numpy() for side in (vectors(x), transport(x), y))))

    found = Report("Monge map")
    found.draw("map", "Data of more than two dimensions are shown on their principal axes.", picture)
    return found


def report(_: object, problem: Problem, transport: TransportMap, world: World) -> Report:
    """For a checkpoint, or on other data."""
    about, names = transport.description, (problem.source.names, problem.target.names)
    if any(
        own and other and own != other
        for own, other in zip((about.source_names, about.target_names), names, strict=True)
    ):
        raise MongeError(f"the map is from the columns {about.source_names} to {about.target_names}\n{problem.account}")
    validator, potential = Validator(problem, world.device), None
    with suppress(MongeError):
        potential = transport.potential_function()
    found, diagnosis = with_figure(transport, validator), validator.examine(transport, potential)
    found.diagnosis, found.notes = diagnosis.values, diagnosis.notes
    return found
