"""Entropic plans whose conditionals are known mixtures (Gushchin et al., 2023), for the cost ½‖x − y‖².

The parameters are drawn here, so figures are not comparable with that paper's.
"""

import torch
from torch import Tensor

_COMPONENTS = 5


class KnownPlan:
    """π(y | x) = Σ w_k(x) N(r_k + S_k x, ε S_k), with w_k(x) ∝ exp((xᵀ S_k x + 2 r_kᵀ x) / 2ε), and x normal."""

    def __init__(self, dim: int, epsilon: float, seed: int = 0) -> None:
        generator, self.dim, self.epsilon = torch.Generator().manual_seed(seed), dim, epsilon
        self.centres = 2 * torch.nn.functional.normalize(torch.randn(_COMPONENTS, dim, generator=generator))
        turns = torch.linalg.qr(torch.randn(_COMPONENTS, dim, dim, generator=generator))[0]
        values = 2 ** (2 * torch.rand(_COMPONENTS, 1, dim, generator=generator) - 1)
        self.roots = turns * (values / values.mean(dim=2, keepdim=True)).sqrt()  # equal traces, so that each is used
        self.matrices = self.roots @ self.roots.mT

    def source(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randn(rows, self.dim, generator=generator)

    def target(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.cat([self.draw(x, generator) for x in self.source(rows, generator).split(50_000)])

    def draw(self, x: Tensor, generator: torch.Generator) -> Tensor:
        weights, means = self._components(x)
        draws = means + self.epsilon**0.5 * torch.randn(x.shape, generator=generator) @ self.roots.mT
        return draws[torch.multinomial(weights.T, 1, generator=generator)[:, 0], torch.arange(len(x))]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's conditional mean, and the trace of its conditional covariance."""
        weights, means = self._components(x)
        mean = (weights[..., None] * means).sum(dim=0)
        return mean, (weights * (means - mean).square().sum(dim=2)).sum(dim=0) + self.epsilon * self.dim

    def _components(self, x: Tensor) -> tuple[Tensor, Tensor]:
        means = self.centres[:, None] + x @ self.matrices
        return (((means + self.centres[:, None]) * x).sum(dim=2) / (2 * self.epsilon)).softmax(dim=0), means
