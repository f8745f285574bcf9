"""What every run says about its own map, from unpaired rows alone."""

from dataclasses import dataclass, field

from monge_dist.metrics.duality import Gaps
from monge_dist.metrics.error_estimate import ErrorEstimate
from monge_dist.metrics.two_sample import TwoSample

_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Diagnosis:
    """What goes into a map's `report`: numbers by name, sentences, and the scores of the candidates that competed."""

    values: dict[str, float]
    notes: list[str]
    winner: str | None = None
    candidates: dict[str, dict[str, float]] = field(default_factory=dict)
    conditions: dict[str, dict[str, float]] = field(default_factory=dict)  # the values at each

    def as_report(self) -> dict:
        contest = {"winner": self.winner, "candidates": self.candidates} if self.winner else {}
        return (
            self.values | contest | ({"conditions": self.conditions} if self.conditions else {}) | {"notes": self.notes}
        )


def diagnose(transport_cost: float, test: TwoSample, gaps: Gaps | None, estimate: ErrorEstimate | str) -> Diagnosis:
    """`estimate` may be why there is none."""
    values = {"transport_cost": transport_cost, "mismatch": test.mismatch, "two_sample_p": test.p_value}
    notes = []
    if test.p_value < _SIGNIFICANCE:
        notes.append("The two-sample test tells the mapped source from the target; mismatch says by how much.")
    if gaps:
        values |= vars(gaps) | {"error_bound": (2 * max(0, gaps.map_gap + gaps.potential_gap)) ** 0.5}
    if isinstance(estimate, str):
        return Diagnosis(values, [*notes, f"There is no error estimate: {estimate}."])
    names = "estimated_error_percent", "estimated_error_low", "estimated_error_high"
    return Diagnosis(values | dict(zip(names, estimate, strict=True)), notes)
