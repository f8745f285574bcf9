"""The report of a map between two sets of vectors."""

from contextlib import suppress

import torch

from monge_dist import MongeError, Problem, TransportMap, Validator
from monge_dist.core.points import vectors
from monge_dist.engines.world import World
from monge_dist.metrics.report import Report


@torch.no_grad()
def with_figures(transport: TransportMap, validator: Validator) -> Report:
    from monge_dist.metrics.canvas import rendered
    from monge_dist.metrics.column_charts import MOST_DRAWN, column_table, draw_columns
    from monge_dist.metrics.scatter import draw_map

    (points, rows), problem, found = validator.shown_rows(), validator.problem, Report("Monge map")
    x, mapped, y = (
        problem.cost.project(side).double().cpu().numpy() for side in (vectors(points), transport(points), rows)
    )
    caption = "Data of more than two dimensions are shown on their principal axes."
    found.draw("map", caption, lambda: rendered(draw_map(x, mapped, y)))
    if not problem.cost.on_sphere:
        names = problem.target.names or problem.source.names or []
        names = names if len(names) == y.shape[1] else [f"column {n + 1}" for n in range(y.shape[1])]
        sides = ({"source": x} if x.shape[1] == y.shape[1] else {}) | {"mapped": mapped, "target": y}
        found.tables["Columns"] = column_table(names, sides)
        caption = f"The columns; of more than {MOST_DRAWN}, those that fit worst. The source has its own height."
        found.draw("columns", caption, lambda: rendered(draw_columns(names, sides)))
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
    found, diagnosis = with_figures(transport, validator), validator.examine(transport, potential)
    found.diagnosis, found.notes = diagnosis.values, diagnosis.notes
    if transport.rules and (share := float(transport.is_far(problem.source.sample(20_000)).double().mean())):
        found.notes.append(f"{share:.2%} of the source's rows lie far outside those that the map was fitted to.")
    return found
