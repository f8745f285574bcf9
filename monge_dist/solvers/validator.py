"""Scores of a map from unpaired rows: during training, at its end, and for any candidate."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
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
from monge_dist.metrics.two_sample import BROKEN_MISMATCH, mismatch_validation, two_sample_test
from monge_dist.problem import Problem
from monge_dist.solvers.base import Solver

_VALIDATED_ROWS = 4096
_SHOWN_ROWS = 1500
_ROWS_FOR_TOLERANCE = 600


class Validator:
    """Scores any map on the held-out rows of a problem, without pairs, whichever solver made it.

    In training it also chooses the weights to keep, and tells a broken map from a rough one.
    """

    watched_rows = 600  # for the mismatch. Training rows will do: breakage shows on any.
    chooses_by_mismatch = False  # and not by the solver's own error on held-out rows
    refuses_mismatch = True

    def __init__(self, problem: Problem, device: torch.device | str = "cpu") -> None:
        self.problem, self.device = problem, torch.device(device)

    def score(self, transport: Callable[[Any], Any], potential: Callable[[Tensor], Tensor] | None = None) -> dict:
        """What a map's `report` holds, for any function [B, n] → [B, m].

        That is the transport cost E c(x, T(x)), the mismatch and its two-sample test. With a `potential`
        [B, m] → [B], it is also the duality gaps and the error estimate.
        """
        found = self.examine(transport, potential)
        return found.values | {"notes": found.notes}

    def validate(self, networks: nn.ModuleDict) -> Validation:
        """Of the averaged networks, about ten times in a run. It decides which weights are kept."""
        found = self._mismatch(networks["map"])
        if not found.error < self.tolerance + 1.5 * self.first_mismatch:
            return replace(found, fault=f"the map has left the target (mismatch {found.error:.2g})")
        terms = () if self.chooses_by_mismatch else self.solver.error_terms(networks, *self._validated)
        return Validation.of_terms(terms) if terms else found

    def scores(self) -> Mapping[str, Score]:
        """Functions of the map, by name, whose numbers and pictures are logged during training."""
        return {}

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        """Of the networks that the run keeps: the values and notes of the map's `report`."""
        if self.refuses_mismatch and not (mismatch := self._mismatch(networks["map"]).error) < self.tolerance:
            raise MongeError(
                f"the map does not carry the source onto the target: mismatch {mismatch:.2g}, and a collapsed map has "
                "0.4. Give it more time in a new --out, or check that a map can exist: "
                "the source must be as rich as the target"
            )
        x, y = self._points(self.held_out)
        return self._diagnosis(x, self._mapped(networks["map"], x), y, self.solver.dual_pair(networks, x, y))

    def begin(self, solver: Solver, device: torch.device) -> None:
        self.solver, self.device = solver, device
        self._first_map = deepcopy(solver.networks["map"]).eval()

    def examine(self, transport: Callable, potential: Callable[[Tensor], Tensor] | None) -> Diagnosis:
        x, y = self._points(self.held_out)
        mapped = self._mapped(transport, x)
        pair = None if potential is None else DualPair.under(self.problem.cost, potential, vectors(x), mapped, y)
        return self._diagnosis(x, mapped, y, pair)

    def shown_rows(self) -> tuple[Any, Tensor]:
        """A few source and target points for a picture: held-out ones, if there are enough."""
        rows = [take(rows, slice(_SHOWN_ROWS)) for rows in self.held_out]
        return self._points(rows) if min(map(row_count, rows)) > self.watched_rows else self.watched

    @cached_property
    def watched(self) -> tuple[Any, Any]:
        return self._points([side.training_rows(self.watched_rows) for side in self.problem.sides])

    @cached_property
    def first_mismatch(self) -> float:
        return self._mismatch(vars(self).pop("_first_map").to(self.device)).error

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
        return self._points([take(rows, slice(_VALIDATED_ROWS)) for rows in self.held_out])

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

    def _diagnosis(self, x: Points, mapped: Tensor, y: Tensor, pair: DualPair | None) -> Diagnosis:
        cost, (source, target) = self.problem.cost, self.problem.sides
        with torch.no_grad():
            transport_cost = float(cost(vectors(x), mapped).mean())
        test = two_sample_test(cost.project(mapped), cost.project(y))
        has_atoms = bool(pair) and has_distant_atoms(cost.project(target.sample(SAMPLE_ROWS)))
        found = diagnose(cost, transport_cost, test, pair.gaps() if pair else None, source.dim == target.dim, has_atoms)
        return replace(found, notes=[*dict.fromkeys([*source.notes, *target.notes]), *found.notes])
