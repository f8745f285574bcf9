"""The entropic plan between Gaussians under a quadratic model of the cost, in standard units z and w."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monge_dist.core.gaussian import Gaussian, covariance_factor
from monge_dist.core.linear_start import value_and_slopes
from monge_dist.core.protocols import RowFunction


@dataclass(frozen=True)
class QuadraticModel:
    """c(z, w) ≈ ⟨slope, w⟩ + ½ wᵀ · curvature · w − zᵀ · coupling · w, up to a term in z alone."""

    slope: Tensor
    curvature: Tensor
    coupling: Tensor

    @staticmethod
    def fit(cost: RowFunction, z: Tensor, w: Tensor) -> "QuadraticModel":
        """By regression of the cost's gradient on unrelated rows."""
        slopes, both = value_and_slopes(cost, z, w)[1].double(), torch.cat([z, w], dim=1).double()
        both, products = both - both.mean(dim=0), both.T.cov() + 1e-3 * torch.eye(both.shape[1])
        of_z, of_w = torch.linalg.solve(products, both.T @ slopes / len(both)).split([z.shape[1], w.shape[1]])
        return QuadraticModel(slopes.mean(dim=0), (of_w + of_w.T) / 2, -of_z)


@dataclass(frozen=True)
class GaussianPlan:
    """w = z · linear + u · factor, with u standard normal (Janati et al., 2020)."""

    linear: Tensor  # [n, m]
    factor: Tensor  # [rank, m], from the longest row on
    precision: Tensor  # [m, m], of w given z
    target_precision: Tensor

    @staticmethod
    def of(source: Gaussian, target: Gaussian, coupling: Tensor, epsilon: float, shrink: float) -> "GaussianPlan":
        a, b = covariance_factor(source, shrink), covariance_factor(target, shrink)
        left, strengths, right = torch.linalg.svd(a.T @ coupling @ b)
        count, blur = len(strengths), epsilon / (2 * strengths.clamp(min=1e-12 * epsilon))
        # The canonical correlations solve ρ / (1 − ρ²) = strength / ε.
        correlations, left_over = 1 / (blur + (1 + blur**2).sqrt()), torch.ones(len(right), dtype=torch.float64)
        left_over[:count] = 2 * blur * correlations
        axes = right @ b.T
        whiten = torch.linalg.pinv(axes)
        _, sizes, directions = torch.linalg.svd(left_over.sqrt()[:, None] * axes, full_matrices=False)
        return GaussianPlan(
            linear=torch.linalg.pinv(a).T @ left[:, :count] * correlations @ axes[:count],
            factor=(sizes[:, None] * directions)[sizes > 1e-6 * sizes[0]],  # a constant column has no spread to draw
            precision=whiten / left_over @ whiten.T,
            target_precision=whiten @ whiten.T,
        )

    def along(self, axes: Tensor) -> "GaussianPlan":
        """The same plan, with each coordinate of u as near to its row of the orthonormal `axes` as it can be."""
        return replace(self, factor=axes @ self.factor.T @ (self.factor / self.factor.norm(dim=1, keepdim=True)))
