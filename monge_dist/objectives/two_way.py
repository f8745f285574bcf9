"""The saddle scheme in both directions at once, for the quadratic cost.

T = id + ∇φ is the best reply to the potential −ψ, and S = id + ∇ψ is the best reply to −φ. So each network is the map
of one saddle problem and the potential of the other, and takes a weighted sum of its two gradients. The other network's
error enters them with opposite signs: the game's rotation is gone, and one update of each per round is stable.
"""

from torch import Tensor

from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Phase, Stream
from monge_dist.networks.canonical import GradientField, TwoWayMap

# At 1, small errors cancel exactly, and the networks slowly learn folds that hide in each other's error.
_REPLY_WEIGHT = 2


def two_way_phases(transport: TwoWayMap, streams: tuple[Stream, Stream], recipe: Recipe) -> tuple[Phase]:
    """The streams are in canonical coordinates."""

    def loss(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        z, w = batch
        return {"loss": _one_way(transport.onward, transport.back, z) + _one_way(transport.back, transport.onward, w)}

    return (Phase.of("map", recipe.map, streams, loss),)


def _one_way(own: GradientField, other: GradientField, points: Tensor) -> Tensor:
    value, step = own.value_and_step(points)
    # The same point with its gradient reversed: the map descends on other(·), while `other`'s weights ascend on it.
    arrival = points + step.detach() + _REPLY_WEIGHT * (step.detach() - step)
    return value + _REPLY_WEIGHT * step.square().sum(dim=1) / 2 - other(arrival)
