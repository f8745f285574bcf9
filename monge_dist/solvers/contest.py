"""Candidates compete on held-out rows, and the simplest that is not clearly beaten wins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.gaussian import as_divisor
from monge_dist.core.protocols import Validation
from monge_dist.distributions.base import Distribution
from monge_dist.metrics.duality import DualPair
from monge_dist.metrics.error_estimate import mean_curvature
from monge_dist.metrics.two_sample import mismatch_validation
from monge_dist.nn.closed_forms import ClosedForm, DilationMap, EntropicMap
from monge_dist.nn.column_rules import ColumnRules
from monge_dist.problem import Problem
from monge_dist.solvers.closed_forms import ENTROPIC_ROWS, ClosedForms, TrainingRows
from monge_dist.solvers.columns import ColumnFacts, column_rules, sample_size
from monge_dist.solvers.validator import SCORED_ROWS

FOLDS = 5
_COPULA = "sorting, then linear"
_COMPARED_ROWS = 1000
_PIECE_VALUES = 2**19
_SHRINKS = (0.8, 0.5, 0.25, 0.1, 0.03, 0.005, 1e-6)
_BLURS = (0.3, 0.1, 0.03)
_CLEARLY = {"dual": 1, "outputs": 2}  # in standard errors
_LEAST_MISMATCH = 2e-4  # that counts; an error of 0.04 % in every column gives about this

Maker = Callable[[ClosedForms], ClosedForm]


@dataclass(frozen=True)
class Score:
    """Both are errors up to a constant, with a term for each held-out row."""

    dual: Validation | None  # E1 + E2, for a map that has a potential
    outputs: Validation  # the mismatch, on standardised columns

    @staticmethod
    def joined(scores: Sequence["Score"]) -> "Score":
        duals = [score.dual for score in scores if score.dual]
        return Score(
            Validation.joined(duals) if duals else None, Validation.joined([score.outputs for score in scores])
        )

    @property
    def is_finite(self) -> bool:
        return not (self.outputs.fault or (self.dual and self.dual.fault))

    def looks_worse_than(self, other: "Score") -> bool:
        excess, noise = self.outputs.excess_over(other.outputs)
        leeway = max(_LEAST_MISMATCH, 0.5 / len(self.outputs.error_terms[0]))
        return excess > _CLEARLY["outputs"] * noise + leeway

    def is_beaten_by(self, other: "Score", errors: float = _CLEARLY["dual"]) -> bool:
        if self.dual is None or other.dual is None:
            return self.dual is None
        excess, noise = self.dual.excess_over(other.dual)
        return excess > errors * noise


def winner_of(scores: dict[str, Score]) -> str:
    """They are listed from the simplest on. No dual counts for a map whose outputs are clearly worse than another's."""
    scores = {name: score for name, score in scores.items() if score.is_finite} or scores
    closest = min(scores.values(), key=lambda score: score.outputs.error)
    sound = {name: score for name, score in scores.items() if not score.looks_worse_than(closest)}
    best = min(sound.values(), key=lambda score: score.dual.error if score.dual else np.inf)
    return next(name for name, score in sound.items() if score is best or not score.is_beaten_by(best))


