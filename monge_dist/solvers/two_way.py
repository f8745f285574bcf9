"""The saddle scheme in both directions at once, for the quadratic cost.

T = id + ∇φ attains the c-transform of the potential −ψ, and S = id + ∇ψ that of −φ. So each network is the map of one
saddle problem and the potential of the other, and takes a weighted sum of its two gradients. The other network's error
enters them with opposite signs: the iteration no longer rotates, and one update of each per round is stable.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.protocols import Phase, Stream
from monge_dist.nn.canonical import GradientField
from monge_dist.solvers.canonical import CanonicalSolver

# At 1, small errors cancel exactly, and the networks slowly learn folds that hide in each other's error.
_MAP_WEIGHT = 2


class TwoWaySolver(CanonicalSolver):
    """T = id + ∇φ and its inverse id + ∇ψ, each the other's potential, for the quadratic and the cosine cost."""

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        onward, back = self.networks["map"].onward, self.networks["map"].back

        def loss(z: Tensor, w: Tensor) -> dict[str, Tensor]:
            return {"loss": _one_way(onward, back, z) + _one_way(back, onward, w)}

        return [Phase.of("map", self.settings.map, [source, target], loss)]

    def canonical_potential(self, networks: nn.ModuleDict) -> Any:
        return networks["map"].canonical_potential

    @torch.no_grad()
    def round_trip_error(self, networks: nn.ModuleDict, y: Tensor) -> float:
        transport: Any = networks["map"]
        w = transport.encode(y, False)
        misses = (transport.move(transport.move_back(w)) - w).double() @ transport.decode_target
        return float(misses.square().sum(dim=1).mean())


def _one_way(own: GradientField, other: GradientField, points: Tensor) -> Tensor:
    value, step = own.value_and_step(points)
    # The same point with its gradient reversed: the map descends on other(·), while `other`'s weights ascend on it.
    arrival = points + step.detach() + _MAP_WEIGHT * (step.detach() - step)
    return value + _MAP_WEIGHT * step.square().sum(dim=1) / 2 - other(arrival)
