"""Everything that a rank needs to start."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from monge_dist.config.recipe import Recipe
from monge_dist.launch.folder import RunFolder

if TYPE_CHECKING:
    from monge_dist.launch.preflight import Inputs

_SECONDS_TO_FINISH = 2  # for the error estimate
_SECONDS_TO_REPORT = 2  # for the picture, and for the process to end
_SHARE_IN_RESERVE = 0.01


@dataclass(frozen=True)
class RunPlan:
    recipe: Recipe
    folder: RunFolder
    inputs: "Inputs"
    started: float = field(default_factory=time.time)
    joins_launcher: bool = True  # False inside a user's program, whose own launcher is none of our business
    is_kept: bool = True  # False for a temporary folder, which gets no curves and no report
    stated: tuple[str, ...] = ()  # the recipe keys that the user overrides

    @property
    def deadline(self) -> float | None:
        """When training has to end, so that the whole command ends within `train.max_seconds`."""
        budget = self.recipe.train.max_seconds
        return (
            budget
            and self.started + (1 - _SHARE_IN_RESERVE) * budget - _SECONDS_TO_FINISH - _SECONDS_TO_REPORT * self.is_kept
        )
