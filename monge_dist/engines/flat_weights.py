"""A network's weights as one vector, so that the exchange, the guard and the optimiser each take one call."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # values; GPU kernels want aligned matrices


class FlatWeights:
    """The network's parameters become views of `vector`, which divides into `shards` equal parts."""

    def __init__(self, network: nn.Module, shards: int) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        sizes = (parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in self.parameters)
        *self.offsets, size = accumulate(sizes, initial=0)
        self.size = size + -size % (_ALIGNMENT * shards)
        self.vector = nn.Parameter(self.join(self.parameters))
        self.gradient = torch.zeros_like(self.vector)
        self.gradients = self.split(self.gradient)
        self.tie()

    def tie(self) -> None:
        """Call it again whenever `vector` has moved."""
        for parameter, view in zip(self.parameters, self.split(self.vector.detach()), strict=True):
            parameter.data = view

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views, each laid out as its parameter is."""
        return [
            vector[offset:].as_strided(parameter.shape, parameter.stride())
            for parameter, offset in zip(self.parameters, self.offsets, strict=True)
        ]

    @torch.no_grad()
    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        vector = self.parameters[0].new_zeros(self.size)
        for view, tensor in zip(self.split(vector), tensors, strict=True):
            view.copy_(tensor)
        return vector
