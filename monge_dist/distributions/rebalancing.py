"""An unbalanced problem as a balanced one: its Monge map is that between its plan's two marginals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import Cost, all_quadratic
from monge_dist.core.unbalanced import Relaxed, relax, usual_tau
from monge_dist.data.tables.table import in_chunks
from monge_dist.distributions.arrays import ArrayDistribution
from monge_dist.distributions.base import Distribution

_POINTS, _FEW_POINTS = 2048, 512
_MOST_STREAMED_ROWS, _MOST_STREAMED_VALUES = 2**18, 2**26


class Cells:
    """Some rows of a side, each with the share of the rows that lie nearest to it. So no cluster's share is off."""

    def __init__(self, side: Distribution, cost: Cost, count: int = _POINTS) -> None:
        if side.token_dim:
            raise MongeError("an unbalanced map reads pooled embeddings; leave map.kind unset")
        table = side.as_table(min(_MOST_STREAMED_ROWS, _MOST_STREAMED_VALUES // side.dim))
        assert isinstance(table, ArrayDistribution)
        if table is not side:
            note = f"The unbalanced map is fitted to {len(table.samples.values):,} rows of {side.origin}."
            table = table.configured(notes=[note], fold=0, held_out_share=side.held_out_share)
        self.table, samples = table, table.samples
        self.weights = np.ones(len(samples.values)) if samples.weights is None else samples.weights
        firsts = np.unique(samples.groups[self.weights > 0], return_index=True)[1]
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(self.weights > 0)[firsts])[:count]
        points = cost.project(torch.tensor(samples.values[np.sort(chosen)], dtype=torch.float64))
        centre = points.median(dim=0).values
        pieces = (piece for chunk in in_chunks(samples.values) for piece in torch.tensor(chunk).double().split(2048))
        nearest = torch.cat([torch.cdist(cost.project(p) - centre, points - centre).argmin(dim=1) for p in pieces])
        used, self.cells = np.unique(nearest.numpy(), return_inverse=True)
        shares = torch.from_numpy(np.bincount(self.cells, self.weights)).clamp(min=1e-300)
        self.points, self.shares = points[torch.from_numpy(used)], shares / shares.sum()

    def reweighted(self, factors: Tensor) -> Distribution:
        # Rounded, so that another machine resamples the same rows.
        return self.table.reweighted(self.weights * factors.float().bfloat16().double().numpy()[self.cells])


@dataclass
class Rebalancing:
    source: Cells
    target: Cells
    cost: Cost  # for fp64 tensors on the host
    epsilon: float | None
    stated_tau: float | None

    @cached_property
    def costs(self) -> Tensor:
        x, y = self.source.points, self.target.points
        costs = all_quadratic(x, y) if self.cost.is_quadratic else self.cost.pairwise(x, y)
        return costs.nan_to_num(1e30, 1e30)

    @cached_property
    def tau(self) -> float:
        return self.stated_tau or usual_tau(self.costs)

    @cached_property
    def plan(self) -> Relaxed:
        return self.plan_at(self.tau)

    def plan_at(self, tau: float) -> Relaxed:
        return relax(self.costs, self.source.shares, self.target.shares, tau, self.epsilon)

    def coarse(self) -> "Rebalancing":
        """On fewer points, to try other values of τ."""
        source, target = (Cells(side.table, self.cost, _FEW_POINTS) for side in (self.source, self.target))
        return Rebalancing(source, target, self.cost, self.epsilon, self.tau)

    def sides(self) -> tuple[Distribution, Distribution]:
        source, target = self.source.reweighted(self.plan.source), self.target.reweighted(self.plan.target)
        del self.costs  # a problem may have hundreds of conditions
        if (rows := min(source.effective_rows(), target.effective_rows())) < 5:
            raise MongeError(f"at τ = {self.tau:g} the plan rests on {rows:.0f} rows a side; raise `unbalanced`")
        return source, target
