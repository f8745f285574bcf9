"""Monotone gradient networks (Chaudhari, Pranav and Moura, 2023): gradients of convex functions, for any weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError

_LEAST_SLOPE = 1e-6  # keeps the map strictly monotone, so that it has an inverse
_NEWTON_STEPS = 100
_HALVINGS = 40


class MonotoneNetwork(nn.Module):
    """g(x) = a + VᵀV x + a nonlinear part, on points [..., width]. It starts near the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.root = nn.Parameter(torch.eye(width))
        self.offset = nn.Parameter(torch.zeros(width))

    def nonlinear(self, x: Tensor, with_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.offset + x @ self._linear() + self.nonlinear(x, False)[0]

    def jacobian(self, x: Tensor) -> Tensor:
        """[..., width, width], in closed form: symmetric and positive definite."""
        return self.value_and_jacobian(x)[1]

    def value_and_jacobian(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (value, jacobian), linear = self.nonlinear(x, True), self._linear()
        assert jacobian is not None
        return self.offset + x @ linear + value, linear + jacobian

    def inverse(self, y: Tensor) -> Tensor:
        """The x with g(x) = y, by Newton's method. It is differentiable in y and in the weights."""
        with torch.no_grad():
            x, precision = torch.zeros_like(y), torch.finfo(y.dtype).eps
            for _ in range(_NEWTON_STEPS):
                x, before = self._newton_step(x, y), x
                if ((x - before).abs() <= 4 * precision * (1 + x.abs())).all():
                    break
            if not ((self(x) - y).norm(dim=-1) <= precision**0.4 * (1 + y.norm(dim=-1))).all():
                raise MongeError("the inverse did not converge: y is not finite, or the map is too flat for its dtype")
        value, jacobian = self.value_and_jacobian(x)
        residual = value - y
        return x - torch.linalg.solve(jacobian.detach(), (residual - residual.detach())[..., None])[..., 0]

    def _newton_step(self, x: Tensor, y: Tensor) -> Tensor:
        """g − y is the gradient of a convex function, so any step along which it keeps its sign goes downhill."""
        value, jacobian = self.value_and_jacobian(x)
        step = torch.linalg.solve_ex(jacobian, (y - value)[..., None])[0][..., 0]
        slope = ((y - value) * step).sum(dim=-1, keepdim=True).abs()
        for _ in range(_HALVINGS):
            overshoots = ((self(x + step) - y) * step).sum(dim=-1, keepdim=True) > 0.1 * slope
            if not overshoots.any():
                break
            step, slope = (torch.where(overshoots, part / 2, part) for part in (step, slope))
        return x + step

    def _linear(self) -> Tensor:
        return self.root.T @ self.root + _LEAST_SLOPE * torch.eye(
            len(self.root), dtype=self.root.dtype, device=self.root.device
        )


class CascadedMGN(MonotoneNetwork):
    """C-MGN: z₀ = W x + b₀, zₗ = W x + σₗ(zₗ₋₁) + bₗ, and the nonlinear part is Wᵀ σ(z) of the last z.

    Each unit's σ is a learned, non-negative mix of tanh and softplus: one flattens the map, and the other steepens it.
    """

    def __init__(self, width: int, hidden: int = 32, layers: int = 2) -> None:
        super().__init__(width)
        self.weight = nn.Parameter(torch.randn(hidden, width) / width**0.5)
        self.biases = nn.Parameter(torch.randn(layers, hidden))
        self.gains = nn.Parameter(torch.full((layers * 2, hidden), 0.5))
        with torch.no_grad():
            self.gains[-2:] = 0.2 * (width / hidden) ** 0.5

    def nonlinear(self, x: Tensor, with_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        projected, activated, slope = x @ self.weight.T, torch.zeros(()), torch.zeros(())
        for bias, (flat, steep) in zip(self.biases, self.gains.square().unflatten(0, (-1, 2)), strict=True):
            z = projected + activated + bias
            tanh = z.tanh()
            activated = flat * tanh + steep * functional.softplus(z)
            if with_jacobian:
                slope = (flat * (1 - tanh.square()) + steep * z.sigmoid()) * (1 + slope)
        return activated @ self.weight, _weighted_gram(self.weight, slope) if with_jacobian else None


class ModularMGN(MonotoneNetwork):
    """M-MGN: the nonlinear part is Σₖ sₖ(zₖ) Wₖᵀ ∇sₖ(zₖ), with zₖ = Wₖ x + bₖ and sₖ a weighted sum of softplus."""

    def __init__(self, width: int, hidden: int = 16, modules: int = 4) -> None:
        super().__init__(width)
        self.weight = nn.Parameter(torch.randn(modules * hidden, width) / width**0.5)
        self.biases = nn.Parameter(torch.randn(modules, hidden))
        self.gains = nn.Parameter(torch.full((modules, hidden), 0.5 * (width / modules) ** 0.25 / hidden**0.5))

    def nonlinear(self, x: Tensor, with_jacobian: bool) -> tuple[Tensor, Tensor | None]:
        z, gains = (x @ self.weight.T).unflatten(-1, self.biases.shape) + self.biases, self.gains.square()
        sizes, sigmoid = (gains * functional.softplus(z)).sum(dim=-1, keepdim=True), z.sigmoid()
        slopes = gains * sigmoid
        value = (sizes * slopes).flatten(-2) @ self.weight
        if not with_jacobian:
            return value, None
        gradients = torch.einsum("...kh,khd->...kd", slopes, self.weight.unflatten(0, self.biases.shape))
        curvature = _weighted_gram(self.weight, (sizes * slopes * (1 - sigmoid)).flatten(-2))
        return value, curvature + gradients.mT @ gradients


def _weighted_gram(weight: Tensor, diagonals: Tensor) -> Tensor:
    """Wᵀ diag(d) W for each d."""
    if diagonals.numel() < weight.numel():  # fewer points than dimensions
        return (weight.T * diagonals[..., None, :]) @ weight
    return (diagonals @ (weight[:, :, None] * weight[:, None, :]).flatten(1)).unflatten(-1, (weight.shape[1], -1))
