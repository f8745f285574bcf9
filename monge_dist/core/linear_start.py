"""A first map and a first potential for any cost, in standard units z and w."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monge_dist.core.gaussian import Gaussian, covariance_factor
from monge_dist.core.protocols import RowFunction

_ITERATIONS = 25


@dataclass(frozen=True)
class LinearStart:
    """T(z) = z · linear nearly attains the c-transform of f(w) = −⟨slope, w⟩ − ½ wᵀ · curvature · w."""

    linear: Tensor
    slope: Tensor
    curvature: Tensor
    steepness: float  # how much the cost's gradient in one coordinate of w varies


def cheapest_linear_start(
    cost: RowFunction, z: Tensor, source: Gaussian, target: Gaussian, shrink: float
) -> LinearStart:
    """Search the linear maps between the two covariances, which differ by a rotation, for the cheapest on `z`."""
    a, b = covariance_factor(source, shrink), covariance_factor(target, shrink)
    whiten = torch.linalg.pinv(a).T
    white = z.double() @ whiten

    def descend(rotation: Tensor) -> tuple[float, Tensor]:
        best, rate = (torch.inf, rotation), 1.0
        for _ in range(_ITERATIONS):
            value, slopes = value_and_slopes(cost, z, white @ rotation @ b.T)
            if value < best[0]:
                best, direction, rate = (value, rotation), white.T @ slopes @ b, rate * 2
            elif best[0] == torch.inf:
                break
            else:
                rate /= 4
            rotation = _nearest_rotation(
                best[1] - rate * direction * best[1].norm() / direction.norm().clamp(min=1e-300)
            )
        return best

    # A cost may reward distance, so the search also starts from the reflection.
    aligned = _nearest_rotation(a.T @ torch.eye(len(a), len(b), dtype=torch.float64) @ b)
    rotation = min(map(descend, (aligned, -aligned)), key=lambda found: found[0])[1]

    w = white @ rotation @ b.T
    slopes = value_and_slopes(cost, z, w)[1]
    centred = slopes - slopes.mean(dim=0)
    # The symmetric S that brings w · S closest to the slopes solves a Lyapunov equation.
    values, basis = torch.linalg.eigh(w.T @ w)
    moment = basis.T @ (w.T @ centred) @ basis
    fitted = basis @ ((moment + moment.T) / (values + values[:, None] + 1e-6 * values[-1])) @ basis.T
    curvature = _with_minima(-fitted, cost, z, w)
    return LinearStart(whiten @ rotation @ b.T, -slopes.mean(dim=0), curvature, cost_steepness(cost, z, w))


def _with_minima(curvature: Tensor, cost: RowFunction, z: Tensor, w: Tensor) -> Tensor:
    """Where the cost is flatter than on average, the fit puts w on a maximum of c − f, and the map would run away."""
    values, basis = torch.linalg.eigh(curvature)
    nudges = 0.05 * torch.randn(w.shape, dtype=w.dtype, generator=torch.Generator().manual_seed(0))
    of_cost = ((value_and_slopes(cost, z, w + nudges)[1] - value_and_slopes(cost, z, w)[1]) * nudges).sum(dim=1)
    for share in (1, 0.7, 0.5, 0.35, 0.25):
        softer = basis * values.maximum(share * values) @ basis.T
        if (of_cost + (nudges @ softer * nudges).sum(dim=1)).quantile(0.01) > 0:
            return softer
    return curvature


def cost_steepness(cost: RowFunction, z: Tensor, w: Tensor) -> float:
    """How much the gradient at a point changes when another source is sent there. Medians, since it can be singular."""
    change = value_and_slopes(cost, z, w)[1] - value_and_slopes(cost, z.roll(1, 0), w)[1]
    sizes = change.square().mean(dim=1).sqrt()
    return float(sizes[sizes > 0].median().nan_to_num(1.0))


def value_and_slopes(cost: RowFunction, z: Tensor, w: Tensor) -> tuple[float, Tensor]:
    w = w.detach().requires_grad_()
    values = cost(z, w)
    slopes = torch.autograd.grad(values.sum(), w)[0].nan_to_num(0, 0, 0)
    # A few points near a singularity of the cost must not decide the start.
    lengths = slopes.norm(dim=1, keepdim=True).clamp(min=1e-300)
    return float(values.detach().mean()), slopes * (10 * lengths.quantile(0.9) / lengths).clamp(max=1)


def _nearest_rotation(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right
