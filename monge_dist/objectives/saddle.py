"""max over f, min over T of  L(T, f) = E[c(x, T(x)) − f(T(x))] + E[f(y)]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Cost, Phase, Stream
from monge_dist.networks.standard import StandardPotential

Penalty = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Added to f's loss, from x, T(x) and y."""


def reply_penalty(potential: StandardPotential, cost: Cost, weight: float) -> Penalty | None:
    """About what T(x) would still gain by moving to the best reply to f.

    With it, f climbs the true dual and not T's lagging picture of it, which damps the game. It vanishes at the saddle
    point, so it does not move the answer.
    """

    def penalty(x: Tensor, mapped: Tensor, _: Tensor) -> Tensor:
        mapped = mapped.detach().requires_grad_()
        (slopes,) = torch.autograd.grad((cost(x, mapped) - potential(mapped)).sum(), mapped, create_graph=True)
        standard = (slopes * (potential.target.spread / potential.gain).to(slopes)).float()
        return weight * standard.square().sum(dim=1) * standard.shape[1] ** 0.5 / 2

    return penalty if weight else None


def saddle_phases(
    transport: nn.Module,
    potential: nn.Module,
    cost: Cost,
    streams: tuple[Stream, Stream],
    recipe: Recipe,
    unit: float = 1,
    penalty: Penalty | None = None,
) -> tuple[Phase, Phase]:
    """The losses are divided by `unit`, so that the cost's scale does not matter."""

    def map_loss(x: Points) -> dict[str, Tensor]:
        mapped = transport(x)
        with torch.autocast(mapped.device.type, enabled=False):
            costs = cost(vectors(x), mapped)
        return {"loss": ((costs - potential(mapped)) / unit).float(), "cost": costs.float()}

    def potential_loss(batch: tuple[Points, Tensor]) -> dict[str, Tensor]:
        x, y = batch
        with torch.no_grad():
            mapped = transport(x)
        at_mapped, at_target = potential(torch.cat([mapped, y])).chunk(2)
        loss = (at_mapped - at_target) / unit
        return {"loss": loss + penalty(vectors(x), mapped, y) if penalty else loss}

    return (
        Phase.of("map", recipe.map, streams[:1], lambda batch: map_loss(*batch)),
        Phase.of("potential", recipe.potential, streams, potential_loss),
    )
