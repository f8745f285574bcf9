"""An exponential moving average of the networks' weights."""

from copy import deepcopy

import torch
from torch import Tensor, nn


class WeightAverage:
    def __init__(self, network: nn.ModuleDict, decay: float) -> None:
        self.network, self.decay = deepcopy(network).requires_grad_(False).eval(), decay
        self.averages: list[Tensor] = list(self.network.parameters())
        self.weights: list[Tensor] = list(network.parameters())

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The span grows with the run, so that a short run does not export its first weights.
        decay = min(self.decay, step / (step + 10))
        torch._foreach_lerp_(self.averages, self.weights, 1 - decay)
