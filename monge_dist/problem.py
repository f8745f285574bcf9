"""Two distributions and a cost."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import Cost, quadratic
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.hardware import default_device
from monge_dist.data.tables.cells import listed
from monge_dist.distributions.base import Distribution
from monge_dist.distributions.grouping import grouped
from monge_dist.distributions.pairs import Pairs
from monge_dist.distributions.rebalancing import Cells, Rebalancing


class Problem:
    """Find the T with T♯ρa = ρb that minimises E c(x, T(x)). It knows nothing of training.

    `source` and `target` are anything that `Distribution.of` takes, and `cost` anything that `Cost.of` does.
    With `epsilon`, find the entropic plan instead; `pairs` are then two tables (x, y) of rows that belong together.
    The conditions and `unbalanced` are `fit`'s. The problem at each condition is then one of its `parts`.
    `held_out` is the share of a table's rows that is kept for validation, and `seed` draws them.
    """

    rebalanced: Rebalancing | None = None  # how it came from an unbalanced problem
    _source_cells: Cells | None = None  # of a control, which all parts share
    frame: Callable[[], Sequence[Gaussian]] | None = None  # of a part: the moments within all parts

    def __init__(
        self,
        source: Any,
        target: Any,
        cost: Any = "quadratic",
        *,
        epsilon: float | None = None,
        pairs: Any = None,
        source_condition: Any = None,
        target_condition: Any = None,
        held_out_conditions: Sequence[Any] = (),
        unbalanced: bool | float = False,
        held_out: float = 0.1,
        seed: int = 0,
    ) -> None:
        if epsilon is not None and not 0 < epsilon < math.inf:
            raise MongeError(f"epsilon={epsilon} is not a positive number; without one, the map is deterministic")
        if pairs is not None and not epsilon:
            raise MongeError("only a stochastic map learns from pairs; give an epsilon")
        if not 0 <= unbalanced < math.inf:
            raise MongeError(f"unbalanced={unbalanced} is neither True nor a positive number")
        self.epsilon, self.unbalanced, self.held_out_conditions = epsilon, unbalanced, held_out_conditions
        self.cost, self.held_out, self.seed = Cost.of(cost), held_out, seed
        source = Distribution.of(source, "source", condition=source_condition, aside=[target_condition])
        target = Distribution.of(target, "target", condition=target_condition, aside=[source_condition])
        sides = source, target.aligned_to(source, by_position=self.cost.is_builtin)
        dtype = torch.float64 if any(side.needs_fp64() for side in sides) else torch.float32
        self.source, self.target = self.sides = tuple(
            side.configured(seed=(seed, number), held_out_share=held_out, dtype=dtype)
            for number, side in enumerate(sides)
        )
        if isinstance(pairs, Pairs):
            self.pairs: Pairs | None = replace(pairs, source=self.source)
        else:
            self.pairs = None if pairs is None else Pairs.of_tables(pairs, *self.sides)
        self.grouping = None
        self._probe = self._try_cost() if source.holds_vectors else ""
        if source.labels or target.labels:
            if self.pairs:
                raise MongeError("a conditional map takes no pairs")
            # Each condition has its own streams, so they are kept small.
            self.source, self.target = self.sides = tuple(
                side.configured(mix_blocks=8, keeps_encoded=False) for side in self.sides
            )
            self.grouping = grouped(self.source, self.target, held_out_conditions, may_shift=not self.cost.on_sphere)
        elif held_out_conditions:
            raise MongeError("there are no conditions to hold out; give a target condition")

    @cached_property
    def parts(self) -> list["Problem"]:
        """The problem at each of the conditions' anchors, all with one τ. Without conditions, itself."""
        if not self.grouping:
            return [self]
        control = Cells(self.source, self.cost) if self.unbalanced and not self.source.labels else None
        tau = self._rebalancing(control).tau if self.unbalanced is True else self.unbalanced
        _ = self.has_closed_forms  # probed once, for all
        parts = [self.on(*sides) for sides in self.grouping.sides]
        for part in parts:
            part.grouping, part.unbalanced, part._source_cells = None, tau, control
        return parts

    @cached_property
    def balanced(self) -> "Problem":
        """What solvers work on: for an unbalanced problem, the one between its plan's marginals. Else itself."""
        if not self.unbalanced or self.grouping:
            return self
        other = self.on(*(rebalancing := self._rebalancing(self._source_cells)).sides())
        other.unbalanced, other.rebalanced = False, rebalancing
        return other

    def _rebalancing(self, source_cells: Cells | None) -> Rebalancing:
        source, target = source_cells or Cells(self.source, self.cost), Cells(self.target, self.cost)
        return Rebalancing(
            source, target, self.host_cost, self.epsilon, None if self.unbalanced is True else self.unbalanced
        )

    @property
    def fingerprint(self) -> str:
        return (
            self.source.checksum() + self.target.checksum() + self._probe + (self.pairs.checksum if self.pairs else "")
        )

    @property
    def account(self) -> str:
        lines = [self.source.account, self.target.account, *([f"pairs: {self.pairs.rows:,}"] if self.pairs else [])]
        if self.grouping:
            anchors = self.grouping.anchors
            lines += [
                f"maps at: {listed([f'({anchors.label(point)})' for point in anchors.points])}",
                *self.grouping.notes,
            ]
        return "\n".join(lines)

    @cached_property
    def moments(self) -> tuple[Gaussian, Gaussian]:
        """Each side's `mean` and `covariance`: of the unit vectors, under a cost on the sphere."""
        source, target = found = [side.moments(self.cost.project) for side in self.sides]
        for side, moments in zip(self.sides, found, strict=True):
            if moments.spread <= 1e-6 * self.cost.on_sphere:
                raise MongeError(f"the training rows of {side.origin} do not vary, as the cost sees them")
        return source, target

    @cached_property
    def quadratic_unit(self) -> float | None:
        """Which closed forms are optimal: see `Cost.quadratic_unit`."""
        return self.cost.quadratic_unit(*self._probed_rows()) if self.source.dim == self.target.dim else None

    @cached_property
    def has_closed_forms(self) -> bool:
        if self.quadratic_unit is not None:
            return True
        return self.source.dim == self.target.dim and self.cost.is_convex_in_move(*self._probed_rows())

    def _probed_rows(self) -> list[torch.Tensor]:
        device = torch.device("cpu") if self.cost.is_builtin else default_device()
        return [side.tensor(side.some_vectors(256)).to(device) for side in self.sides]

    def flat_cost(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Between projected points. The cosine is then the quadratic cost, which also holds beside the sphere."""
        return quadratic(x, y) if self.cost.is_quadratic else self.cost(x, y)

    @property
    def host_cost(self) -> Cost:
        """For fp64 tensors on the CPU. A user's function still gets them as it does in training."""
        if self.cost.is_builtin:
            return self.cost
        own, place = self.cost, (default_device(), self.source.dtype)
        cost = Cost(partial(_placed, own, place), on_sphere=own.on_sphere)
        cost.is_quadratic = own.is_quadratic
        return cost

    @property
    def effective_rows(self) -> float:
        return min(side.effective_rows() for side in self.sides)

    def on(self, source: Distribution, target: Distribution) -> "Problem":
        """The same with other rows."""
        other = copy(self)
        for name in ("moments", "parts", "balanced"):
            vars(other).pop(name, None)
        other.source, other.target = other.sides = source, target
        return other

    def within(self, *bounds: torch.Tensor) -> "Problem":
        """A user's cost is then only called within each side's `bounds`, [2, dim]."""
        other = copy(self)
        if not self.cost.is_builtin and any(side.isfinite().any() for side in bounds):
            other.quadratic_unit, other.has_closed_forms = self.quadratic_unit, self.has_closed_forms
            other.cost = (
                self.cost if self.quadratic_unit else self.cost.within(*bounds, *(s.sample(256) for s in self.sides))
            )
        return other

    def __repr__(self) -> str:
        return f"Problem under the cost {self.cost.spec.name}\n{self.account}"

    def _try_cost(self) -> str:
        """A user's function can change while its name stays, so its values are part of what a resume compares."""
        cost, dims = self.cost, (self.source.dim, self.target.dim)
        for side in self.sides if cost.on_sphere else ():
            side.require_directions()
        if cost.is_builtin and dims[0] != dims[1]:
            advice = f"; choose the columns with data.source_columns and data.target_columns\n{self.account}"
            raise MongeError(
                f"the cost {cost.spec.name} needs equal dimensions, and the source and the target have "
                f"{dims[0]} and {dims[1]}{advice if self.source.names or self.target.names else ''}"
            )
        x, y = (side.tensor(side.some_vectors(257)) for side in self.sides)
        rows = min(len(x), len(y))
        rows -= rows in dims  # or a sum over the wrong axis would pass
        device = torch.device("cpu") if cost.is_builtin else default_device()
        values = cost.check(x[:rows].to(device), y[:rows].to(device))
        return "" if cost.is_builtin else " ".join(f"{value:.3g}" for value in values[:16])


def _placed(cost: Cost, place: tuple[torch.device, torch.dtype], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return cost(x.to(*place), y.to(*place)).to(y)
