"""The saddle scheme without its cost, for comparison: it finds some map onto the target, not the cheapest."""

import torch
from torch import Tensor

from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Phase, Stream
from monge_dist.networks.standard import StandardMap, StandardPotential
from monge_dist.objectives.saddle import saddle_phases


def wasserstein_gan_phases(
    transport: StandardMap, critic: StandardPotential, streams: tuple[Stream, Stream], recipe: Recipe
) -> tuple[Phase, Phase]:
    unit = float(critic.gain)

    def steepness_penalty(_: Tensor, mapped: Tensor, y: Tensor) -> Tensor:
        """Keeps the critic 1-Lipschitz in standard units, between the two distributions."""
        between = ((mapped + y) / 2).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum() / unit, between, create_graph=True)
        return ((slopes * critic.target.spread.to(slopes)).norm(dim=1) - 1).relu().square().float()

    return saddle_phases(transport, critic, lambda x, _: x.new_zeros(len(x)), streams, recipe, unit, steepness_penalty)
