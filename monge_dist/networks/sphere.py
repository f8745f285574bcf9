"""A map and a potential for directions: the closed-form Gaussian pair, each plus a network.

The networks work in standard units, z = (x − m_a) / σ_a and w = (y − m_b) / σ_b, on unit vectors x and y. The closed
forms stay in fp32 under mixed precision, since they carry most of the result.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.recipe import StartSpec
from monge_dist.core.gaussian import Gaussian, monge_matrix
from monge_dist.core.points import Points, vectors, with_vectors


class Standardise(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def match(self, gaussian: Gaussian) -> None:
        self.mean.copy_(gaussian.mean)
        self.spread.fill_(gaussian.spread)

    def forward(self, values: Tensor) -> Tensor:
        return (functional.normalize(values.float(), dim=-1) - self.mean) / self.spread


class SphereMap(nn.Module):
    """T(x) has the direction of m_b + σ_b (A z + network(z)), and the target's mean norm."""

    linear: Tensor
    norm: Tensor

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self.source, self.target = network, Standardise(width), Standardise(width)
        self.register_buffer("linear", torch.zeros(width, width))
        self.register_buffer("norm", torch.ones(()))

    def forward(self, points: Points) -> Tensor:
        z = self.source(vectors(points))
        learned = self.network(with_vectors(points, z))
        with torch.autocast(z.device.type, enabled=False):
            y = self.target.mean + self.target.spread * torch.addmm(learned.float(), z, self.linear)
            return self.norm * functional.normalize(y, dim=-1)


class SpherePotential(nn.Module):
    """f(y) = σ_a σ_b (√d network(w) − ½ wᵀ A⁻¹ w) − σ_b ⟨m_a, w⟩, to which the Gaussian map is the best reply."""

    curvature: Tensor
    slope: Tensor
    gain: Tensor

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self.target = network, Standardise(width)
        self.register_buffer("curvature", torch.zeros(width, width))
        self.register_buffer("slope", torch.zeros(width))
        self.register_buffer("gain", torch.ones(()))

    def forward(self, y: Tensor) -> Tensor:
        w = self.target(y)
        learned = self.network(w).squeeze(-1)
        with torch.autocast(w.device.type, enabled=False):
            return self.gain * learned.float() - (torch.addmm(self.slope, w, self.curvature, alpha=0.5) * w).sum(dim=-1)


def start_on_sphere(
    transport: SphereMap, potential: SpherePotential, source: Gaussian, target: Gaussian, norm: float, spec: StartSpec
) -> None:
    """`source` and `target` are the moments of the unit vectors."""
    transport.source.match(source)
    transport.target.match(target)
    transport.norm.fill_(norm)
    potential.target.match(target)
    potential.gain.fill_(source.spread * target.spread * len(target.mean) ** 0.5)
    if spec.kind == "gaussian":
        # The fewer rows per column, the less a covariance's small eigenvalues can be trusted.
        shrink = spec.shrink or 1 / (1 + min(source.rows, target.rows) / (2 * len(target.mean)))
        linear = monge_matrix(source.shrunk(shrink), target.shrunk(shrink))
        transport.linear.copy_(linear * source.spread / target.spread)
        potential.curvature.copy_(torch.linalg.inv(linear) * target.spread**2)
        potential.slope.copy_(source.mean * target.spread)
