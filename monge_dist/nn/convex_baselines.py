"""Two older ways to learn the gradient of a convex function. They get the monotone networks' affine part too."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.nn.monotone import MonotoneNetwork

_QUADRATURE_POINTS = 8


class _DifferentiatedNetwork(MonotoneNetwork):
    """With no closed form, its Jacobian comes from autograd."""

    def field(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def nonlinear(self, x: Tensor, with_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        if not with_jacobian:
            return self.field(x), None
        jacobians = torch.func.vmap(torch.func.jacrev(self.field))(x.reshape(-1, x.shape[-1]))
        return self.field(x), jacobians.view(*x.shape, -1)


class IcnnGradient(_DifferentiatedNetwork):
    """The gradient of an input-convex network (Amos, Xu and Kolter, 2017), with softplus and squared weights."""

    def __init__(self, dim: int, hidden: int = 32, layers: int = 2) -> None:
        super().__init__(dim)
        self.inputs = nn.ModuleList(nn.Linear(dim, hidden) for _ in range(layers))
        self.links = nn.ParameterList(torch.rand(hidden, hidden) / hidden**0.5 for _ in range(layers - 1))
        self.output = nn.Parameter(torch.full((hidden,), 0.5 * (dim / hidden) ** 0.5))

    def field(self, x: Tensor) -> Tensor:
        first, *others = self.inputs
        z = [first(x)]
        for layer, link in zip(others, self.links, strict=True):
            z.append(layer(x) + functional.softplus(z[-1]) @ link.square())
        slopes = self.output.square() * z[-1].sigmoid()
        gradient = slopes @ self.inputs[-1].get_parameter("weight")
        for n in reversed(range(len(others))):
            slopes = slopes @ self.links[n].square().T * z[n].sigmoid()
            gradient = gradient + slopes @ self.inputs[n].get_parameter("weight")
        return gradient


class InputConvexGradientNetwork(_DifferentiatedNetwork):
    """ICGN (Richter-Powell, Lorraine and Amos, 2021): ∫₀¹ J(sx)ᵀ J(sx) x ds, for the Jacobian J of softplus(A x + b).

    The integral is a Gauss-Legendre sum, so the map is monotone only as far as that sum is exact.
    """

    nodes: Tensor
    weights: Tensor

    def __init__(self, dim: int, hidden: int = 32, layers: int = 1) -> None:
        super().__init__(dim)
        self.layer = nn.Linear(dim, hidden * layers)  # the construction holds for one layer only
        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
        self.register_buffer("nodes", torch.tensor((nodes + 1) / 2).float())
        self.register_buffer("weights", torch.tensor(weights / 2).float())

    def field(self, x: Tensor) -> Tensor:
        projected = x @ self.layer.weight.T
        along = projected[..., None, :] * self.nodes[:, None] + self.layer.bias
        return ((self.weights[:, None] * along.sigmoid().square()).sum(dim=-2) * projected) @ self.layer.weight
