"""Which draws a call of a stochastic map asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.core.hashing import content_hash, draw_keys
from monge_dist.core.points import Points, vectors

MOST_DRAWS = 10**7


@dataclass(frozen=True)
class Draws:
    n: int = 1  # for each row
    seed: int | None = None  # without one, torch's global generator gives it
    variety: float = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.n, Integral) and 0 < self.n <= MOST_DRAWS):
            raise MongeError(f"the number of draws is {self.n!r}, and must be a whole number from 1 to {MOST_DRAWS:,}")
        if self.seed is not None and not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**64):
            raise MongeError(f"the seed is {self.seed!r}, and must be a whole number from 0 to 2⁶⁴ − 1")
        if not 0 <= self.variety <= 1:
            raise MongeError(f"variety={self.variety} is not between 0 and 1")

    def in_turn(
        self, sample: Callable[[Points, np.ndarray, float], Tensor], hashes: np.ndarray
    ) -> Callable[[Points], Tensor]:
        """A function to call on the rows with these `hashes`, piece by piece and in order."""
        left = draw_keys(hashes, int(torch.randint(2**62, ()) if self.seed is None else self.seed))

        def next_piece(points: Points) -> Tensor:
            nonlocal left
            own, left = np.split(left, [len(vectors(points))])
            return sample(points, own[:, None] + np.arange(self.n, dtype=np.uint64), self.variety)

        return next_piece


def caption_hashes(captions: Sequence[str]) -> np.ndarray:
    return np.array([content_hash(caption.encode(errors="replace")) for caption in captions], np.int64)
