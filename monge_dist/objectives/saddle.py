"""max over f, min over T of  L(T, f) = E[c(x, T(x)) − f(T(x))] + E[f(y)]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Cost, Phase, Stream


def saddle_phases(
    transport: nn.Module,
    potential: nn.Module,
    cost: Cost,
    streams: tuple[Stream, Stream],
    recipe: Recipe,
    unit: float = 1,
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Phase, Phase]:
    """The losses are divided by `unit`, so that the cost's scale does not matter. `penalty(T(x), y)` restrains f."""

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
        return {"loss": loss + penalty(mapped, y) if penalty else loss}

    return (
        Phase.of("map", recipe.map, streams[:1], lambda batch: map_loss(*batch)),
        Phase.of("potential", recipe.potential, streams, potential_loss),
    )
