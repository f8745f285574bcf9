"""The closed form that won the contest, refitted on all rows, and how wrong it is."""

from functools import cached_property

import torch
from torch import Tensor, nn

from monge_dist.distributions.base import SAMPLE_ROWS
from monge_dist.metrics.diagnosis import Diagnosis, diagnose
from monge_dist.metrics.duality import Gaps
from monge_dist.metrics.error_estimate import (
    ErrorEstimate,
    detour_of,
    estimate_error,
    nonlinear_misfits,
)
from monge_dist.metrics.estimates import Estimate
from monge_dist.metrics.two_sample import two_sample_test
from monge_dist.solvers.contest import FOLDS, Contest

_MOST_VALUES = 2**22
_NOTABLE_MOVE = 1e-3  # of the variance, by the column rules


class Champion:
    @torch.no_grad()
    def __init__(self, contest: Contest) -> None:
        self.contest, self.cost, self.whole = contest, contest.problem.host_cost, contest.whole
        self.form = contest.champion_on(self.whole)
        self.rules = self.whole.rules_for(self.form)
        self.transport = nn.Sequential(self.form, *filter(None, [self.rules]))
        self.x, self.y = (
            side.rows[: min(SAMPLE_ROWS, _MOST_VALUES // self.whole.forms.dim)]
            for side in (self.whole.source, self.whole.target)
        )
        self.mapped = self.cost.project(self.transport(self.x))
        self.is_moved = bool(self.rules) and is_notable(self.form(self.x), self.mapped)

    @cached_property
    def misfits(self) -> list[Estimate]:
        return nonlinear_misfits(*map(self.whole.target.clip, (self.mapped, self.y)))

    @property
    def is_too_stiff(self) -> bool:
        """Whether all the rows show that it cannot be the true map. The few held-out ones often do not."""
        is_snapped = self.rules and len(self.rules.whole) + len(self.rules.leveled)
        return (self.is_moved and not is_snapped) or any(found.value > (found.margin or 0) for found in self.misfits)

    @cached_property
    def trials(self) -> list[tuple[Tensor, Tensor]]:
        """Each fold's outputs on its held-out rows, and its held-out target."""
        return [(fold.finished(self.contest.champion_on(fold)), fold.held_out[1]) for fold in self.contest.folds]

    @cached_property
    def estimate(self) -> ErrorEstimate:
        clip, held_out = self.whole.target.clip, torch.cat([fold.held_out[0] for fold in self.contest.folds])
        moves = self.cost.project(self.transport(held_out)) - torch.cat([mapped for mapped, _ in self.trials])
        sampling = (FOLDS - 1) * float(moves.square().sum(dim=1).mean())  # the jackknife
        detour = 0 if self.form.is_optimal and not self.is_moved else detour_of(self.cost, self.x, self.mapped)
        return estimate_error([(clip(a), b) for a, b in self.trials], self.misfits, clip(self.y), sampling, detour)

    @torch.no_grad()
    def diagnose(self, why_no_estimate: str | None) -> Diagnosis:
        transport_cost, test = float(self.cost(self.x, self.mapped).mean()), two_sample_test(*self.trials[0])
        if why_no_estimate:
            return diagnose(transport_cost, test, None, why_no_estimate)
        return diagnose(
            transport_cost, test, Gaps(0, self.estimate.percent / self.contest.percent_for_dual), self.estimate
        )


def is_notable(before: Tensor, after: Tensor) -> bool:
    return bool((after - before).square().sum(dim=1).mean() > _NOTABLE_MOVE * after.var(dim=0).sum())
