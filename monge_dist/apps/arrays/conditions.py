"""A conditional map's scores and pictures at each condition."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from monge_dist import MongeError, Problem, Validator
from monge_dist.core.anchors import evenly_spread
from monge_dist.data.labels import Labels
from monge_dist.distributions.grouping import Grouping
from monge_dist.metrics.report import Report
from monge_dist.metrics.two_sample import MOST_ROWS, two_sample_test

_MOST_DRAWN = 16


@torch.no_grad()
def held_out_conditions(transport: Any, grouping: Grouping) -> dict[str, dict[str, float]]:
    """How well each is foretold; and `mismatch_of_nearest`, by the map at the nearest condition that was trained on."""
    anchors, found = grouping.anchors, {}
    for condition, source, target in grouping.held_out:
        x, y = (side.configured(fold=None).sample(MOST_ROWS) for side in (source, target))
        nearest = anchors.points[int(anchors.weights(condition[None]).argmax())]
        own, other = (two_sample_test(*_outputs(transport.at(at), x, y)) for at in (condition, nearest))
        scores = {"mismatch": own.mismatch, "two_sample_p": own.p_value, "mismatch_of_nearest": other.mismatch}
        found[f"{anchors.label(condition)} (held out)"] = {"target_rows": round(target.effective_rows())} | scores
    return found


def diagnose_conditions(transport: Any, problem: Problem, device: torch.device) -> dict[str, dict[str, float]]:
    """On a problem that may have other conditions than the map."""
    return {
        name: Validator(part, device).diagnose_map(view, None).values
        for name, view, part in parts_of(transport, problem)
    }


@torch.no_grad()
def show_conditions(transport: Any, problem: Problem, device: torch.device, found: Report) -> None:
    from monge_dist.metrics.canvas import rendered
    from monge_dist.metrics.scatter import draw_conditions

    assert problem.grouping
    clouds = {}
    for name, view, part in evenly_spread(list(parts_of(transport, problem)), _MOST_DRAWN):
        x, y = Validator(part, device).shown_rows()
        clouds[name] = problem.cost.project(view(x)), problem.cost.project(y)
    for condition, source, target in problem.grouping.held_out[:_MOST_DRAWN]:
        name, (x, y) = problem.grouping.anchors.label(condition), (side.sample(1000) for side in (source, target))
        clouds[f"{name} (held out)"] = _outputs(_at(transport, problem.grouping, condition), x, y)
    pairs = {name: (mapped.cpu().numpy(), y.cpu().numpy()) for name, (mapped, y) in clouds.items()}
    caption = f"The mapped source in red, over the target in grey, at up to {_MOST_DRAWN} conditions, on common axes."
    found.draw("map", caption, lambda: rendered(draw_conditions(pairs)))


def parts_of(transport: Any, problem: Problem) -> Iterator[tuple[str, Any, Problem]]:
    """For each of the problem's conditions: its name, the map there, and the problem there."""
    if not (grouping := problem.grouping):
        yield "", transport, problem
        return
    for point, part in zip(grouping.anchors.points, problem.parts, strict=True):
        yield grouping.anchors.label(point), _at(transport, grouping, point), part


def _at(transport: Any, grouping: Grouping, condition: Any) -> Any:
    if not (own := transport.description.anchors):
        raise MongeError("this map takes no condition")
    values = zip(condition, grouping.anchors.categories, strict=True)
    columns = [np.array([known[int(value)]], object) if known else np.array([value]) for value, known in values]
    return transport.at(Labels(grouping.anchors.names, columns, "the data").encoded(own.names, own.categories))


def _outputs(transport: Any, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As the cost sees them, and in proportion to their masses."""
    if transport.has_masses:
        x = x[torch.multinomial(transport.mass(x).cpu(), len(x), True, generator=torch.Generator().manual_seed(0))]
    mapped = transport.drawing(seed=0)(x).cpu()
    return (normalize(mapped), normalize(y)) if transport.description.on_sphere else (mapped, y)
