"""max over f, min over T of  L(T, f) = E[c(x, T(x)) − f(T(x))] + E[f(y)]."""

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Cost, Phase, Stream


def saddle_phases(
    transport: nn.Module, potential: nn.Module, cost: Cost, source: Stream, target: Stream, recipe: Recipe
) -> tuple[Phase, Phase]:
    def map_loss(x: Points) -> dict[str, Tensor]:
        mapped = transport(x)
        with torch.autocast(mapped.device.type, enabled=False):
            costs = cost(vectors(x), mapped)
        return {"loss": costs - potential(mapped), "cost": costs}

    def potential_loss(batch: tuple[Points, Tensor]) -> dict[str, Tensor]:
        x, y = batch
        with torch.no_grad():
            mapped = transport(x)
        at_mapped, at_target = potential(torch.cat([mapped, y])).chunk(2)
        return {"loss": at_mapped - at_target}

    def draw_both() -> list[tuple[Points, Points]]:
        return list(zip(source.draw(recipe.potential.batches), target.draw(recipe.potential.batches), strict=True))

    return (
        Phase(
            "map",
            recipe.map.updates,
            recipe.map.batches * source.batch,
            lambda: source.draw(recipe.map.batches),
            map_loss,
        ),
        Phase(
            "potential", recipe.potential.updates, recipe.potential.batches * source.batch, draw_both, potential_loss
        ),
    )
