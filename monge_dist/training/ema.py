"""An exponential moving average of the networks' weights."""

from copy import deepcopy

import torch
from torch import Tensor, nn


class WeightAverage:
    def __init__(self, network: nn.ModuleDict, decay: float) -> None:
        self.network, self.decay = deepcopy(network).requires_grad_(False).eval(), decay
        self.averages: list[Tensor] = list(self.network.parameters())
        self.weights: list[Tensor] = list(network.parameters())
        self.statistics = list(zip(_statistics(self.network), _statistics(network), strict=True))

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The span grows with the run, so that a short run does not export its first weights.
        decay = min(self.decay, step / (step + 10))
        torch._foreach_lerp_(self.averages, self.weights, 1 - decay)
        for kept, running in self.statistics:
            kept.copy_(running)


def _statistics(network: nn.Module) -> list[Tensor]:
    """Those of batch normalisation, in a user's network."""
    layers = (layer for layer in network.modules() if getattr(layer, "track_running_stats", False))
    return [buffer for layer in layers for buffer in layer.buffers()]
