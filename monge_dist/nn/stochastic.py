"""A map that draws: for each x, a mixture of Gaussians around the conditional mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.core.hashing import draw_keys, vector_hashes
from monge_dist.core.noise import PositionNoise
from monge_dist.core.points import Points, vectors, with_vectors
from monge_dist.nn.standard import Standardizer, StandardPotential, as_floats

_FIRST_SPREAD = 0.5  # of the components' centres, so that they can part
_LEAST_LOG_SCALE = -4  # a discrete column would let the likelihood grow without end


class MixtureShape(NamedTuple):
    rank: int  # of the draws about their mean
    leading: int  # axes along which each component's centre and scale depend on x
    components: int
    shears: int = 0  # for a single component: matrices whose mix, which depends on x, correlates its axes


class Conditional(NamedTuple):
    """Of w = mean + u · factor. The components' centres in u average to zero."""

    mean: Tensor  # [B, m]
    log_weights: Tensor  # [B, K]
    centres: Tensor  # [B, K, leading]
    log_scales: Tensor  # [B, K, leading]
    log_gains: Tensor  # [B, K], of the other axes' scales
    shears: Tensor  # [B, shears]


class StochasticMap(nn.Module):
    """Takes and gives points in the data's units. It starts as the plan between Gaussians."""

    linear: Tensor
    factor: Tensor
    stretch: Tensor  # at variety 0, w = mean · stretch + z · pull
    pull: Tensor

    def __init__(
        self,
        build: Callable[[int], nn.Module],
        dims: tuple[int, int],
        shape: MixtureShape,
        on_sphere: bool,
        potential: StandardPotential | None,
    ) -> None:
        super().__init__()
        (n, m), (rank, leading, count, shears), self.shape = dims, shape, shape
        self.source, self.target, self.bank_potential = (
            Standardizer(n, on_sphere),
            Standardizer(m, on_sphere),
            potential,
        )
        self.heads = [m, count, count * leading, count * leading, count, shears]
        self.network = build(sum(self.heads))
        spread = _FIRST_SPREAD * (count > 1) * min(1, (4 / leading) ** 0.5)
        first_centres = spread * torch.randn(count, leading)
        self.centres = nn.Parameter(functional.pad(first_centres, (0, rank - leading)))
        self.log_scales = nn.Parameter(torch.zeros(count, rank))
        self.log_scales.data[:, :leading] = math.log(1 - spread**2) / 2
        self.shears = nn.Parameter(0.1 * torch.randn(leading, shears * leading) / leading**0.5) if shears else None
        self.register_buffer("linear", torch.zeros(n, m))
        self.register_buffer("factor", torch.zeros(rank, m))
        self.register_buffer("stretch", torch.eye(m))
        self.register_buffer("pull", torch.zeros(n, m))
        self._noise: PositionNoise | None = None

    def forward(self, points: Points) -> Tensor:
        """One draw for each row, which depends on that row alone."""
        return self.sample(points, draw_keys(row_hashes(vectors(points)), 0)[:, None])[:, 0]

    def mean(self, points: Points) -> Tensor:
        return self.target.restore(self.conditional(points).mean.to(as_floats(vectors(points))))

    def sample(self, points: Points, keys: np.ndarray, variety: float = 1) -> Tensor:
        """[B, n, m]: a draw for each of the `keys` [B, n]."""
        found, device = self.conditional(points), self.linear.device
        if self._noise is None or self._noise.table.device != device:
            self._noise = PositionNoise(self.shape.rank + 1, (0,), device)
        offsets = torch.from_numpy(self._noise.offsets(keys.ravel())).to(device)
        noise = self._noise(offsets).to(found.mean).view(*keys.shape, self.shape.rank + 1)
        mean = found.mean
        if variety < 1:  # the means gain about the variance that the draws lose
            mean = mean.lerp(mean @ self.stretch + self.standard(points) @ self.pull, (1 - variety**2) ** 0.75)
        draws = mean[:, None] + variety * self.deviations(found, noise)
        return self.target.restore(draws.to(as_floats(vectors(points))))

    def standard(self, points: Points) -> Tensor:
        return self.source.standardize(as_floats(vectors(points))).to(self.linear)

    def conditional(self, points: Points) -> Conditional:
        z = self.standard(points)
        learned, logits, centres, log_scales, gains, shears = (
            self.network(with_vectors(points, z)).to(z).split(self.heads, dim=1)
        )
        (_, leading, count, _), log_weights = self.shape, logits.log_softmax(dim=1)
        centres = centres.unflatten(1, (count, leading)) + self.centres[:, :leading]
        centres = centres - (log_weights.exp()[..., None] * centres).sum(dim=1, keepdim=True)
        log_scales = _limited(log_scales.unflatten(1, (count, leading)) + self.log_scales[:, :leading])
        with torch.autocast(z.device.type, enabled=False):
            return Conditional(learned + z @ self.linear, log_weights, centres, log_scales, _limited(gains / 5), shears)

    def deviations(self, found: Conditional, noise: Tensor) -> Tensor:
        """[B, n, m]: draws less their mean, in standard units, from standard normal `noise` [B, n, rank + 1]."""
        (rank, leading, _, _), weights = self.shape, found.log_weights.exp()
        for_choice, first, rest = noise.split([1, leading, rank - leading], dim=2)
        chosen, rows = choose(weights[:, None], for_choice), torch.arange(len(noise), device=noise.device)[:, None]
        first = first * found.log_scales[rows, chosen].exp()
        if self.shears is not None:  # strictly triangular, so that the entropy stays
            matrices = self.shears.view(leading, -1, leading).transpose(0, 1).triu(1)
            first = first + torch.einsum("bni,sij,bs->bnj", first, matrices, 1 + found.shears)
        scales = (_limited(self.log_scales[:, leading:])[chosen] + found.log_gains[rows, chosen, None]).exp()
        centres = self.centres[:, leading:]
        rest = rest * scales + centres[chosen] - (weights @ centres)[:, None]
        return torch.cat([first + found.centres[rows, chosen], rest], dim=2) @ self.factor

    def log_likelihood(self, found: Conditional, u: Tensor) -> Tensor:
        """[B], up to a constant, of the deviations u · factor from the mean. It is for a mixture without shears."""
        (rank, leading, _, _), centres = self.shape, self.centres[:, self.shape.leading :]
        first, rest = u.split([leading, rank - leading], dim=1)
        squares = ((first[:, None] - found.centres) * (-found.log_scales).exp()).square().sum(dim=2)
        # The other axes by matrix products, since [B, K, rank] would be large.
        rest, precisions = rest + found.log_weights.exp() @ centres, (-2 * _limited(self.log_scales[:, leading:])).exp()
        others = rest.square() @ precisions.T - 2 * rest @ (centres * precisions).T + (centres**2 * precisions).sum(1)
        squares = squares + others * (-2 * found.log_gains).exp()
        return (found.log_weights - squares / 2 - self.log_volumes(found)).logsumexp(dim=1)

    def log_volumes(self, found: Conditional) -> Tensor:
        """[B, K]: each component's entropy, up to a constant."""
        others = _limited(self.log_scales[:, self.shape.leading :])
        return found.log_scales.sum(dim=2) + others.sum(dim=1) + others.shape[1] * found.log_gains


def choose(weights: Tensor, noise: Tensor) -> Tensor:
    """An index along the last axis, with the chances `weights`, from standard normal `noise` [..., 1]."""
    return (weights[..., :-1].cumsum(dim=-1) < torch.special.ndtr(noise)).sum(dim=-1)


def row_hashes(rows: Tensor) -> np.ndarray:
    return vector_hashes(rows.detach().double().cpu().numpy())


def _limited(log_scales: Tensor) -> Tensor:
    return log_scales.clamp(_LEAST_LOG_SCALE, -_LEAST_LOG_SCALE)
