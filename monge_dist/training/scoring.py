"""Held-out scores during training. They are only ever logged, so no failure of theirs may cost the run."""

from collections import Counter
from collections.abc import Mapping

from torch import nn

from monge_dist.config.errors import describe
from monge_dist.core.protocols import Score
from monge_dist.training.monitor import Monitor

_MOST_FAILURES_IN_A_ROW = 3  # each may take long, as when a download times out


class Scoring:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.failures: Counter[str] = Counter()

    def record(self, scores: Mapping[str, Score], transport: nn.Module, step: int) -> None:
        for name, score in scores.items():
            if self.failures[name] == _MOST_FAILURES_IN_A_ROW:
                continue
            try:
                values = score(transport)
            except Exception as error:
                self.failures[name] += 1
                sequel = " without them from now on" * (self.failures[name] == _MOST_FAILURES_IN_A_ROW)
                self.monitor.say(f"warning: the {name} of step {step} failed ({describe(error)}); going on{sequel}")
            else:
                self.failures[name] = 0
                self.monitor.record(step, {f"held_out/{key}": value for key, value in values.items()})
