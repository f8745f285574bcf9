"""An exponential moving average of the networks' weights."""

from copy import deepcopy

import torch
from torch import nn


class WeightAverage:
    def __init__(self, network: nn.ModuleDict, decay: float) -> None:
        self.source, self.decay = network, decay
        self.network = deepcopy(network).requires_grad_(False).eval()

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The span grows with the run, so that a short run does not export its first weights.
        decay = min(self.decay, step / (step + 10))
        torch._foreach_lerp_(list(self.network.parameters()), list(self.source.parameters()), 1 - decay)
