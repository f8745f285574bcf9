"""max over g, min over q of  E g(y) + E E_q[c(x, y) − g(y) + ε log q(y | x)], with q Gaussian and g = f + ε log ρb.

It needs no target row near T(x), so it holds however small ε is. At ε = 0 it is the saddle scheme.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian_plan import GaussianPlan, QuadraticModel
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Phase, Stream
from monge_dist.nn.standard import StandardPotential
from monge_dist.nn.stochastic import StochasticMap
from monge_dist.solvers.base import Solver


class SaddleScheme:
    def __init__(
        self, solver: Solver, transport: StochasticMap, plan: GaussianPlan, model: QuadraticModel, y: Tensor
    ) -> None:
        self.solver, self.cost, self.epsilon = solver, solver.problem.cost, float(solver.problem.epsilon or 0)
        potential: StandardPotential = solver.new_potential()
        potential.target.load_state_dict(transport.target.state_dict())
        potential.target.on_sphere = False  # it has to hold the draws to the sphere
        potential.curvature.copy_(self.epsilon * plan.precision - model.curvature)
        potential.slope.copy_(-model.slope)
        potential.gain.fill_(float(model.coupling.norm()) + self.epsilon)
        potential.fence_in(y)
        self.unit, self.networks = float(potential.gain), {"map": transport, "potential": potential}

    def phases(self, source: Stream, target: Stream, noise: Stream) -> Sequence[Phase]:
        settings, (transport, potential) = self.solver.settings, self.networks.values()

        def map_loss(x: Points, normal: Tensor) -> dict[str, Tensor]:
            draws, entropy = self._draws(transport, x, normal)
            return {"loss": ((self._losses(potential, x, draws) - self.epsilon * entropy) / self.unit).float()}

        def potential_loss(x: Points, y: Tensor, normal: Tensor) -> dict[str, Tensor]:
            with torch.no_grad():
                draws, _ = self._draws(transport, x, normal)
            losses, lag = self._with_lag(transport, potential, x, draws)
            return {"loss": ((settings.reply_penalty * lag - losses - potential(y)) / self.unit).float()}

        return (
            Phase.of("map", settings.map, [source, noise], map_loss),
            Phase.of("potential", settings.potential, [source, target, noise], potential_loss),
        )

    def error_terms(self, networks: Any, x: Points, y: Tensor) -> Sequence[Tensor]:
        """As E1 + E2, up to a constant."""
        transport, potential, rows = networks["map"], networks["potential"], len(vectors(x))
        normal = torch.randn(rows, 1 + transport.shape.rank, generator=torch.Generator().manual_seed(0))
        draws, entropy = self._draws(transport, x, normal.to(y.device))
        losses, lag = self._with_lag(transport, potential, x, draws)
        return (2 * lag - losses + self.epsilon * entropy).detach(), -potential(self.cost.project(y)).detach()

    def _draws(self, transport: Any, x: Points, normal: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 2, m] in standard units, and each row's entropy."""
        found = transport.conditional(x)
        deviations = transport.deviations(found, normal[:, None])
        return found.mean[:, None] + torch.cat([deviations, -deviations], dim=1), transport.log_volumes(found)[:, 0]

    def _losses(self, potential: Any, x: Points, draws: Tensor) -> Tensor:
        """c − g, averaged over each row's draws."""
        x = self.cost.project(vectors(x)).repeat_interleave(2, dim=0)
        y = potential.target.restore(draws.flatten(0, 1).to(x))
        with torch.autocast(x.device.type, enabled=False):
            costs = self.solver.problem.flat_cost(x, y)
        return (costs - potential(y)).view(-1, 2).mean(dim=1)

    @torch.enable_grad()
    def _with_lag(self, transport: Any, potential: nn.Module, x: Points, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Also what a Newton step on the mean would gain. The inverse Hessian is about q's covariance over ε."""
        losses = self._losses(potential, x, draws := draws.detach().requires_grad_())
        (slopes,) = torch.autograd.grad(losses.sum(), draws, create_graph=True)
        steps = slopes.sum(dim=1) @ (transport.factor.T / self.epsilon**0.5)
        return losses, steps.square().sum(dim=1) / 2
