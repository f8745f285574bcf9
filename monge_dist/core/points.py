"""A batch of points: plain vectors, or captions with their token encodings."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Captions:
    pooled: Tensor  # [rows, width]
    tokens: Tensor  # [sum of lengths, token width], the captions end to end
    lengths: np.ndarray  # [rows]; on the host, so that laying out a batch never waits for the device


Points = Tensor | Captions


def vectors(points: Points) -> Tensor:
    """What a cost sees."""
    return points.pooled if isinstance(points, Captions) else points


def with_vectors(points: Points, values: Tensor) -> Points:
    return replace(points, pooled=values) if isinstance(points, Captions) else values
