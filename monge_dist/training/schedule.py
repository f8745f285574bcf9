"""The learning rate over a run."""

import math

from monge_dist.config.recipe import TrainSpec


def lr_factor(spec: TrainSpec, progress: float) -> float:
    """The share of the peak rate when `progress`, from 0 to 1, of the run is done."""
    if progress < spec.warmup:
        return progress / spec.warmup
    decayed = min(1, (progress - spec.warmup) / (1 - spec.warmup))
    return {"cosine": (1 + math.cos(math.pi * decayed)) / 2, "linear": 1 - decayed, "constant": 1}[spec.schedule]
