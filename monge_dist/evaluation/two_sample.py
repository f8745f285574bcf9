"""Whether the mapped source and the target look like one distribution."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from monge_dist.core.protocols import Verdict

BROKEN_MISMATCH = 0.1
_MOST_ROWS = 2000


@dataclass(frozen=True)
class TwoSample:
    mismatch: float  # the energy distance over the mean distance within the target: 0 if alike, about 0.4 if collapsed
    p_value: float


def two_sample_test(mapped: Tensor, target: Tensor, permutations: int = 199) -> TwoSample:
    """The energy test. The rows must be in random order."""
    rows = min(len(mapped), len(target), _MOST_ROWS)
    target = target[:rows].double().cpu()
    both = (torch.cat([mapped[:rows].double().cpu(), target]) - target.mean(dim=0)) / target.std(dim=0).norm().clamp(
        1e-300
    )
    distances = torch.cdist(both.float(), both.float()).fill_diagonal_(0)
    generator = torch.Generator().manual_seed(0)
    orders = [torch.arange(2 * rows), *(torch.randperm(2 * rows, generator=generator) for _ in range(permutations))]
    signs = torch.stack(orders, dim=1).lt(rows) * 2.0 - 1
    total, contrast = distances.sum(), (signs * (distances @ signs)).sum(dim=0)
    energies = (total - contrast) / (2 * rows**2) - (total + contrast) / (2 * rows * (rows - 1))
    within = distances[rows:, rows:].sum() / (rows * (rows - 1))
    return TwoSample(float(energies[0] / within), float((energies >= energies[0]).float().mean()))


class MismatchWatch:
    """Tells a broken map from a rough one, on a few fixed rows. Training rows will do: breakage shows on any."""

    ROWS = 600

    def __init__(self, mismatch: Callable[[nn.Module], float], rows: int, first_map: nn.Module) -> None:
        self.mismatch, self.tolerance = mismatch, BROKEN_MISMATCH + 10 / rows
        self.first = mismatch(first_map)

    def judge(self, transport: nn.Module) -> Verdict:
        """The map is broken if it is much worse than it started."""
        found = self.mismatch(transport)
        is_sound = found < self.tolerance + 1.5 * self.first
        return Verdict(found, None if is_sound else f"the map has left the target (mismatch {found:.2g})")
