"""The mass that an unbalanced map gives each source point."""

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian import Gaussian
from monge_dist.core.soap import Soap
from monge_dist.nn.layers import SkipNetwork
from monge_dist.nn.standard import Standardizer, as_floats

_STEPS, _BATCH = 300, 256


class MassNetwork(nn.Module):
    """[B, n] → [B], the logarithm of the mass. It stays within the range that it was fitted to."""

    limits: Tensor
    level: Tensor

    def __init__(self, dim: int, on_sphere: bool) -> None:
        super().__init__()
        self.source, self.network = Standardizer(dim, on_sphere), SkipNetwork(dim, 1, 48, 2)
        self.register_buffer("limits", torch.tensor([-torch.inf, torch.inf]))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, points: Tensor) -> Tensor:
        x = as_floats(points)
        learned = self.network(self.source.standardize(x).to(self.level)).squeeze(-1)
        return (learned.clamp(*self.limits) + self.level).to(x)

    @staticmethod
    @torch.enable_grad()
    def fit(points: Tensor, shares: Tensor, mass: Tensor, on_sphere: bool) -> "MassNetwork":
        """By Poisson regression, which keeps the total mass of any region. `shares` are the points' own weights."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network = MassNetwork(points.shape[1], on_sphere)
            network.source.match(Gaussian.fit([points]))
            optimizer = Soap(network.parameters(), (0.8, 0.95), 10, 200, weight_decay=0.3)
            for step, rows in enumerate(torch.multinomial(shares, _STEPS * _BATCH, True).view(_STEPS, -1)):
                optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / _STEPS)
                logs = network(points[rows])
                network.zero_grad()
                (logs.exp() - mass[rows] * logs).mean().backward()
                optimizer.step()
        with torch.no_grad():
            logs = network(points)
            network.limits.copy_(torch.stack(logs.aminmax()))
            network.level.fill_(-(shares @ logs.exp()).log())
        return network
