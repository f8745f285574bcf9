"""min over couplings π of  E c(x, y) + ε KL(π ‖ ρa ⊗ ρb). `docs/stochastic.md` derives both schemes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import unrelated
from monge_dist.core.gaussian import Gaussian, monge_matrix
from monge_dist.core.gaussian_plan import GaussianPlan, QuadraticModel
from monge_dist.core.points import Points
from monge_dist.core.protocols import Phase, Stream
from monge_dist.core.ragged import rechunk
from monge_dist.data.side_streams import NoiseStream, SharedStream
from monge_dist.data.stream import BatchShare
from monge_dist.distributions.base import SAMPLE_ROWS
from monge_dist.nn.building import Stochastic
from monge_dist.nn.standard import Standardizer
from monge_dist.nn.stochastic import MixtureShape, StochasticMap
from monge_dist.solvers.base import Solver
from monge_dist.solvers.entropic_bank import BankScheme
from monge_dist.solvers.entropic_saddle import SaddleScheme
from monge_dist.solvers.saddle import standard_cost

_BANK_ROWS = 2048
_LEAST_LIKELY_ROWS = 12  # of a bank, for a typical x. With fewer, its nearest rows are further off than the plan's
_START_ROWS = 4096
_PULL = 0.25  # of the target's spread
_LEADING = 64
_PAIRS_PER_DIM = 4
_SHEARS = 4
_ONE_MODE = "no bank of target rows was used, so each row's draws come from one Gaussian"


class EntropicSolver(Solver):
    """The entropic plan of a `Problem` with an `epsilon`. Its map draws y from π(y | x).

    A potential weighs a bank of target rows, and the map learns those weights. Where the plan is too sharp for a bank,
    the map and the potential take turns instead.
    """

    is_stochastic = is_gradient = True
    start = "the plan between Gaussians"

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        return isinstance(self.scheme, BankScheme)

    @property
    def trains_on_pairs(self) -> bool:
        """The network would learn a few by heart, so those only correct it at the end."""
        pairs = self.problem.pairs
        return bool(pairs and (self.settings.pair_share or pairs.rows >= _PAIRS_PER_DIM * self.problem.source.dim))

    def build(self) -> dict[str, Any]:
        problem, epsilon = self.problem, self.problem.epsilon
        assert epsilon
        units: Any = nn.ModuleDict(
            {
                "source": Standardizer(problem.source.dim, problem.cost.on_sphere),
                "target": Standardizer(problem.target.dim, problem.cost.on_sphere),
            }
        )
        self.standardize(units)
        source, target = units.source.moments_of(problem.moments[0]), units.target.moments_of(problem.moments[1])
        x, y = (problem.cost.project(side.sample(_START_ROWS)) for side in problem.sides)
        model = self._cost_model(units, x, y)
        self.units, self.model, self.standard_target = units, model, target
        plan = GaussianPlan.of(source, target, model.coupling, epsilon, self.shrink)
        if problem.frame:  # conditions share a network, and draws between them share their noise
            values, axes = problem.frame()[1].correlation_axes
            plan = plan.along(axes[:, values > 1e-10].flip(1).T)

        rank, bank = len(plan.factor), self.settings.bank
        if bank == 0 and self.trains_on_pairs:
            raise MongeError("training on pairs needs a bank; leave the key bank unset")
        if bank != 0:
            rows = min(bank or _BANK_ROWS, len(problem.target))
            shape = MixtureShape(rank, min(rank, _LEADING), self.settings.mixture)
            stochastic = Stochastic(epsilon=epsilon, shape=shape, bank=rows, potential=self.settings.potential)
            self.scheme: Any = BankScheme(self, self._started(stochastic, units, plan, x), plan, model)
            if bank or self.trains_on_pairs or self.scheme.likely_rows(x[:256], y[:rows]) >= _LEAST_LIKELY_ROWS:
                return self.scheme.networks
        shape = MixtureShape(rank, min(rank, _LEADING), 1, _SHEARS * (rank > 1))
        stochastic = Stochastic(epsilon=epsilon, shape=shape, bank=0, potential=None)
        self.scheme = SaddleScheme(self, self._started(stochastic, units, plan, x), plan, model, y)
        self.notes = [_ONE_MODE]
        return self.scheme.networks

    def adapt(self) -> None:
        """A fine-tuned map takes this problem's means and spreads, as its potential does."""
        self.networks["map"].load_state_dict(self.units.state_dict(), strict=False)

    def streams(self, share: BatchShare, device: torch.device) -> dict[str, Any]:
        stochastic, source = self.description.stochastic, self.problem.source
        assert stochastic
        streams: dict[str, Any] = {"source": self.side_stream(True, share, device)}
        if stochastic.bank:
            streams["target"] = SharedStream(self.side_stream(False, BatchShare(stochastic.bank), device), share.pieces)
        else:
            streams["target"] = self.side_stream(False, share, device)
        streams["noise"] = NoiseStream(
            1 if stochastic.bank else 1 + stochastic.shape.rank, share, (*source.seed, 2), device
        )
        if self.trains_on_pairs and (pairs := self.problem.pairs):
            streams["pairs"] = pairs.stream(share, device, self.encoder(True), self.blur(True, device))
        return streams

    def phases(self, source: Stream, target: Stream, *others: Stream) -> Sequence[Phase]:
        return self.scheme.phases(source, target, *others)

    def error_terms(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> Sequence[Tensor]:
        return self.scheme.error_terms(networks, x, y)

    @torch.no_grad()
    def complete(self, networks: nn.ModuleDict) -> None:
        transport: Any = networks["map"]
        if not self.trains_on_pairs and (pairs := self.problem.pairs):
            _correct(transport, *pairs.whole(transport.linear.device))
        source = self.problem.source
        rows = source.training_rows(SAMPLE_ROWS // (1 + 4 * bool(source.token_dim)))
        pieces = (source.points(piece, transport.linear.device) for piece in rechunk([rows], 1024))
        z, means = zip(*((transport.standard(p), transport.conditional(p).mean) for p in pieces), strict=True)
        self._set_faithful_end(transport, torch.cat(z).cpu(), torch.cat(means).cpu())

    def _set_faithful_end(self, transport: StochasticMap, z: Tensor, means: Tensor) -> None:
        """The means, pulled a little further the way that the cost does, and stretched to the target's covariance."""
        pull = self.model.coupling * (_PULL / (z.double() @ self.model.coupling).square().mean().sqrt()).nan_to_num(
            0, 0
        )
        sides = Gaussian.fit([means + z.double() @ pull]), self.standard_target
        shrink = min(0.5, 0.05 * len(pull.T) / min(side.rows for side in sides))
        stretch = monge_matrix(*(side.shrunk(shrink) for side in sides)).nan_to_num(0, 0, 0)
        transport.stretch.copy_(stretch)
        transport.pull.copy_(pull @ stretch)

    def _cost_model(self, units: Any, x: Tensor, y: Tensor) -> QuadraticModel:
        source, target = units.source, units.target
        if unit := self.problem.quadratic_unit:
            slope = unit * target.spread * (target.mean - source.mean)
            return QuadraticModel(
                slope, (unit * target.spread**2).diag(), (unit * source.spread * target.spread).diag()
            )
        z, w = unrelated(source.standardize(x), target.standardize(y))
        return QuadraticModel.fit(standard_cost(self.problem.cost, units, x.dtype), z, w)

    def _started(self, stochastic: Stochastic, units: Any, plan: GaussianPlan, x: Tensor) -> StochasticMap:
        transport = self.new_map(stochastic=stochastic)
        transport.load_state_dict(units.state_dict(), strict=False)
        transport.linear.copy_(plan.linear)
        transport.factor.copy_(plan.factor)
        self._set_faithful_end(transport, z := transport.standard(x), z @ transport.linear)
        return transport


def _correct(transport: StochasticMap, x: Points, y: Tensor) -> None:
    """By ridge regression of what the mean misses on these pairs, whose strength leaves one out at a time."""
    from sklearn.linear_model import RidgeCV

    misses = transport.target.standardize(y) - transport.conditional(x).mean
    ridge = RidgeCV(np.logspace(0, 7, 29), fit_intercept=False).fit(transport.standard(x).cpu(), misses.cpu())
    transport.linear += torch.from_numpy(ridge.coef_).to(transport.linear).view_as(transport.linear.T).T
