"""For the quadratic cost: maps that are gradients, in canonical coordinates."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian import CanonicalCoordinates
from monge_dist.nn.monotone import MonotoneNetwork
from monge_dist.nn.standard import Standardizer, as_floats

_SCALE_RATIO = 10
_SMALLEST_LEARNED_SCALE = 1e-6  # fp32 has no digits for the gradients of a smaller one
_GAIN = 0.05
_LEADING = 128
_INVERSE_STEPS = 8


class ScaleGroup(NamedTuple):
    """One network is in charge of the coordinates up to `end`, and sees those up to `sight`."""

    end: int
    sight: int


def scale_groups(scales: Tensor) -> list[ScaleGroup]:
    """Runs of the descending `scales` that lie within a factor of ten. Each also sees the next factor of ten."""
    groups, start = [], 0
    # Where a few directions of many hold most of the variance, a network finds them much sooner without the others.
    if len(scales) > 2 * _LEADING and scales[:_LEADING].square().sum() > scales.square().sum() / 2:
        start = min(_LEADING, int((scales > scales[0] / _SCALE_RATIO).sum()))
        groups.append(ScaleGroup(start, _LEADING))
    while start < len(scales) and scales[start] > _SMALLEST_LEARNED_SCALE:
        groups.append(ScaleGroup(*(int((scales > scales[start] / _SCALE_RATIO**n).sum()) for n in (1, 2))))
        start = groups[-1].end
    return groups


class GradientField(nn.Module):
    """A scalar function φ, and the map z ↦ z + ∇φ(z).

    φ has one network for each group of scales. A single network would bury the small coordinates under its error in
    the large ones.
    """

    divisors: Tensor
    gains: Tensor

    def __init__(
        self, build: Callable[[int, bool], nn.Module], groups: Sequence[ScaleGroup], sharpness: float = 1
    ) -> None:
        super().__init__()
        self.groups, self.gain = groups, _GAIN / sharpness**2  # narrower features bend φ more
        self.networks = nn.ModuleList(build(group.sight, number == 0) for number, group in enumerate(groups))
        self.register_buffer("divisors", torch.ones(len(groups), groups[-1].sight))
        self.register_buffer("gains", torch.ones(len(groups)))

    def match(self, scales: Tensor) -> None:
        for number, (start, end) in enumerate(pairwise([0, *(group.end for group in self.groups)])):
            scale = scales[start:end].square().mean().sqrt()
            self.divisors[number, :start] = scales[:start]
            self.divisors[number, start:] = scale
            self.gains[number] = self.gain * scale**2 * (end - start)

    def forward(self, z: Tensor) -> Tensor:
        first, *others = (
            self.gains[number] * network(z[..., :sight] / self.divisors[number, :sight]).squeeze(-1).to(z)
            for number, (network, (_, sight)) in enumerate(zip(self.networks, self.groups, strict=True))
        )
        return sum(others, first)

    def value_and_step(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """φ(z) and ∇φ(z). They are differentiable if anything that they depend on is."""
        tracked = torch.is_grad_enabled() and (z.requires_grad or any(p.requires_grad for p in self.parameters()))
        with torch.inference_mode(False), torch.enable_grad():
            z = z if tracked and z.requires_grad else z.detach().clone().requires_grad_()
            value = self(z)
            (step,) = torch.autograd.grad(value.sum(), z, create_graph=tracked)
        return value if tracked else value.detach(), step


class CanonicalMap(nn.Module):
    """Takes and gives points in the data's units, and moves them in canonical coordinates."""

    encode_source: Tensor
    encode_target: Tensor
    decode_target: Tensor

    def __init__(self, dim: int, rank: int, on_sphere: bool) -> None:
        super().__init__()
        self.source, self.target = Standardizer(dim, on_sphere), Standardizer(dim, on_sphere)  # these only centre
        self.register_buffer("encode_source", torch.zeros(dim, rank, dtype=torch.float64))
        self.register_buffer("encode_target", torch.zeros(dim, rank, dtype=torch.float64))
        self.register_buffer("decode_target", torch.zeros(rank, dim, dtype=torch.float64))

    @property
    def cost_unit(self) -> Tensor:
        """⟨x − m_a, y − m_b⟩ / ⟨z, w⟩"""
        return self.decode_target.norm() / self.encode_source.norm()

    def move(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def move_back(self, w: Tensor) -> Tensor:
        raise NotImplementedError

    def match(self, coordinates: CanonicalCoordinates) -> None:
        for name in ("encode_source", "encode_target", "decode_target"):
            self.get_buffer(name).copy_(getattr(coordinates, name))

    def encode(self, points: Tensor, is_source: bool) -> Tensor:
        units, matrix = (self.source, self.encode_source) if is_source else (self.target, self.encode_target)
        return (units.standardize(points) @ matrix.to(points)).to(next(self.parameters()))

    def forward(self, points: Tensor) -> Tensor:
        x = as_floats(points)
        return self.target.restore(self.move(self.encode(x, is_source=True)).to(x) @ self.decode_target.to(x))

    def inverse(self, y: Tensor) -> Tensor:
        z = self.move_back(self.encode(y, is_source=False))
        return self.source.restore(z.to(y) @ (self.cost_unit * self.encode_target.T).to(y))

    def potential(self, y: Tensor, canonical: Callable[[Tensor], Tensor]) -> Tensor:
        """f(y), given the potential for ½ ‖z − w‖². The two costs differ by terms in x alone and in y alone."""
        w = self.encode(y, is_source=False)
        from_source = self.target.standardize(y) + (self.target.mean - self.source.mean).to(y)
        return from_source.square().sum(dim=-1) / 2 + self.cost_unit * (canonical(w) - w.square().sum(dim=-1) / 2).to(y)


class TwoWayMap(CanonicalMap):
    def __init__(self, onward: GradientField, back: GradientField, dim: int, rank: int, on_sphere: bool) -> None:
        super().__init__(dim, rank, on_sphere)
        self.onward, self.back = onward, back

    def move(self, z: Tensor) -> Tensor:
        return z + self.onward.value_and_step(z)[1]

    def move_back(self, w: Tensor) -> Tensor:
        return w + self.back.value_and_step(w)[1]

    def inverse(self, y: Tensor) -> Tensor:
        return refined_inverse(self, super().inverse, y, self.source)

    def canonical_potential(self, w: Tensor) -> Tensor:
        return -self.back(w)

    def match(self, coordinates: CanonicalCoordinates) -> None:
        super().match(coordinates)
        self.onward.match(coordinates.scales)
        self.back.match(coordinates.scales)


def refined_inverse(transport: Callable, learned: Callable, y: Tensor, units: Standardizer | None = None) -> Tensor:
    """The learned inverse S is nearly T's, so x ← x + S(y) − S(T(x)) soon finds the x with T(x) = y."""
    x = first = learned(y)
    miss, rates = first - learned(transport(x)), torch.ones_like(y[..., :1])
    for _ in range(_INVERSE_STEPS):
        tried = x + rates * miss
        tried = units.restore(units.standardize(tried)) if units and units.on_sphere else tried
        left = first - learned(transport(tried))
        with torch.no_grad():  # each row's next step comes from its secant
            is_better, change = left.norm(dim=-1, keepdim=True) < miss.norm(dim=-1, keepdim=True), miss - left
            secant = ((tried - x) * change).sum(dim=-1, keepdim=True) / change.square().sum(dim=-1, keepdim=True)
            rates = secant.nan_to_num(1).clamp(0.2, 20).where(is_better, rates / 3)
        x, miss = tried.where(is_better, x), left.where(is_better, miss)
    return x


class MonotoneMap(CanonicalMap):
    """Decoding is a multiple of the transpose of encoding, so the whole is the gradient of a convex function too."""

    def __init__(self, network: MonotoneNetwork, dim: int, rank: int) -> None:
        super().__init__(dim, rank, on_sphere=False)
        self.network = network

    def move(self, z: Tensor) -> Tensor:
        return self.network(z)

    def move_back(self, w: Tensor) -> Tensor:
        return self.network.inverse(w)
