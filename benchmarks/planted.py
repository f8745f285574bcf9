"""Problems with a planted, known Monge map."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.core.gaussian import Gaussian, monge_matrix


class Problem(Protocol):
    def source(self, rows: int, generator: torch.Generator) -> Tensor: ...

    def true_map(self, x: Tensor) -> Tensor: ...


class SkewedProblem:
    """Quadratic cost. Skewed columns of scales 0.1 to 10, and the gradient of a sum of softplus ridges."""

    def __init__(self, width: int = 24, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.scales = torch.logspace(-1, 1, width)[torch.randperm(width, generator=generator)]
        self.mixing = torch.eye(width) + 0.5 * torch.randn(width, width, generator=generator) / width**0.5
        self.offset = 20 * torch.randn(width, generator=generator)
        ridges = torch.randn(width, 2 * width, generator=generator)
        self.ridges = 3 * ridges / (ridges * self.scales[:, None]).norm(dim=0)
        self.thresholds = 2 * torch.randn(2 * width, generator=generator)

    def source(self, rows: int, generator: torch.Generator) -> Tensor:
        normal = torch.randn(rows, len(self.scales), generator=generator)
        return ((0.5 * normal).exp() - 1.13) / 0.6 @ self.mixing * self.scales + self.offset

    def true_map(self, x: Tensor) -> Tensor:
        centred = x - self.offset
        return 0.3 * centred + 12 * torch.sigmoid(centred @ self.ridges + self.thresholds) @ self.ridges.T


class SphereProblem:
    """Cosine cost. Clusters in a cone, as embeddings lie, and T(x) = argmin_y c(x, y) − f(y) for a sum of waves f."""

    def __init__(self, width: int = 768, seed: int = 0, waves: int = 48) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.spectrum = functional.normalize((torch.arange(width) + 10.0) ** -0.6, dim=0)
        self.centres = 0.6 * torch.randn(12, width, generator=generator) * self.spectrum
        self.centres += 0.8 * functional.normalize(torch.randn(width, generator=generator), dim=0)
        self.directions = torch.linalg.qr(torch.randn(width, waves, generator=generator) * self.spectrum[:, None] ** 2)[
            0
        ]
        self.frequency = 1.5 / (self.source(4096, generator) @ self.directions).std(dim=0)
        self.phases = 6.3 * torch.rand(waves, generator=generator)

    def source(self, rows: int, generator: torch.Generator) -> Tensor:
        centres = self.centres[torch.randint(len(self.centres), (rows,), generator=generator)]
        return functional.normalize(centres + torch.randn(centres.shape, generator=generator) * self.spectrum)

    def true_map(self, x: Tensor) -> Tensor:
        return torch.cat([self._fixed_point(piece) for piece in x.split(2048)])

    def _fixed_point(self, x: Tensor) -> Tensor:
        y = x
        for _ in range(30):  # f's curvature is at most 0.8, so this contracts
            slopes = 0.8 / self.frequency * torch.cos(y @ self.directions * self.frequency + self.phases)
            y = functional.normalize(x + slopes @ self.directions.T)
        return y


def l2_uvp(mapped: Tensor, true: Tensor) -> float:
    """100 · E‖T − T*‖² / Var(ρb)"""
    return 100 * float((mapped - true).square().sum(dim=1).mean() / true.var(dim=0).sum())


def gaussian_map(source: Tensor, target: Tensor, x: Tensor) -> Tensor:
    a, b = (Gaussian.fit(rows[:200_000].split(8192)) for rows in (source, target))
    return (b.mean + (x - a.mean) @ monge_matrix(a.shrunk(1e-9), b.shrunk(1e-9))).float()
