"""Verdicts on a map between arrays, during training and at its end."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.core.protocols import Verdict
from monge_dist.evaluation.atoms import has_distant_atoms
from monge_dist.evaluation.diagnosis import Diagnosis, diagnose
from monge_dist.evaluation.report import Figure
from monge_dist.evaluation.two_sample import MismatchWatch, two_sample_test
from monge_dist.tasks.array_inputs import Rowset
from monge_dist.tasks.array_solvers import Solver

_PIECE_ROWS = 8192
_JUDGED_ROWS = 4096


class Examiner:
    """Judges networks on rows that they were not trained on."""

    def __init__(self, solver: Solver, source: Rowset, target: Rowset, device: torch.device) -> None:
        self.solver, self.cost = solver, source.inputs.cost
        self.held_out = source.held_out.to(device), target.held_out.to(device)
        self.encoded = solver.encode(source.held_out, True).to(device), solver.encode(target.held_out, False).to(device)
        self.checked = (
            source.side.sample[: MismatchWatch.ROWS].to(device),
            target.side.sample[: MismatchWatch.ROWS].to(device),
        )
        self.target_sample = target.side.sample
        self.omissions = [f"Read as the {side.samples.account}." for side in (source, target) if side.samples.left_out]
        first_map = deepcopy(solver.networks["map"]).to(device)
        self.watch = MismatchWatch(self._mapped_by, self.cost.view(self.checked[1]), first_map)

    def judge(self, networks: nn.ModuleDict) -> Verdict:
        if (verdict := self.watch.judge(networks["map"])).fault:
            return verdict
        x, y = (rows[:_JUDGED_ROWS] for rows in self.encoded)
        return Verdict.of_terms(terms) if (terms := self.solver.error_terms(networks, x, y)) else verdict

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        if not (mismatch := self.watch.judge(networks["map"]).error) < self.watch.tolerance:
            raise MongeError(
                f"the map does not carry the source onto the target: mismatch {mismatch:.2g}, and a collapsed map has "
                "0.4. Give it more time in a new --out, or check that a map can exist: "
                "the source must be as rich as the target"
            )
        x, y = self.held_out
        mapped = self._map(networks["map"], x)
        game = self.solver.game(networks, *self.encoded)
        gaps = game.gaps().in_units(self.solver.cost_unit) if game else None
        test = two_sample_test(self.cost.view(mapped), self.cost.view(y))
        with torch.no_grad():
            transport_cost = float(self.cost.function(x, mapped).mean())
        same_width, has_atoms = x.shape[1] == y.shape[1], has_distant_atoms(self.cost.view(self.target_sample))
        diagnosis = diagnose(self.cost, transport_cost, test, gaps, same_width, has_atoms)
        return replace(diagnosis, notes=[*self.omissions, *diagnosis.notes])

    def draw(self, networks: nn.ModuleDict) -> list[Figure]:
        from monge_dist.evaluation.scatter import draw_map

        x, y = self.held_out if len(self.held_out[0]) > MismatchWatch.ROWS else self.checked
        clouds = (self.cost.view(rows).cpu().numpy() for rows in (x, self._map(networks["map"], x), y))
        return [Figure("map", "Data wider than two columns are shown on their principal axes.", draw_map(*clouds))]

    def _mapped_by(self, transport: nn.Module) -> Tensor:
        return self.cost.view(self._map(transport, self.checked[0]))

    @torch.no_grad()
    def _map(self, transport: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([transport(piece) for piece in x.split(_PIECE_ROWS)])
