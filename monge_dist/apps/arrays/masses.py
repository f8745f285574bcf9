"""An unbalanced map's masses, and how they depend on τ."""

from typing import Any

import numpy as np
import torch

from monge_dist import Problem
from monge_dist.apps.arrays.conditions import parts_of
from monge_dist.core.anchors import evenly_spread
from monge_dist.metrics.report import Report

_FACTORS = (0.1, 0.3, 1, 3, 10)  # of τ
_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_MOST_CONDITIONS = 4


@torch.no_grad()
def show_masses(transport: Any, problem: Problem, found: Report) -> None:
    from monge_dist.metrics.canvas import rendered
    from monge_dist.metrics.mass_charts import draw_masses

    panels = {}
    for name, view, part in evenly_spread(list(parts_of(transport, problem)), _MOST_CONDITIONS):
        assert part.balanced.rebalanced
        plan = part.balanced.rebalanced.coarse()
        shares, curve = plan.source.shares.numpy(), []
        for tau in (factor * plan.tau for factor in _FACTORS):
            own = plan.plan_at(tau)
            order = own.mass.argsort().numpy()
            quantiles = np.interp(_LEVELS, shares[order].cumsum(), own.mass.numpy()[order])
            curve.append({"tau": tau, "transport_cost": own.cost, "mass_quantiles": quantiles.tolist()})
        x = part.source.sample(1500)
        panels[name] = problem.cost.project(x).numpy(), view.mass(x).cpu().numpy(), curve
        found.details.setdefault("mass_against_tau", {})[name or "all"] = curve
        found.facts["tau"] = plan.tau
    caption = (
        "Left: the source, coloured by its mass. Right: the masses' median, and their middle 50 and 90 %, at other "
        "values of τ. Trust a growth that holds over a range of them."
    )
    found.draw("mass", caption, lambda: rendered(draw_masses(panels)))
