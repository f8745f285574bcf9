"""A batch of points: plain vectors, or captions with their token encodings."""

from typing import NamedTuple

from torch import Tensor


class Captions(NamedTuple):
    """Laid out as `core/layout.py` describes, with one spare place after each caption's tokens."""

    pooled: Tensor  # [captions, dim]
    tokens: Tensor  # [rows, length, token dim]
    starts: Tensor  # [rows, length]
    lasts: Tensor  # [captions]: the spare places


Points = Tensor | Captions


def vectors(points: Points) -> Tensor:
    """What a cost sees."""
    return points.pooled if isinstance(points, Captions) else points


def with_vectors(points: Points, values: Tensor) -> Points:
    return Captions(values, *points[1:]) if isinstance(points, Captions) else values
