"""Transport to a density that is fitted to the target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.mixture import Mixture
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import Phase, Stream
from monge_dist.distributions.base import SAMPLE_ROWS
from monge_dist.solvers.canonical import CanonicalSolver


class LikelihoodSolver(CanonicalSolver):
    """min_T E[−log p(T(x)) − log det ∇T(x)] over monotone networks, with p a Gaussian mixture fitted to the target."""

    def adapt(self) -> None:
        super().adapt()
        if self.settings.components == 1:  # from the moments of all rows, not from a sample
            encoder = self.networks["map"].encode_target
            self.density = Mixture.centred_gaussian(encoder.T @ self.problem.moments[1].covariance @ encoder)
        else:
            sample = self.encoder(False)(self.problem.target.sample(SAMPLE_ROWS))
            self.density = Mixture.fit(sample, self.settings.components)

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        return [Phase.of("map", self.settings.map, [source], lambda z: {"loss": self._surprise(self.networks, z)})]

    @torch.no_grad()
    def error_terms(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> Sequence[Tensor]:
        return [self._surprise(networks, self.encoder(True)(vectors(x)))]

    def _surprise(self, networks: Any, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            mapped, jacobian = networks["map"].network.value_and_jacobian(z)
            # Without the determinant, the map would collapse onto the mode.
            return -self.density.log_density(mapped) - _log_determinant(jacobian)


def _log_determinant(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] != 3:
        return torch.linalg.slogdet(matrices)[1]
    a, b, c = matrices.double().unbind(-1)  # for colours; many times faster than one factorisation each
    return (a * torch.linalg.cross(b, c)).sum(dim=-1).log().float()
