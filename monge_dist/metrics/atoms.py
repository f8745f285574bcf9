"""Whether a sample is partly discrete."""

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.hashing import vector_hashes

_LEAST_COPIES, _LEAST_MASS = 5, 0.005
_LEAST_GAP = 0.01  # squared, as a share of the variance; rounded measurements repeat too, but lie closer


def has_distant_atoms(sample: Tensor) -> bool:
    """Whether points that recur often stand far from all others, on average over the sample."""
    _, firsts, counts = np.unique(vector_hashes(sample.numpy()), return_index=True, return_counts=True)
    points, copies = sample[torch.from_numpy(firsts)], torch.from_numpy(counts)
    is_atom = copies >= max(_LEAST_COPIES, _LEAST_MASS * len(sample))
    if not is_atom.any() or len(points) < 2:
        return bool(is_atom.any())
    points = points.double() - points.double().mean(dim=0)
    gaps = torch.cdist(points[is_atom], points).topk(2, largest=False).values[:, 1]
    return bool((copies[is_atom] * gaps.square()).sum() > _LEAST_GAP * len(sample) * sample.double().var(dim=0).sum())
