"""Scores of a map from unpaired rows: during training, at its end, and for any candidate."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Score, Validation
from monge_dist.core.ragged import Rows, row_count, take
from monge_dist.distributions.base import SAMPLE_ROWS
from monge_dist.metrics.atoms import has_distant_atoms
from monge_dist.metrics.diagnosis import Diagnosis, diagnose
from monge_dist.metrics.duality import DualPair
from monge_dist.metrics.error_estimate import detour_of, estimate_error, gaussian_sampling, nonlinear_misfits
from monge_dist.metrics.two_sample import BROKEN_MISMATCH, mismatch_validation, two_sample_test
from monge_dist.nn.closed_forms import ClosedForm
from monge_dist.nn.column_rules import ColumnRules
from monge_dist.problem import Problem
from monge_dist.solvers.base import Solver

SCORED_ROWS = 4096
_SEARCHED_ROWS = 2 * SCORED_ROWS  # for the duality gaps
_SHOWN_ROWS = 1500
_ROWS_FOR_TOLERANCE = 600
_ROWS_FOR_ATOMS = 4096
_LEAST_ROWS_TO_ESTIMATE = 20
_CONTRADICTING_ERRORS = 3


@dataclass(frozen=True)
class Outcome:
    """How a run ends: with its networks, or with the closed `form` that beat them."""

    diagnosis: Diagnosis
    form: ClosedForm | None = None
    rules: ColumnRules | None = None
    parts: Sequence["Outcome"] = ()  # at each anchor of a conditional map


class Validator:
    """Scores any map on the held-out rows of a problem, without pairs, whichever solver made it.

    In training it also chooses the weights to keep, and tells a broken map from a rough one.
    """

    watched_rows = 600  # for the mismatch. Training rows will do: breakage shows on any.
    chooses_by_mismatch = False  # and not by the solver's own error on held-out rows
    refuses_mismatch = True
    has_fallback = False  # another candidate can stand in for the network
    allows_atoms = False  # the map can put its outputs on them

    def __init__(self, problem: Problem, device: torch.device | str = "cpu") -> None:
        self.problem, self.device = problem.balanced, torch.device(device)

    def score(self, transport: Callable[[Any], Any], potential: Callable[[Tensor], Tensor] | None = None) -> dict:
        """What a map's `report` holds, for any function [B, n] → [B, m].

        That is the transport cost E c(x, T(x)), the mismatch, its two-sample test and the error estimate. With a
        `potential` [B, m] → [B], it is also the duality gaps.
        """
        return self.diagnose_map(transport, potential).as_report()

    def validate(self, networks: nn.ModuleDict) -> Validation:
        """Of the averaged networks, about ten times in a run. It decides which weights are kept."""
        found = self._mismatch(networks["map"])
        if not found.error < self.tolerance + 1.5 * self.first_mismatch.error:
            return replace(found, fault=f"the map has left the target (mismatch {found.error:.2g})")
        terms = () if self.chooses_by_mismatch else self.solver.error_terms(networks, *self._validated)
        if not terms:
            return found
        excess, noise = found.excess_over(self.first_mismatch)
        return replace(Validation.of_terms(terms), is_trusted=excess <= _CONTRADICTING_ERRORS * noise + found.leeway)

    def scores(self) -> Mapping[str, Score]:
        """Functions of the map, by name, whose numbers and pictures are logged during training."""
        return {}

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        """Of the networks that the run keeps: the values and notes of the map's `report`."""
        self.require_match(networks["map"])
        return self._diagnose_network(networks, networks["map"], self.solver.is_gradient)

    def conclude(self, networks: Any) -> Outcome:
        return Outcome(self.diagnose(networks))

    def enter(self, form: Any) -> None:
        raise MongeError("the map of train.init is a closed form, with no weights; refit it with candidates=network")

    def is_hopeless(self, networks: nn.ModuleDict) -> bool:
        return False

    def require_match(self, transport: nn.Module) -> None:
        if self.refuses_mismatch and not (mismatch := self._mismatch(transport).error) < self.tolerance:
            raise MongeError(
                f"the map does not carry the source onto the target: mismatch {mismatch:.2g}, and a collapsed map has "
                "0.4. Give it more time in a new --out, or check that a map can exist: "
                "the source must be as rich as the target"
            )

    def why_no_estimate(self, rows: float) -> str | None:
        cost, (source, target) = self.problem.cost, self.problem.sides
        if self.problem.epsilon:
            return "it is the distance from the Monge map, and this map draws"
        if not cost.decides_map:
            return f"the {cost.spec.name} cost does not decide the map"
        if rows < _LEAST_ROWS_TO_ESTIMATE:
            return f"it needs {_LEAST_ROWS_TO_ESTIMATE} rows a side to score the map on, and has {rows:.0f}"
        if has_distant_atoms(cost.project(source.distinct_rows(_ROWS_FOR_ATOMS))):
            return "much of the source lies on a few repeated points, which no map can split as the cheapest plan does"
        if not self.allows_atoms and has_distant_atoms(cost.project(target.distinct_rows(_ROWS_FOR_ATOMS))):
            return "the target has atoms, and a network puts some outputs in the gaps between them"
        return None

    def begin(self, solver: Solver, device: torch.device) -> None:
        self.solver, self.device = solver, device
        if solver.networks:
            self._first_map = deepcopy(solver.networks["map"]).eval()

    def diagnose_map(self, transport: Callable, potential: Callable[[Tensor], Tensor] | None) -> Diagnosis:
        x, y = self._points(self.held_out)
        mapped = self._mapped(transport, x)
        pair = None if potential is None else DualPair.under(self.problem.cost, potential, vectors(x), mapped, y)
        return self._diagnosis(x, mapped, y, pair, False, None)

    def shown_rows(self) -> tuple[Any, Tensor]:
        """A few source and target points for a picture: held-out ones, if there are enough."""
        rows = [take(rows, slice(_SHOWN_ROWS)) for rows in self.held_out]
        return self._points(rows) if min(map(row_count, rows)) > self.watched_rows else self.watched

    @cached_property
    def watched(self) -> tuple[Any, Any]:
        return self._points([side.training_rows(self.watched_rows) for side in self.problem.sides])

    @cached_property
    def first_mismatch(self) -> Validation:
        return self._mismatch(vars(self).pop("_first_map").to(self.device))

    @property
    def tolerance(self) -> float:
        return BROKEN_MISMATCH + 10 / min(*(len(vectors(side)) for side in self.watched), _ROWS_FOR_TOLERANCE)

    @cached_property
    def held_out(self) -> list[Rows]:
        found = []
        for side in self.problem.sides:
            rows = side.held_out()
            is_one_point = (rows[side.field] == rows[side.field][:1]).all()
            found.append(side.training_rows(SAMPLE_ROWS) if is_one_point else rows)  # the estimates need some spread
        return found

    @cached_property
    def _validated(self) -> tuple[Any, Any]:
        return self._points([take(side.held_out(), slice(SCORED_ROWS)) for side in self.problem.sides])

    def _points(self, rows: list[Rows]) -> tuple[Any, Any]:
        return self.problem.source.points(rows[0], self.device), self.problem.target.points(rows[1], self.device)

    @torch.no_grad()
    def _mapped(self, transport: Callable, x: Points) -> Tensor:
        mapped, expected = torch.as_tensor(transport(x)).to(vectors(x)), (len(vectors(x)), self.problem.target.dim)
        if mapped.shape != expected:
            raise MongeError(f"the map returned shape {tuple(mapped.shape)}, and not {expected}")
        return mapped

    def _mismatch(self, transport: nn.Module) -> Validation:
        (x, y), project = self.watched, self.problem.cost.project
        return mismatch_validation(project(self._mapped(transport, x)), project(y))

    def _diagnose_network(
        self, networks: Any, transport: Callable, is_gradient: bool, sampling: float = 0
    ) -> Diagnosis:
        x, y = self._points(self.held_out)
        searched = self._points([take(rows, slice(_SEARCHED_ROWS)) for rows in self.held_out])
        pair, unseen = self.solver.dual_pair(networks, *searched), self.solver.round_trip_error(networks, searched[1])
        return self._diagnosis(x, self._mapped(transport, x), y, pair, is_gradient, sampling, unseen)

    def _diagnosis(
        self,
        x: Points,
        mapped: Tensor,
        y: Tensor,
        pair: DualPair | None,
        is_gradient: bool = False,
        sampling: float | None = 0,
        round_trip: float = 0,
    ) -> Diagnosis:
        """`sampling` is beyond a linear map's, and None for a map that may not have been fitted to these data."""
        cost = self.problem.cost
        with torch.no_grad():
            transport_cost = float(cost(vectors(x), mapped).mean())
        x, *sides = map(cost.project, (vectors(x), mapped, y))
        on_host = sides[0].cpu(), sides[1].cpu()
        estimate: Any = self.why_no_estimate(min(map(len, sides)))
        if not estimate:
            if sampling is not None:
                rows = (side.effective_rows() for side in self.problem.sides)
                sampling += gaussian_sampling(on_host[1], *rows)
            unseen = max(round_trip, 0 if is_gradient else detour_of(cost, x, sides[0]))
            estimate = estimate_error([on_host], nonlinear_misfits(*on_host), on_host[1], sampling or 0, unseen)
        gaps = pair.gaps() if pair else None
        return self._with_sides_notes(diagnose(transport_cost, two_sample_test(*on_host), gaps, estimate))

    def _with_sides_notes(self, found: Diagnosis) -> Diagnosis:
        return replace(
            found, notes=[*dict.fromkeys(n for side in self.problem.sides for n in side.notes), *found.notes]
        )
