"""The duality gaps of a map T and a potential f. `docs/solver.md` derives the estimates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from monge_dist.core.costs import Cost
from monge_dist.core.protocols import RowFunction
from monge_dist.metrics.dual_gain import dual_gain

_PIECE_ROWS = 4096


@dataclass(frozen=True)
class Gaps:
    map_gap: float  # E1: how far T is from attaining f's c-transform
    potential_gap: float  # E2: how far f is from the best potential
    target_spread: float  # the target's variance in the norm that the gaps bound

    @property
    def bound(self) -> float:
        return (2 * (self.map_gap + self.potential_gap)) ** 0.5

    @property
    def error_percent(self) -> float:
        """The mean square error of T as a share of the target's variance: an estimate of L2-UVP."""
        return 100 * self.bound**2 / self.target_spread


@dataclass(frozen=True)
class DualPair:
    """T's output `mapped` on the source rows `x`, and f, with independent target rows `y`."""

    cost: RowFunction
    potential: Callable[[Tensor], Tensor]
    x: Tensor
    mapped: Tensor
    y: Tensor
    project: Callable[[Tensor], Tensor] = lambda points: points  # onto the target's space
    unit: float = 1  # of this cost, in the user's

    @staticmethod
    def under(cost: Cost, potential: Callable[[Tensor], Tensor], x: Tensor, mapped: Tensor, y: Tensor) -> "DualPair":
        return DualPair(cost, potential, cost.project(x), cost.project(mapped), cost.project(y), cost.project)

    def error_terms(self) -> tuple[Tensor, Tensor]:
        """Per row of x and of y. Their means sum to E1 + E2 minus the optimal cost."""
        start, best, _ = self._c_transform(iterations=5)
        with torch.no_grad():
            return start - 2 * best, -self.potential(self.y)

    def gaps(self) -> Gaps:
        start, best, replies = self._c_transform(iterations=10)
        values, basis = self._curvature
        spread = float(((self.y.double() @ basis).var(dim=0) * values).sum())
        gain = dual_gain(replies, self.y, basis / values.sqrt())
        return Gaps(self.unit * float((start - best).mean()), self.unit * gain, self.unit * spread)

    def _value_and_slope(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = [], []
        for x_piece, y_piece in zip(x.split(_PIECE_ROWS), y.split(_PIECE_ROWS), strict=True):
            with torch.enable_grad():
                y_piece = y_piece.detach().requires_grad_()
                value = self.cost(x_piece, y_piece) - self.potential(y_piece)
                slopes.append(torch.autograd.grad(value.sum(), y_piece)[0])
            values.append(value.detach())
        return torch.cat(values), torch.cat(slopes)

    @cached_property
    def _curvature(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues and vectors of the mean Hessian of c(x, ·) − f at T(x), from one random probe per row."""
        dim, generator = self.mapped.shape[1], torch.Generator().manual_seed(0)
        probes = max(1, 2048 // dim)  # each row of an identity matrix so many times
        rows = torch.randint(len(self.x), (probes * dim,), generator=generator)
        x, mapped, size = self.x[rows], self.mapped[rows], 0.05 * self.y.var(dim=0).mean().sqrt()
        nudges = size * torch.eye(dim).to(mapped).repeat(probes, 1)
        change = (self._value_and_slope(x, mapped + nudges)[1] - self._value_and_slope(x, mapped - nudges)[1]).double()
        hessian = change.nan_to_num(0, 0, 0).view(probes, dim, dim).mean(dim=0) / (2 * size)
        values, basis = torch.linalg.eigh((hessian + hessian.T) / 2)
        return values.abs().clamp(min=0.05 * float(values.abs().median()) + 1e-300), basis

    def _c_transform(self, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
        """Descend on c(x, ·) − f from T(x), each row with its own step size. Returns the first and last values too."""
        values, basis = self._curvature
        inverse = (basis / values @ basis.T).to(self.mapped)
        replies = self.mapped
        start, slopes = self._value_and_slope(self.x, replies)
        best, rates = start, torch.ones_like(replies[:, :1])
        for _ in range(iterations):
            tried = self.project(replies - rates * slopes @ inverse)
            found, found_slopes = self._value_and_slope(self.x, tried)
            better = (found < best)[:, None]
            best = found.where(better[:, 0], best)
            replies, slopes = tried.where(better, replies), found_slopes.where(better, slopes)
            rates = rates * torch.where(better, 1.3, 0.3)
        return start.double(), best.double(), replies
