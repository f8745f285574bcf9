"""Transport to a known density p: minimise −log p(g(x)) − log det ∇g(x) over monotone gradient networks g."""

import torch
from torch import Tensor

from monge_dist.config.recipe import Recipe
from monge_dist.core.mixture import Mixture
from monge_dist.core.protocols import Phase, Stream
from monge_dist.networks.monotone import MonotoneNetwork


def surprise(network: MonotoneNetwork, density: Mixture, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        mapped, jacobian = network.value_and_jacobian(x)
        # Without the determinant, the map would collapse onto the mode.
        return -density.log_density(mapped) - _log_determinant(jacobian)


def _log_determinant(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] != 3:
        return torch.linalg.slogdet(matrices)[1]
    a, b, c = matrices.double().unbind(-1)  # for colours; many times faster than one factorisation each
    return (a * torch.linalg.cross(b, c)).sum(dim=-1).log().float()


def likelihood_phases(network: MonotoneNetwork, density: Mixture, source: Stream, recipe: Recipe) -> tuple[Phase]:
    return (Phase.of("map", recipe.map, [source], lambda batch: {"loss": surprise(network, density, *batch)}),)
