"""The report of a map between two sets of vectors."""

from contextlib import suppress
from statistics import fmean

import torch

from monge_dist import MongeError, Problem, TransportMap, Validator
from monge_dist.apps.arrays.conditions import diagnose_conditions, show_conditions
from monge_dist.apps.arrays.masses import show_masses
from monge_dist.core.points import vectors
from monge_dist.engines.world import World
from monge_dist.metrics.report import Report


@torch.no_grad()
def with_figures(transport: TransportMap, problem: Problem, device: torch.device) -> Report:
    found = Report("Monge map")
    if problem.grouping:
        show_conditions(transport, problem, device, found)
    else:
        _show_map(transport, Validator(problem, device), found)
    if problem.unbalanced and transport.has_masses:
        show_masses(transport, problem, found)
    return found


def _show_map(transport: TransportMap, validator: Validator, found: Report) -> None:
    from monge_dist.metrics.canvas import rendered
    from monge_dist.metrics.column_charts import MOST_DRAWN, column_table, draw_columns
    from monge_dist.metrics.scatter import draw_map

    (points, rows), problem = validator.shown_rows(), validator.problem
    x, mapped, y = (
        problem.cost.project(side).double().cpu().numpy() for side in (vectors(points), transport(points), rows)
    )
    caption = "Data of more than two dimensions are shown on their principal axes."
    caption += " Both sides are weighted as the unbalanced plan has them." * bool(problem.rebalanced)
    found.draw("map", caption, lambda: rendered(draw_map(x, mapped, y)))
    if not problem.cost.on_sphere:
        names = problem.target.names or problem.source.names or []
        names = names if len(names) == y.shape[1] else [f"column {n + 1}" for n in range(y.shape[1])]
        sides = ({"source": x} if x.shape[1] == y.shape[1] else {}) | {"mapped": mapped, "target": y}
        found.tables["Columns"] = column_table(names, sides)
        caption = f"The columns; of more than {MOST_DRAWN}, those that fit worst. The source has its own height."
        found.draw("columns", caption, lambda: rendered(draw_columns(names, sides)))


def report(_: object, problem: Problem, transport: TransportMap, world: World) -> Report:
    """For a checkpoint, or on other data."""
    about, names = transport.description, (problem.source.names, problem.target.names)
    if any(
        own and other and own != other
        for own, other in zip((about.source_names, about.target_names), names, strict=True)
    ):
        raise MongeError(f"the map is from the columns {about.source_names} to {about.target_names}\n{problem.account}")
    found, potential = with_figures(transport, problem, world.device), None
    if problem.grouping:
        found.conditions = diagnose_conditions(transport, problem, world.device)
        found.diagnosis = {"mismatch": fmean(own["mismatch"] for own in found.conditions.values())}
        return found
    with suppress(MongeError):
        potential = transport.potential_function()
    diagnosis = Validator(problem, world.device).diagnose_map(transport, potential)
    found.diagnosis, found.notes = diagnosis.values, found.notes + diagnosis.notes
    if transport.rules and (share := float(transport.is_far(problem.source.sample(20_000)).double().mean())):
        found.notes.append(f"{share:.2%} of the source's rows lie far outside those that the map was fitted to.")
    return found
