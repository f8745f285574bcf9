"""What every run says about its own map, from unpaired rows alone."""

from dataclasses import dataclass

from monge_dist.core.costs import Cost
from monge_dist.metrics.duality import Gaps
from monge_dist.metrics.two_sample import TwoSample

_SIGNIFICANCE = 0.01
_ATOMS = (
    "The target has atoms: much of it lies on a few repeated points. The true map jumps between them, while a network "
    "puts some outputs in the gaps. The error estimate does not see that, so none is given."
)


@dataclass(frozen=True)
class Diagnosis:
    """What goes into a map's `report`: numbers by name, and sentences."""

    values: dict[str, float]
    notes: list[str]


def diagnose(
    cost: Cost,
    transport_cost: float,
    test: TwoSample,
    gaps: Gaps | None,
    same_dim: bool,
    has_atoms: bool = False,
) -> Diagnosis:
    values = {"transport_cost": transport_cost, "mismatch": test.mismatch, "two_sample_p": test.p_value}
    notes = []
    if test.p_value < _SIGNIFICANCE:
        notes.append("The two-sample test tells the mapped source from the target; mismatch says by how much.")
    if gaps is None:
        return Diagnosis(values, [*notes, "This objective has no potential for the cost, so it has no error estimate."])
    if has_atoms:
        return Diagnosis(values, [*notes, _ATOMS])
    values |= {
        "map_gap": gaps.map_gap,
        "potential_gap": gaps.potential_gap,
        "error_bound": gaps.bound,
        "estimated_error_percent": gaps.error_percent,
    }
    if caveat := cost.caveat if same_dim else "the two spaces differ in dimension":
        notes.append(
            f"The error bound's assumptions do not hold for the cost {cost.spec.name}: {caveat}. Take it as a guide."
        )
    return Diagnosis(values, notes)
