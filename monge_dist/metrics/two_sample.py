"""Whether the mapped source and the target look like one distribution."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monge_dist.core.protocols import Validation

BROKEN_MISMATCH = 0.1
MOST_ROWS = 2000
_PERMUTATIONS = 199


@dataclass(frozen=True)
class TwoSample:
    mismatch: float  # the energy distance over the mean distance within the target: 0 if alike, about 0.4 if collapsed
    p_value: float


def two_sample_test(mapped: Tensor, target: Tensor) -> TwoSample:
    """The energy test. The rows must be in random order."""
    distances = _distances(mapped, target)
    rows = len(distances) // 2
    generator = torch.Generator().manual_seed(0)
    orders = [torch.arange(2 * rows), *(torch.randperm(2 * rows, generator=generator) for _ in range(_PERMUTATIONS))]
    signs = torch.stack(orders, dim=1).lt(rows) * 2.0 - 1
    total, contrast = distances.sum(), (signs * (distances @ signs)).sum(dim=0)
    energies = (total - contrast) / (2 * rows**2) - (total + contrast) / (2 * rows * (rows - 1))
    within = distances[rows:, rows:].sum() / (rows * (rows - 1))
    return TwoSample(float(energies[0] / within), float((energies >= energies[0]).float().mean()))


def _distances(mapped: Tensor, target: Tensor) -> Tensor:
    """Among equally many rows of the two, the mapped ones first."""
    rows = min(len(mapped), len(target), MOST_ROWS)
    target = target[:rows].double().cpu()
    both = (torch.cat([mapped[:rows].double().cpu(), target]) - target.mean(dim=0)) / target.std(dim=0).norm().clamp(
        1e-300
    )
    return torch.cdist(both.float(), both.float()).fill_diagonal_(0)


def mismatch_validation(mapped: Tensor, target: Tensor) -> Validation:
    """Its terms are each row's influence on the mismatch, so two maps can be compared row by row."""
    distances = _distances(mapped, target)
    rows = len(distances) // 2
    across = distances[:rows, rows:]
    among_mapped, among_target = (
        among.sum(dim=1) / (rows - 1) for among in (distances[:rows, :rows], distances[rows:, rows:])
    )
    of_mapped = 2 * (across.mean(dim=1) - among_mapped) + among_mapped.mean()
    of_target = 2 * (across.mean(dim=0) - across.mean() - among_target) + among_target.mean()
    validation = Validation.of_terms([terms.double() / among_target.mean() for terms in (of_mapped, of_target)])
    # A map that has learned these very rows by heart scores -2 / rows, and is no better than one that scores 0.
    return replace(validation, leeway=2 / rows)
