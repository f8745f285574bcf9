"""max over f, min over T of  L(T, f) = E[c(x, T(x)) − f(T(x))] + E[f(y)]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.hardware import default_device
from monge_dist.core.linear_start import LinearStart, cheapest_linear_start
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Phase, RowFunction, Stream
from monge_dist.distributions.base import SAMPLE_ROWS
from monge_dist.metrics.duality import DualPair
from monge_dist.nn.standard import StandardMap, cosine_start
from monge_dist.solvers.base import Solver

CLOSED_FORM = "its closed-form start"
_START_ROWS = 4096


class SaddleSolver(Solver):
    """max_f min_T E[c(x, T(x)) − f(T(x))] + E[f(y)], for any cost. T and f take turns.

    T is a linear map plus a network, and f a quadratic plus a network. They start from the best linear map.
    """

    has_potential = True

    def build(self) -> dict[str, Any]:
        is_warm = self.settings.start.kind == "gaussian"
        transport, potential = self.new_map(), self.new_potential()
        self.standardize(transport)
        potential.target.load_state_dict(transport.target.state_dict())
        start = self._linear_start(transport)
        potential.gain.fill_(start.steepness * len(start.slope) ** 0.5)
        if is_warm:
            transport.linear.copy_(start.linear)
            potential.slope.copy_(start.slope)
            potential.curvature.copy_(start.curvature)
        self.start = CLOSED_FORM if is_warm and ":" not in self.settings.map.kind else None
        return {"map": transport, "potential": potential}

    def adapt(self) -> None:
        self.networks["potential"].fence_in(self.encoder(False)(self.problem.target.sample(SAMPLE_ROWS)))

    def players(self, networks: Any) -> tuple[nn.Module, Any, RowFunction]:
        """T, f and c, as they act on encoded points."""
        return networks["map"], networks["potential"], self.problem.cost

    def loss_unit(self) -> float:
        """The losses are divided by it, so that the cost's scale does not matter."""
        return float(self.networks["potential"].gain)

    def penalty(self, x: Tensor, mapped: Tensor, y: Tensor) -> Tensor | float:
        """Added to f's loss: about what T(x) would still gain by attaining f's c-transform.

        With it, f climbs the true dual and not T's lagging picture of it, which damps the iteration. It vanishes at the
        saddle point, so it does not move the answer.
        """
        if not (weight := self.settings.reply_penalty):
            return 0
        (_, potential, cost), mapped = self.players(self.networks), mapped.detach().requires_grad_()
        (slopes,) = torch.autograd.grad((cost(x, mapped) - potential(mapped)).sum(), mapped, create_graph=True)
        standard = (slopes * (potential.target.spread / potential.gain).to(slopes)).float()
        return weight * standard.square().sum(dim=1) * standard.shape[1] ** 0.5 / 2

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        (transport, potential, cost), unit = self.players(self.networks), self.loss_unit()

        def map_loss(x: Points) -> dict[str, Tensor]:
            mapped = transport(x)
            with torch.autocast(mapped.device.type, enabled=False):
                costs = cost(vectors(x), mapped)
            return {"loss": ((costs - potential(mapped)) / unit).float(), "cost": costs.float()}

        def potential_loss(x: Points, y: Tensor) -> dict[str, Tensor]:
            with torch.no_grad():
                mapped = transport(x)
            at_mapped, at_target = potential(torch.cat([mapped, y])).chunk(2)
            return {"loss": (at_mapped - at_target) / unit + self.penalty(vectors(x), mapped, y)}

        return (
            Phase.of("map", self.settings.map, [source], map_loss),
            Phase.of("potential", self.settings.potential, [source, target], potential_loss),
        )

    @torch.no_grad()
    def dual_pair(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> DualPair | None:
        if not self.has_potential:
            return None
        return DualPair.under(self.problem.cost, networks["potential"], vectors(x), networks["map"](x), y)

    def _linear_start(self, units: StandardMap) -> LinearStart:
        cost, (source, target), shrink = self.problem.cost, self.problem.moments, self.shrink
        if cost.on_sphere and cost.is_quadratic:
            return cosine_start(source, target, shrink)
        x = self.problem.source.sample(_START_ROWS)
        moments = units.source.moments_of(source), units.target.moments_of(target)
        return cheapest_linear_start(standard_cost(cost, units, x.dtype), units.source.standardize(x), *moments, shrink)


def standard_cost(cost: RowFunction, units: Any, dtype: torch.dtype) -> RowFunction:
    """On the host, between a map's standard units."""

    def between(z: Tensor, w: Tensor) -> Tensor:
        points = units.source.restore(z.to(dtype)), units.target.restore(w.to(dtype))
        return cost(*(side.to(default_device()) for side in points)).cpu()

    return between


class GanSolver(SaddleSolver):
    """A Wasserstein GAN, for comparison: the same without the cost. It finds some map onto ρb, not the cheapest."""

    has_potential = False

    def players(self, networks: Any) -> tuple[nn.Module, Any, RowFunction]:
        return networks["map"], networks["potential"], lambda x, _: x.new_zeros(len(x))

    def penalty(self, x: Tensor, mapped: Tensor, y: Tensor) -> Tensor:
        """Keeps the critic 1-Lipschitz in standard units, between the two distributions."""
        critic, between = self.networks["potential"], ((mapped + y) / 2).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum() / critic.gain, between, create_graph=True)
        return ((slopes * critic.target.spread.to(slopes)).norm(dim=1) - 1).relu().square().float()
