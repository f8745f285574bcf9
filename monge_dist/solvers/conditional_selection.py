"""The validator of many conditions. One closed form is chosen for all, and meets the network at each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.core.anchors import evenly_spread
from monge_dist.core.protocols import Validation
from monge_dist.metrics.diagnosis import Diagnosis
from monge_dist.problem import Problem
from monge_dist.solvers.conditional import networks_of
from monge_dist.solvers.contest import FOLDS, Score
from monge_dist.solvers.selection import NETWORK, SelectingValidator
from monge_dist.solvers.validator import Outcome, Validator

_LEAST_WATCHED, _MOST_WATCHED = 3, 8  # conditions that choose for all
_WATCHED_ROWS = 12_000  # enough for that, over all of them
_HELD_OUT_ROWS = 3000  # and over all their folds


class ConditionalValidator(SelectingValidator):
    """A `SelectingValidator` for each of a problem's `parts`, which choose one closed form together."""

    def __init__(self, problem: Problem, candidates: Sequence[str], column_rules: bool = True) -> None:
        assert problem.grouping
        Validator.__init__(self, problem)
        self.grouping, self.parts = (
            problem.grouping,
            [SelectingValidator(p, candidates, column_rules) for p in problem.parts],
        )
        rows = float(np.mean([part.effective_rows for part in problem.parts]))
        count = round(np.clip(_WATCHED_ROWS / rows, _LEAST_WATCHED, _MOST_WATCHED))
        self.watched_parts = dict(evenly_spread(list(enumerate(self.parts)), count))
        self.contest, self.has_fallback = self.parts[0].contest, all(part.has_fallback for part in self.parts)
        for part in self.parts:
            folds = FOLDS * _HELD_OUT_ROWS / (len(self.watched_parts) * part.problem.effective_rows)
            part.contest.most_folds = round(np.clip(folds, 1, FOLDS))
            part.contest.allies = [other.contest for other in self.parts]
            part.contest.choosers = [other.contest for other in self.watched_parts.values()]

    def begin_without_contest(self, solver: Any, device: torch.device) -> None:
        self.solver, self.device = solver, device
        nn.ModuleDict(solver.networks).to(device)  # a part's copy of its networks could not move their shared heads
        for part in self.parts[1:] if self.has_fallback else ():
            part.contest.follow(self.contest)
        for part, own in zip(self.parts, solver.parts, strict=True):
            part.begin_without_contest(own, device)

    def validate(self, networks: nn.ModuleDict) -> Validation:
        found = [part.validate(networks_of(networks, number)) for number, part in self.watched_parts.items()]
        if broken := next((own for own in found if own.fault), None):
            return broken
        leeway, trusted = max(own.leeway for own in found), sum(own.is_trusted for own in found)
        return replace(Validation.joined(found), leeway=leeway, is_trusted=trusted > 0.7 * len(found))

    def _network_scores(self, networks: nn.ModuleDict) -> dict[int, Score]:
        return {n: part._network_score(networks_of(networks, n)) for n, part in self.watched_parts.items()}

    @cached_property
    def _rival(self) -> Score:
        return Score.joined([part._rival for part in self.watched_parts.values()])

    def _is_too_stiff(self) -> bool:
        return bool(np.mean([part._is_too_stiff() for part in self.watched_parts.values()]) > 0.3)

    def _champions_error(self) -> float:
        return float(np.mean([part._champions_error() for part in self.watched_parts.values()]))

    def is_hopeless(self, networks: nn.ModuleDict) -> bool:
        scores = self._network_scores(networks)
        own = (self.parts[number]._is_hopeless(score) for number, score in scores.items())
        return self._is_hopeless(Score.joined(list(scores.values()))) and sum(own) >= 0.75 * len(scores)

    def conclude(self, networks: nn.ModuleDict | None) -> Outcome:
        scores, favours_network = self._network_scores(networks) if networks and self.has_fallback else {}, False
        if scores:  # one condition's few held-out rows seldom decide it
            duel = {self.contest.champion: self._rival, NETWORK: Score.joined(list(scores.values()))}
            favours_network = self._winner_of_duel(duel) == NETWORK
        outcomes, rows = [], {}
        for number, (part, point) in enumerate(zip(self.parts, self.grouping.anchors.points, strict=True)):
            label, count = self.grouping.anchors.label(point), self.problem.parts[number].target.effective_rows()
            try:
                shared = networks and networks_of(networks, number)
                outcomes.append(part._conclude(shared, scores.get(number), favours_network))
            except MongeError as error:
                raise MongeError(f"at {label}, {error}") from error
            part.forget_rows()
            rows[label] = {"target_rows": round(count)} | outcomes[-1].diagnosis.values
        found = [outcome.diagnosis for outcome in outcomes]
        values = {
            key: float(np.mean([own.values[key] for own in found]))
            for key in found[0].values
            if all(key in own.values for own in found)
        }
        values["two_sample_p"] = min(1, len(found) * min(own.values["two_sample_p"] for own in found))  # Bonferroni's
        notes = {
            note: [label for label, own in zip(rows, found, strict=True) if note in own.notes]
            for note in chain(*(own.notes for own in found))
        }
        worded = [note if len(at) == len(found) else f"At {_some(at)}: {note}" for note, at in notes.items()]
        closed = [label for label, outcome in zip(rows, outcomes, strict=True) if outcome.form]
        if 0 < len(closed) < len(rows):
            worded.append(f"The closed form “{self.contest.champion}” beat the network at {_some(closed)}.")
        diagnosis = Diagnosis(values, [*self.grouping.notes, *worded], conditions=rows)
        if self.has_fallback:
            winner = self.contest.champion if len(closed) == len(rows) else NETWORK
            table = next(own.candidates for own in found if own.winner == winner)
            diagnosis = replace(diagnosis, winner=winner, candidates=table)
        return Outcome(diagnosis, outcomes[0].form if len(closed) == len(rows) else None, parts=outcomes)


def _some(labels: list[str]) -> str:
    return "; ".join(labels[:3]) + f" and {len(labels) - 3} more" * (len(labels) > 3)
