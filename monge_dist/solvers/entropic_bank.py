"""max over f of  E f(y) − ε E log E exp((f(y) − c(x, y)) / ε), whose inner mean runs over a bank of target rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian_plan import GaussianPlan, QuadraticModel
from monge_dist.core.hardware import default_device
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Phase, Stream
from monge_dist.nn.standard import StandardPotential
from monge_dist.nn.stochastic import Conditional, StochasticMap, choose
from monge_dist.solvers.base import Solver

_LEAST_GAIN = 10
_PAIR_WORTH = 2  # in unpaired rows


class BankScheme:
    """One loss trains f and the map, so that each bank is weighed once. The network `bank_potential` is f / ε."""

    def __init__(self, solver: Solver, transport: StochasticMap, plan: GaussianPlan, model: QuadraticModel) -> None:
        self.solver, self.transport, self.networks = solver, transport, {"map": transport}
        self.epsilon, self.unit = float(solver.problem.epsilon or 0), solver.problem.quadratic_unit
        pairs = _PAIR_WORTH * solver.problem.pairs.rows if solver.problem.pairs else 0
        self.pair_share = float(solver.settings.pair_share or pairs / (pairs + solver.problem.source.stored_rows()))
        assert transport.bank_potential
        self.potential: StandardPotential = transport.bank_potential
        self.potential.curvature.copy_(plan.precision - plan.target_precision)
        if not self.unit:
            self.potential.curvature -= model.curvature / self.epsilon
            self.potential.slope -= model.slope / self.epsilon
        self.potential.gain.fill_(max(_LEAST_GAIN, 0.2 * float(model.coupling.norm()) / self.epsilon))

    @torch.no_grad()
    def likely_rows(self, x: Tensor, y: Tensor) -> float:
        """The effective number of the rows `y` that a typical x chooses among."""
        w = self._standard(y)
        if not self.unit:  # a user's cost may hold tensors there
            x, y = (side.to(default_device()) for side in (x, y))
        return float(1 / self._logits(x, y, w, self.potential(w)).softmax(dim=1).square().sum(dim=1).median())

    def phases(self, *streams: Stream) -> Sequence[Phase]:
        unmix = torch.linalg.pinv(self.transport.factor.double(), 1e-6).float()
        self.potential.register_buffer("unmix", unmix, persistent=False)  # so that it follows the weights' device
        return [Phase.of("map", self.solver.settings.map, streams, self._loss)]

    def error_terms(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> Sequence[Tensor]:
        return ()

    def _loss(self, x: Points, y: Tensor, noise: Tensor, pairs: tuple[Points, Tensor] | None = None) -> dict:
        # In fp32, since a rounded logit would change which row is drawn.
        with torch.autocast(y.device.type, enabled=False):
            w = self._standard(y)
            heights = self.potential(w)
            with torch.no_grad():
                weights = self._logits(vectors(x), y, w, heights).softmax(dim=1)
                means, drawn = weights @ w, w[choose(weights, noise)]
            # It has the semi-dual's gradient, and needs no backward pass through the softmax.
            imbalance = weights @ heights - heights.mean()
        error, surprise = self._misfits(self.transport.conditional(x), means, drawn)
        loss = error + surprise
        if pairs:
            partners = self._standard(pairs[1])
            loss = loss.lerp(
                torch.add(*self._misfits(self.transport.conditional(pairs[0]), partners, partners)), self.pair_share
            )
        return {"loss": imbalance + loss, "mean_error": error, "surprise": surprise}

    def _misfits(self, found: Conditional, means: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """For each dimension: the squared error of the mean, and the negative log-likelihood of a row about it."""
        with torch.autocast(means.device.type, enabled=False):
            likelihood = self.transport.log_likelihood(
                found, (drawn - found.mean.detach()) @ self.potential.get_buffer("unmix")
            )
            return (found.mean - means).square().mean(dim=1), -likelihood / self.transport.shape.rank

    def _standard(self, y: Tensor) -> Tensor:
        return self.transport.target.standardize(y).float()

    def _logits(self, x: Tensor, y: Tensor, w: Tensor, heights: Tensor) -> Tensor:
        if not self.unit:
            return (heights - self.solver.problem.cost.pairwise(x, y).to(w.device) / self.epsilon).float()
        # The rest of a quadratic cost depends on one side alone, and would drown this part's digits.
        source, target = self.transport.source, self.transport.target
        scales = (source.spread * target.spread * (self.unit / self.epsilon)).float()
        return torch.addmm(heights, source.standardize(x).float() * scales, w.T)
