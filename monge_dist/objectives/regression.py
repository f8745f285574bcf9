"""A map fitted to known answers."""

from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.points import Points
from monge_dist.core.protocols import Cost, Phase, Stream


def regression_phases(transport: nn.Module, error: Cost, pairs: Stream, recipe: Recipe) -> tuple[Phase]:
    """The stream's batches are inputs with their answers."""

    def loss(batch: tuple[tuple[Points, Tensor]]) -> dict[str, Tensor]:
        ((x, y),) = batch
        return {"loss": error(transport(x), y)}

    return (Phase.of("map", recipe.map, [pairs], loss),)