class Fold:
    """Training rows, and the held-out rows that score what is fitted to them: of the same `sides`, or of `held`."""

    def __init__(self, contest: "Contest", sides: Sequence[Distribution], held: Sequence[Distribution] = ()) -> None:
        self.cost, self.columns, self.sides = contest.problem.host_cost, contest.columns, held or sides
        fences = [columns.fences for columns in self.columns] if self.columns else [None, None]
        self.source, self.target = (TrainingRows(side, self.cost, own) for side, own in zip(sides, fences, strict=True))
        self.forms = ClosedForms(self.source, self.target, contest.problem.quadratic_unit)

    @cached_property
    def held_out(self) -> tuple[Tensor, Tensor]:
        x, y = (
            rows.clip(self.cost.project(side.tensor(side.held_out()[side.field][:SCORED_ROWS]).double()))
            for rows, side in zip((self.source, self.target), self.sides, strict=True)
        )
        return x, y

    @torch.no_grad()
    def rules_for(self, transport: Callable[[Tensor], Tensor], rows: int | None = None) -> ColumnRules | None:
        if not self.columns:
            return None
        mapped, ordered = (
            torch.cat(list(map(transport, self.source.rows[:rows].split(_PIECE_VALUES // self.forms.dim)))),
            self.target.ordered,
        )
        noise = (1 / min(len(mapped), self.source.count) + 1 / min(ordered.shape[1], self.target.count)) ** 0.5
        return column_rules(*self.columns, mapped, self.target.rows, ordered, noise)

    @torch.no_grad()
    def finished(self, transport: Callable[[Tensor], Tensor], mapped: Tensor | None = None) -> Tensor:
        """Its outputs on the held-out rows, which may be given as `mapped`, after their column rules."""
        mapped, rules = (
            transport(self.held_out[0]) if mapped is None else mapped,
            self.rules_for(transport, SCORED_ROWS),
        )
        return self.cost.project(rules(mapped) if rules else mapped)

    def score(self, finished: Tensor, pair: DualPair | None) -> Score:
        mapped, y = self.target.clip(finished)[:_COMPARED_ROWS], self.held_out[1][:_COMPARED_ROWS]
        divisor = 1 if self.cost.on_sphere else as_divisor(self.target.deviations)
        return Score(pair.comparable_error() if pair else None, mismatch_validation(mapped / divisor, y / divisor))

    def score_form(self, form: ClosedForm) -> Score:
        return self.score(self.finished(form), dual_pair(form, self.cost, *self.held_out))


@torch.no_grad()
def dual_pair(form: ClosedForm, cost: Callable, x: Tensor, y: Tensor) -> DualPair | None:
    if not form.is_optimal:
        return None
    x, y, cost = form.source.standardize(x), form.target.standardize(y), form.centred_cost(cost)
    pair = DualPair(cost, partial(form.centred_potential, cost=cost), x, form.move(x), y, unit=float(form.unit) or 1)
    if isinstance(form, EntropicMap):
        return replace(pair, other_starts=[form.linear(x)], inverse_curvature=form.linear)
    return replace(pair, is_exact=True)


class Contest:
    """Among the closed forms of some `families`, by cross-validation. `given` is a map to fine-tune."""

    def __init__(
        self, problem: Problem, columns: tuple[ColumnFacts, ColumnFacts] | None, families: Sequence[str]
    ) -> None:
        self.problem, self.columns, self.families = problem, columns, families
        self.given: ClosedForm | None = None
        self.makers: dict[str, Maker] = {}
        self.most_folds = FOLDS
        # Where conditions take one champion: all their contests, and those whose folds choose it.
        self.allies, self.choosers = [self], [self]

    @property
    def has_entries(self) -> bool:
        suits = {"linear": True, "sorting": self.suits_columns, "entropic": self.suits_entropic}
        return any(suits[family] for family in self.families)

    @property
    def suits_columns(self) -> bool:
        return self.problem.quadratic_unit is not None and not self.problem.cost.on_sphere

    @property
    def suits_entropic(self) -> bool:
        return bool(self.problem.quadratic_unit) and all(
            own.problem.effective_rows <= ENTROPIC_ROWS for own in self.allies
        )

    @cached_property
    def tables(self) -> list[Distribution]:
        return [side.as_table(max(sample_size(side.dim), 100 * side.dim)) for side in self.problem.sides]

    @cached_property
    def whole(self) -> Fold:
        return Fold(self, [side.configured(fold=None) for side in self.tables])

    @cached_property
    def folds(self) -> list[Fold]:
        """One is enough for a table with many rows or columns."""
        dim, rows = self.tables[0].dim, min(side.effective_rows() for side in self.tables)
        count = min(1.5e6 / (rows * dim + min(dim, rows) ** 3 / 300), 2 * SCORED_ROWS * FOLDS / rows)
        folds = range(int(np.clip(count, 1, self.most_folds)))
        return [Fold(self, [side.configured(held_out_share=1 / FOLDS, fold=k) for side in self.tables]) for k in folds]

    @cached_property
    def scores(self) -> dict[str, Score]:
        found: dict[str, Score] = {}
        folds = [fold for chooser in self.choosers for fold in chooser.folds]
        for name, make in self._entries(found):
            self.makers[name] = make
            found[name] = Score.joined([fold.score_form(make(fold.forms)) for fold in folds])
        return found

    @cached_property
    def champion(self) -> str:
        winner = winner_of(self.scores)
        return _COPULA if self.choosers[1:] and self._needs_both(winner) else winner

    def _needs_both(self, winner: str) -> bool:
        """Whether sorting and correlations each mend the diagonal map, by about as much.

        The two in a row have no dual to win by. One small table cannot show this much, but many conditions can.
        """
        if not (both := self.scores.get(_COPULA)) or both.looks_worse_than(self.scores[winner]):
            return False
        linear = min(
            (own for name, own in self.scores.items() if name.startswith(("linear", "full"))),
            key=_dual_error,
            default=None,
        )
        plain, sorting = self.scores.get("diagonal"), self.scores["sorting, smoothed"]
        if not (linear and plain) or winner.startswith("entropic"):
            return False
        are_close = not (linear.is_beaten_by(sorting, errors=4) or sorting.is_beaten_by(linear, errors=4))
        return are_close and plain.is_beaten_by(linear) and plain.is_beaten_by(sorting, errors=0)

    @cached_property
    @torch.no_grad()
    def percent_for_dual(self) -> float:
        """The error, as a share of the variance, that costs one unit of the dual."""
        fold = self.folds[0]
        x, y = (side.clip(side.rows[:SCORED_ROWS]) for side in (fold.source, fold.target))
        return (
            200 / (mean_curvature(fold.cost, x, fold.cost.project(self.champion_on(fold)(x))) * y.var(0).sum()).item()
        )

    def follow(self, leader: "Contest") -> None:
        self.scores, self.makers = leader.scores, leader.makers

    def admits(self, form: ClosedForm) -> bool:
        """Whether a map that was fitted under some cost is optimal under this one too."""
        unit = self.problem.quadratic_unit
        return self.has_entries and bool(unit or (not form.unit and isinstance(form, DilationMap) == (unit is None)))

    def champion_on(self, fold: Fold) -> ClosedForm:
        return self.makers[self.champion](fold.forms)

    def _entries(self, found: dict[str, Score]) -> Iterator[tuple[str, Maker]]:
        """From the simplest on. What is tried next depends on the scores `found` so far."""
        forms, shrink = self.folds[0].forms, 1.0
        if self.given:
            yield "train.init", partial(ClosedForms.recentred, form=self.given)
        if "linear" in self.families:
            yield "shift", ClosedForms.shift
            yield "scalar", ClosedForms.scalar
            if forms.dim > 1 and self.suits_columns:
                yield "diagonal", ClosedForms.diagonal
            for value in _SHRINKS if forms.dim > 1 and forms.unit else ():
                before = list(found.values())[-1]
                name = "full linear" if value == _SHRINKS[-1] else f"linear, shrunk by {value:g}"
                yield name, partial(ClosedForms.linear, shrink=value)
                if not found[name].is_beaten_by(before):
                    shrink = value
                elif found[name].outputs.error > before.outputs.error - _LEAST_MISMATCH:
                    break
        if "sorting" in self.families and self.suits_columns:
            yield "sorting, smoothed", partial(ClosedForms.sorting, is_fine=False)
            yield "sorting", partial(ClosedForms.sorting, is_fine=True)
            if forms.dim > 1:
                yield _COPULA, ClosedForms.copula
        if "entropic" in self.families and self.suits_entropic:
            for blur in _BLURS:
                best = min((score for score in found.values() if score.dual), key=_dual_error, default=None)
                yield (name := f"entropic, blur {blur:g}"), partial(ClosedForms.entropic, shrink=shrink, blur=blur)
                if best and found[name].is_beaten_by(best, errors=3):
                    break


def _dual_error(score: Score) -> float:
    return score.dual.error if score.dual and score.is_finite else np.inf
