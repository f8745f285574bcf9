"""How far a run is, and the learning rate there."""

import math
import time

from monge_dist.config.specs import TrainSpec


class Clock:
    """Progress from 0 to 1: by steps, or by the time left to the deadline where that is further."""

    def __init__(self, spec: TrainSpec, deadline: float | None, progress_so_far: float) -> None:
        self.steps, self.deadline = spec.steps, deadline
        self.started, self.progress_so_far = time.time(), progress_so_far

    def progress(self, step: int) -> float:
        if self.deadline is None:
            return step / self.steps
        spent = (time.time() - self.started) / max(self.deadline - self.started, 1e-9)
        return min(1, max(step / self.steps, self.progress_so_far + (1 - self.progress_so_far) * spent))


def lr_factor(spec: TrainSpec, progress: float) -> float:
    """The share of the peak rate when `progress` of the run is done."""
    if progress < spec.warmup:
        return progress / spec.warmup
    decayed = min(1, (progress - spec.warmup) / (1 - spec.warmup))
    return {"cosine": (1 + math.cos(math.pi * decayed)) / 2, "linear": 1 - decayed, "constant": 1}[spec.schedule]
