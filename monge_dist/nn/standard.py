"""A map and a potential for any cost: a linear map and a quadratic, each plus a network.

They take and give points in the data's own units, and work inside in standard units, z for the source and w for the
target. The closed forms stay in fp32 under mixed precision, since they carry most of the result.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.core.gaussian import Gaussian, as_divisor, monge_matrix
from monge_dist.core.linear_start import LinearStart
from monge_dist.core.points import Points, vectors, with_vectors

_REACH_MARGIN = 1.2


def as_floats(values: Tensor) -> Tensor:
    """fp64 stays, for data whose offset fp32 would swallow. All else becomes fp32."""
    return values if values.dtype == torch.float64 else values.float()


def _accept_scalar_norm(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    """As files of format versions 1 and 2 hold it."""
    if (key := f"{prefix}norm") in state:
        state[key] = state[key].reshape(1)


class Standardizer(nn.Module):
    """Between one side's own units and standard ones. On the sphere only a point's direction counts."""

    mean: Tensor
    spread: Tensor
    norm: Tensor

    def __init__(self, dim: int, on_sphere: bool) -> None:
        super().__init__()
        self.on_sphere = on_sphere
        self.register_buffer("mean", torch.zeros(dim, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(dim, dtype=torch.float64))
        # Not a scalar: the compiler would take one for a Python number, and read it before every call.
        self.register_buffer("norm", torch.ones(1, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_accept_scalar_norm)

    def match(self, moments: Gaussian, norm: float = 1) -> None:
        """On the sphere, `moments` are of the unit vectors and `norm` is the points' mean length."""
        self.mean.copy_(moments.mean)
        self.spread[:] = moments.spread if self.on_sphere else moments.deviations
        self.norm.fill_(norm)

    def moments_of(self, moments: Gaussian) -> Gaussian:
        """Those that it matches, in standard units."""
        divisor = as_divisor(self.spread)
        return Gaussian(0 * moments.mean, moments.covariance / divisor.outer(divisor), moments.rows)

    def standardize(self, values: Tensor) -> Tensor:
        if values.shape[-1:] != self.mean.shape:
            raise MongeError(
                f"the map takes points of dimension {len(self.mean)}, not an input of shape {tuple(values.shape)}"
            )
        values = functional.normalize(values, dim=-1, eps=1e-30) if self.on_sphere else values
        return (values - self.mean.to(values)) / as_divisor(self.spread).to(values)

    def restore(self, standard: Tensor) -> Tensor:
        values = self.mean.to(standard) + self.spread.to(standard) * standard
        return self.norm.to(values) * functional.normalize(values, dim=-1) if self.on_sphere else values


class StandardMap(nn.Module):
    """w = z · linear + network(z)"""

    linear: Tensor

    def __init__(self, network: nn.Module, inputs: int, outputs: int, on_sphere: bool) -> None:
        super().__init__()
        self.network, self.source, self.target = (
            network,
            Standardizer(inputs, on_sphere),
            Standardizer(outputs, on_sphere),
        )
        self.register_buffer("linear", torch.zeros(inputs, outputs))

    def forward(self, points: Points) -> Tensor:
        x = as_floats(vectors(points))
        z = self.source.standardize(x).to(self.linear)
        learned = self.network(with_vectors(points, z))
        with torch.autocast(z.device.type, enabled=False):
            return self.target.restore((learned.to(z) + z @ self.linear).to(x))


class StandardPotential(nn.Module):
    """f = gain · network(w) − ⟨slope, w⟩ − ½ wᵀ · curvature · w, which falls steeply beyond the target's `reach`.

    That fall changes nothing on the target. It keeps the map from running away when the cost is bounded.
    """

    curvature: Tensor
    slope: Tensor
    gain: Tensor
    reach: Tensor

    def __init__(self, network: nn.Module, dim: int, on_sphere: bool) -> None:
        super().__init__()
        self.network, self.target = network, Standardizer(dim, on_sphere)
        self.register_buffer("curvature", torch.zeros(dim, dim))
        self.register_buffer("slope", torch.zeros(dim))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("reach", torch.tensor(torch.inf))

    def fence_in(self, sample: Tensor) -> None:
        self.reach.fill_(_REACH_MARGIN * self.target.standardize(sample).norm(dim=1).max() + 1)

    def forward(self, y: Tensor) -> Tensor:
        w = self.target.standardize(as_floats(y)).to(self.slope)
        learned = self.network(w).squeeze(-1)
        with torch.autocast(w.device.type, enabled=False):
            beyond = (w.norm(dim=-1) - self.reach).relu()
            quadratic = (torch.addmm(self.slope, w, self.curvature, alpha=0.5) * w).sum(dim=-1)
            return self.gain * (learned.to(w) - beyond**3) - quadratic


def cosine_start(source: Gaussian, target: Gaussian, shrink: float) -> LinearStart:
    """The Gaussian map between unit vectors, and the potential whose c-transform it attains."""
    linear = monge_matrix(source.shrunk(shrink), target.shrunk(shrink))
    return LinearStart(
        linear=linear * source.spread / target.spread,
        slope=source.mean * target.spread,
        curvature=torch.linalg.inv(linear) * target.spread**2,
        steepness=source.spread * target.spread,
    )
