"""The duality gaps of a map T and a potential f. `docs/solver.md` derives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from monge_dist.core.costs import Cost, all_quadratic, quadratic
from monge_dist.core.protocols import RowFunction, Validation
from monge_dist.metrics.misfit import linear_misfit, ridge_misfit

_PIECE_ROWS = 4096
_MOST_BANK_ROWS, _MOST_BANK_VALUES = 2048, 2**24


@dataclass(frozen=True)
class Gaps:
    map_gap: float  # E1: how far T is from attaining f's c-transform
    potential_gap: float  # E2: how far f is from the best potential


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
    other_starts: Sequence[Tensor] = ()  # for the search, such as a simpler map's outputs
    inverse_curvature: Callable[[Tensor], Tensor] | None = None  # of c(x, ·) − f, if it is known
    is_exact: bool = False  # T attains f's c-transform, so there is nothing to search for
    counts_map_gap: bool = True  # in `error_terms`

    @staticmethod
    def under(cost: Cost, potential: Callable[[Tensor], Tensor], x: Tensor, mapped: Tensor, y: Tensor) -> "DualPair":
        x, mapped, y = map(cost.project, (x, mapped, y))
        return DualPair(
            cost, potential, x, mapped, y, cost.project, other_starts=[x] if x.shape == mapped.shape else []
        )

    @torch.no_grad()
    def error_terms(self) -> tuple[Tensor, Tensor]:
        """Per row of x and of y. Their means sum to E1 + E2 minus the optimal cost."""
        if self.is_exact:
            at_mapped, at_y = self.potential(torch.cat([self.mapped, self.y])).split([len(self.x), len(self.y)])
            return at_mapped - self.cost(self.x, self.mapped), -at_y
        start, best, _ = self._c_transform(iterations=5)
        return self.counts_map_gap * (start - best) - best, -self.potential(self.y)

    @torch.no_grad()
    def comparable_error(self) -> Validation:
        """The same in any coordinates. Their costs differ by terms in x alone and in y alone, and these cancel here."""
        (of_x, of_y), x, y = self.error_terms(), self.x, self.y
        from_first = self.cost(x[:1].expand(len(y), -1), y).double()
        to_first = self.cost(x, y[:1].expand(len(x), -1)).double()
        of_x, of_y = of_x + to_first, of_y + from_first - from_first[0]
        level = of_y.mean()  # f's constant moves between the two
        return Validation.of_terms([self.unit * term.cpu() for term in (of_x + level, of_y - level)])

    def gaps(self) -> Gaps:
        start, best, minimisers = self._c_transform(iterations=10)
        values, basis = self._curvature
        sides = [side.double() @ (basis * values.sqrt()) for side in (minimisers, self.y)]
        gain = max(0, linear_misfit(*sides).value, ridge_misfit(*sides).value) / 2
        return Gaps(self.unit * float((start - best).mean()), self.unit * gain)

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
        probes = max(1, min(2048, 2 * len(self.x)) // dim)  # each row of an identity matrix so many times
        rows = torch.randint(len(self.x), (probes * dim,), generator=generator)
        x, mapped, size = self.x[rows], self.mapped[rows], 0.05 * self.y.var(dim=0).mean().sqrt()
        nudges = size * torch.eye(dim).to(mapped).repeat(probes, 1)
        change = (self._value_and_slope(x, mapped + nudges)[1] - self._value_and_slope(x, mapped - nudges)[1]).double()
        hessian = change.nan_to_num(0, 0, 0).view(probes, dim, dim).mean(dim=0) / (2 * size)
        values, basis = torch.linalg.eigh((hessian + hessian.T) / 2)
        return values.abs().clamp(min=0.05 * float(values.abs().median()) + 1e-300), basis

    @torch.no_grad()
    def _best_known_points(self) -> Tensor:
        """For each x, of some target rows and of other rows' outputs. The search from T(x) misses another basin."""
        is_quadratic = self.cost is quadratic or getattr(self.cost, "is_quadratic", False)
        count = _MOST_BANK_ROWS if is_quadratic else min(_MOST_BANK_ROWS, _MOST_BANK_VALUES // self.x.numel())
        bank = torch.cat([side[: max(8, count // 2)] for side in (self.y, self.mapped)])
        heights, pairwise = self.potential(bank), all_quadratic if is_quadratic else Cost.of(self.cost).pairwise
        costs = (pairwise(piece, bank) for piece in self.x.split(1024))
        return bank[torch.cat([(piece - heights).nan_to_num(torch.inf).argmin(dim=1) for piece in costs])]

    def _c_transform(self, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
        """The value of c(x, ·) − f at T(x), and the least that descent finds from any start, with its place.

        A search that falls short flatters f. Each start has its own step size.
        """
        if not (inverse := self.inverse_curvature):
            values, basis = self._curvature
            inverse = (basis / values @ basis.T).to(self.mapped).__rmatmul__
        starts, rows = [self.mapped, *self.other_starts, self._best_known_points()], len(self.x)
        x, minimisers = self.x.repeat(len(starts), 1), torch.cat(starts)
        first, slopes = self._value_and_slope(x, minimisers)
        best, rates = first.nan_to_num(torch.inf, torch.inf), torch.ones_like(minimisers[:, :1])
        for _ in range(iterations):
            tried = self.project(minimisers - rates * inverse(slopes))
            found, found_slopes = self._value_and_slope(x, tried)
            better = (found < best)[:, None]
            best = found.where(better[:, 0], best)
            minimisers, slopes = tried.where(better, minimisers), found_slopes.where(better, slopes)
            rates = rates * torch.where(better, 1.3, 0.3)
        best, chosen = best.view(-1, rows).min(dim=0)
        return first[:rows].double(), best.double(), minimisers[chosen * rows + torch.arange(rows, device=x.device)]
