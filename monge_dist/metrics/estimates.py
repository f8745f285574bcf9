"""Measured values, with their uncertainty."""

import math
from typing import NamedTuple

from torch import Tensor


class Estimate(NamedTuple):
    value: float
    margin: float | None = None  # half the width of a 95 % confidence interval

    @staticmethod
    def of_mean(values: Tensor) -> "Estimate":
        values = values.double()
        return Estimate(float(values.mean()), 1.96 * float(values.std()) / len(values) ** 0.5)

    @staticmethod
    def of_share(hits: Tensor) -> "Estimate":
        """Agresti and Coull's margin, which does not vanish when all or none hit."""
        share = (float(hits.sum()) + 2) / (len(hits) + 4)
        return Estimate(float(hits.double().mean()), 1.96 * (share * (1 - share) / (len(hits) + 4)) ** 0.5)

    def __str__(self) -> str:
        if self.margin is None or not math.isfinite(self.margin):
            return f"{self.value:.4g}"
        if self.margin < 1e-7:  # rounding alone
            return f"{round(self.value, 6) + 0:g}"
        decimals = max(0, -math.floor(math.log10(self.margin)) + 1)
        return f"{self.value:.{decimals}f} ± {self.margin:.{decimals}f}"


Scores = dict[str, Estimate]
"""By metric."""


def values_of(scores: Scores) -> dict[str, float]:
    return {name: estimate.value for name, estimate in scores.items()}
