"""The saddle scheme under the masked cost α ‖x ⊙ M − y ⊙ M‖² / n. The potential sees the composite G(x)."""

import torch
from torch import Tensor

from monge_dist.config.recipe import InpaintingRecipe
from monge_dist.core.protocols import Phase, Stream
from monge_dist.networks.images import ImagePotential, Inpainter, composite

Masked = tuple[Tensor, Tensor]
"""Images, and masks that are 1 on the known pixels."""


def mean_square(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    return ((a - b) * mask).square().mean(dim=(1, 2, 3))


def inpainting_phases(
    transport: Inpainter, potential: ImagePotential, streams: tuple[Stream, Stream], recipe: InpaintingRecipe
) -> tuple[Phase, Phase]:
    """The source's images are blank in their holes. The target's are whole, and come with masks drawn alike."""

    def map_loss(batch: tuple[Masked, ...]) -> dict[str, Tensor]:
        (x, known), *intact = batch
        redrawn = transport.redraw(x, known)
        cost = recipe.alpha * mean_square(x, redrawn, known)
        loss = cost - potential(composite(x, known, redrawn), known)
        for y, kept in intact:
            loss = loss + recipe.reconstruction * ((transport.redraw(y, kept) - y) * (1 - kept)).abs().mean(
                dim=(1, 2, 3)
            )
        return {"loss": loss, "cost": cost}

    def potential_loss(batch: tuple[Masked, Masked]) -> dict[str, Tensor]:
        (x, known), (y, kept) = batch
        with torch.no_grad():
            filled = composite(x, known, transport.redraw(x, known))
        images = torch.cat([filled, y]).requires_grad_(recipe.smoothness > 0)
        values = potential(images, torch.cat([known, kept]))
        at_filled, at_target = values.chunk(2)
        if not recipe.smoothness:
            return {"loss": at_filled - at_target}
        (slopes,) = torch.autograd.grad(values.sum(), images, create_graph=True)
        # Per pixel, as the cost is, so that the weights suit any image size.
        steepness = slopes.square().flatten(1).sum(dim=1).view(2, -1).mean(dim=0) * y[0].numel()
        return {"loss": at_filled - at_target + recipe.smoothness * steepness / 2, "gap": at_target - at_filled}

    return (
        Phase.of("map", recipe.map, streams if recipe.reconstruction else streams[:1], map_loss),
        Phase.of("potential", recipe.potential, streams, potential_loss),
    )
