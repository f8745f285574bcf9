"""`fit`'s validator: the network against the closed forms, and the rules for a table's columns."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.points import vectors
from monge_dist.data.tables.cells import listed
from monge_dist.metrics.diagnosis import Diagnosis
from monge_dist.metrics.error_estimate import mean_curvature
from monge_dist.nn.closed_forms import ClosedForm, EntropicMap
from monge_dist.nn.column_rules import ColumnRules
from monge_dist.problem import Problem
from monge_dist.solvers.champion import Champion, is_notable
from monge_dist.solvers.columns import ColumnFacts
from monge_dist.solvers.contest import Contest, Fold, Score, winner_of
from monge_dist.solvers.validator import SCORED_ROWS, Outcome, Validator

NETWORK = "network"
_HOLDS_ROWS = "An entropic map's file holds the training rows. candidates=linear,sorting,network keeps them out."


class SelectingValidator(Validator):
    """Lets the `candidates` compete: some of `"linear"`, `"sorting"`, `"entropic"` and `"network"`.

    With `column_rules`, wild cells are redrawn, and outputs keep to the target's bounds, atoms and levels. A solver is
    then to be built on this validator's `problem`, whose rows are clipped far out.
    """

    trusts_potential = True  # if not, E1 does not count against the network, and closer outputs are enough for it

    def __init__(self, problem: Problem, candidates: Sequence[str], column_rules: bool = True) -> None:
        self.columns: tuple[ColumnFacts, ColumnFacts] | None = None
        self.uncut = problem = problem.balanced
        if column_rules and not problem.cost.on_sphere:
            (source, x), (target, y) = map(ColumnFacts.cleaned, problem.sides)
            self.columns, self.uncut = (source, target), problem.on(x, y).within(source.bounds, target.bounds)
            problem = self.uncut.on(x.clipped(source.fences), y.clipped(target.fences))
            problem.pairs = problem.pairs and replace(problem.pairs, fences=(source.fences, target.fences))
        super().__init__(problem)
        families = [name for name in candidates if name != NETWORK and not problem.epsilon and problem.has_closed_forms]
        self.contest = Contest(self.uncut, self.columns, families)
        self.has_fallback = self.contest.has_entries
        self.allows_atoms = bool(self.columns)

    def begin(self, solver: Any, device: torch.device) -> None:
        self.begin_without_contest(solver, device)
        if self.has_fallback:
            _ = self._rival if solver.networks else self.contest.scores  # now, so that a run's time limit allows for it

    def begin_without_contest(self, solver: Any, device: torch.device) -> None:
        super().begin(solver, device)
        if not self.chooses_by_mismatch:
            self._start = deepcopy(nn.ModuleDict(solver.networks)).eval()

    def forget_rows(self) -> None:
        for holder, name in (
            (self, "_champion"),
            (self, "_own_fold"),
            (self.contest, "whole"),
            (self.contest, "folds"),
        ):
            vars(holder).pop(name, None)

    def enter(self, form: ClosedForm) -> None:
        """An earlier winner competes again, shifted to these data's means."""
        if not self.contest.admits(form):
            super().enter(form)
        self.contest.given = form

    def is_hopeless(self, networks: nn.ModuleDict) -> bool:
        return self._is_hopeless(self._network_score(networks))

    def _is_hopeless(self, network: Score) -> bool:
        if self._rival.looks_worse_than(network) or not network.is_beaten_by(self._rival, errors=-0.5):
            return False
        return network.is_beaten_by(self._rival, errors=2) or not self._is_too_stiff()

    def conclude(self, networks: nn.ModuleDict | None) -> Outcome:
        return self._conclude(networks)

    def _conclude(
        self, networks: nn.ModuleDict | None, score: Score | None = None, favours_network: bool = False
    ) -> Outcome:
        """`score` is the network's, if it is known. With `favours_network`, the closed form has to win clearly."""
        contest = self.contest
        if networks and not self.has_fallback:
            return self._of_network(networks)
        table, winner = self._table(contest.scores, contest.champion), contest.champion
        if networks:
            duel = {winner: self._rival, NETWORK: score or self._network_score(networks)}
            table[NETWORK], winner = self._table(duel, winner)[NETWORK], self._winner_of_duel(duel, favours_network)
        outcome = self._of_network(networks) if networks and winner == NETWORK else self._of_champion()
        table = {name: {k: v - table[winner].get(k, 0) for k, v in row.items()} for name, row in table.items()}
        return replace(outcome, diagnosis=replace(outcome.diagnosis, winner=winner, candidates=table))

    def _winner_of_duel(self, duel: dict[str, Score], favours_network: bool = False) -> str:
        if favours_network or (winner_of(duel) != NETWORK and self._is_worth_the_risk(duel[NETWORK])):
            duel = dict(reversed(duel.items()))
        if not self.trusts_potential and duel[NETWORK].outputs.error < self._rival.outputs.error:
            return NETWORK
        return winner_of(duel)

    def _is_worth_the_risk(self, network: Score) -> bool:
        """What is known to be wrong does not win a close duel by being simpler, unless the duel is too noisy."""
        if not (network.dual and self._rival.dual):
            return False
        excess, noise = network.dual.excess_over(self._rival.dual)
        if excess >= 0 or not self._is_too_stiff():
            return False
        return self.contest.percent_for_dual * (excess + noise) < self._champions_error()

    def _is_too_stiff(self) -> bool:
        return self._champion.is_too_stiff

    def _champions_error(self) -> float:
        return self._champion.estimate.percent

    @cached_property
    def _own_fold(self) -> Fold:
        """The network's own split. A stream is not read again."""
        return Fold(self.contest, self.contest.tables, self.uncut.sides)

    @cached_property
    def _rival(self) -> Score:
        return self._own_fold.score_form(self.contest.champion_on(self._own_fold))

    def _on_host(self, networks: nn.ModuleDict) -> Callable[[Tensor], Tensor]:
        return lambda x: networks["map"](x.to(self.device, self.problem.source.dtype)).cpu().double()

    def _network_score(self, networks: nn.ModuleDict) -> Score:
        fold, (x, y) = self._own_fold, self._validated
        finished = fold.finished(self._on_host(networks), self._mapped(networks["map"], x).cpu().double())
        pair = self.solver.dual_pair(networks, x, y)
        return fold.score(finished, pair and replace(pair, counts_map_gap=self.trusts_potential))

    def _table(self, scores: dict[str, Score], first: str) -> dict[str, dict[str, float]]:
        """By how much each exceeds the `first`. The dual is scaled to about a share of the variance."""
        table: dict[str, dict[str, float]] = {}
        for name, score in scores.items():
            table[name] = {"excess_mismatch": score.outputs.error - scores[first].outputs.error}
            if score.dual and (own := scores[first].dual):
                table[name]["excess_error_percent"] = self.contest.percent_for_dual * (score.dual.error - own.error)
        return {name: {k: v for k, v in row.items() if abs(v) < torch.inf} for name, row in table.items()}

    @torch.no_grad()
    def _of_network(self, networks: nn.ModuleDict) -> Outcome:
        rules = self._own_fold.rules_for(self._on_host(networks)) if self.columns else None
        transport = nn.Sequential(networks["map"], *filter(None, [rules])).to(self.device)
        self.require_match(transport)
        x = self._validated[0]
        is_moved = bool(rules) and is_notable(self._mapped(networks["map"], x), self._mapped(transport, x))
        sampling = 0 if self.chooses_by_mismatch else self._overfitting(networks)
        found = self._diagnose_network(networks, transport, self.solver.is_gradient and not is_moved, sampling)
        return Outcome(self._with_columns(found, rules), rules=rules)

    def _overfitting(self, networks: nn.ModuleDict) -> float:
        """The squared error that shows in the networks' gain over their start being greater on training rows."""
        training, gains = self._points([side.training_rows(SCORED_ROWS) for side in self.problem.sides]), []
        for x, y in (training, self._validated):
            before, after = (self.solver.dual_pair(own, x, y) for own in (self._start.to(self.device), networks))
            if not (before and after):
                return 0
            gains.append(before.comparable_error().excess_over(after.comparable_error()))
        curvature = mean_curvature(self.problem.cost, vectors(x), self.problem.cost.project(networks["map"](x)))
        return max(0, gains[0][0] - gains[1][0] - 0.5 * gains[1][1]) / curvature if curvature > 0 else 0

    @cached_property
    def _champion(self) -> Champion:
        return Champion(self.contest)

    def _of_champion(self) -> Outcome:
        champion = self._champion
        self.require_match(champion.transport)
        found = self._with_sides_notes(champion.diagnose(self.why_no_estimate(champion.whole.forms.rows)))
        if isinstance(champion.form, EntropicMap):
            found.notes.append(_HOLDS_ROWS)
        return Outcome(self._with_columns(found, champion.rules), champion.form, champion.rules)

    def _with_columns(self, found: Diagnosis, rules: ColumnRules | None) -> Diagnosis:
        notes = []
        for columns, side in zip(self.columns or (), self.problem.sides, strict=False):
            names = side.names or [f"column {number + 1}" for number in range(side.dim)]
            if counts := [f"{count} in {name}" for name, count in zip(names, columns.wild_cells, strict=True) if count]:
                notes.append(
                    f"Wild cells of {side.origin} were redrawn from their columns: {listed(counts)}. "
                    "With column_rules=false they count as they are."
                )
        if rules and len(rules.matched):
            notes.append(f"Matched to the target's quantiles: {listed([names[n] for n in rules.matched])}.")
        return replace(found, notes=notes + found.notes)
