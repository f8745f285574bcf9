"""For the quadratic cost: maps that are gradients, in canonical coordinates."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian import CanonicalCoordinates
from monge_dist.networks.monotone import MonotoneNetwork
from monge_dist.networks.standard import Units, as_floats

_SCALE_RATIO = 10
_SMALLEST_LEARNED_SCALE = 1e-6  # fp32 has no digits for the gradients of a smaller one
_GAIN = 0.05
_LEADING = 128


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

    def __init__(self, build: Callable[[int, bool], nn.Module], groups: Sequence[ScaleGroup]) -> None:
        super().__init__()
        self.groups = groups
        self.networks = nn.ModuleList(build(group.sight, number == 0) for number, group in enumerate(groups))
        self.register_buffer("divisors", torch.ones(len(groups), groups[-1].sight))
        self.register_buffer("gains", torch.ones(len(groups)))

    def match(self, scales: Tensor) -> None:
        for number, (start, end) in enumerate(pairwise([0, *(group.end for group in self.groups)])):
            scale = scales[start:end].square().mean().sqrt()
            self.divisors[number, :start] = scales[:start]
            self.divisors[number, start:] = scale
            self.gains[number] = _GAIN * scale**2 * (end - start)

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

    def __init__(self, width: int, rank: int, on_sphere: bool) -> None:
        super().__init__()
        self.source, self.target = Units(width, on_sphere), Units(width, on_sphere)  # these only centre
        self.register_buffer("encode_source", torch.zeros(width, rank, dtype=torch.float64))
        self.register_buffer("encode_target", torch.zeros(width, rank, dtype=torch.float64))
        self.register_buffer("decode_target", torch.zeros(rank, width, dtype=torch.float64))

    def move(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def match(self, coordinates: CanonicalCoordinates) -> None:
        for name in ("encode_source", "encode_target", "decode_target"):
            self.get_buffer(name).copy_(getattr(coordinates, name))

    def encode(self, points: Tensor, is_source: bool) -> Tensor:
        units, matrix = (self.source, self.encode_source) if is_source else (self.target, self.encode_target)
        return (units.standardise(points) @ matrix.to(points)).to(next(self.parameters()))

    def forward(self, points: Tensor) -> Tensor:
        x = as_floats(points)
        if x.dim() == 1 and len(self.encode_source) == 1:  # many numbers, as `fit` takes them
            return self(x[:, None]).squeeze(1)
        return self.target.restore(self.move(self.encode(x, is_source=True)).to(x) @ self.decode_target.to(x))


class TwoWayMap(CanonicalMap):
    def __init__(self, onward: GradientField, back: GradientField, width: int, rank: int, on_sphere: bool) -> None:
        super().__init__(width, rank, on_sphere)
        self.onward, self.back = onward, back

    def move(self, z: Tensor) -> Tensor:
        return z + self.onward.value_and_step(z)[1]

    def match(self, coordinates: CanonicalCoordinates) -> None:
        super().match(coordinates)
        self.onward.match(coordinates.scales)
        self.back.match(coordinates.scales)


class MonotoneMap(CanonicalMap):
    """Decoding is a multiple of the transpose of encoding, so the whole is the gradient of a convex function too."""

    def __init__(self, network: MonotoneNetwork, width: int, rank: int) -> None:
        super().__init__(width, rank, on_sphere=False)
        self.network = network

    def move(self, z: Tensor) -> Tensor:
        return self.network(z)

    def inverse(self, points: Tensor) -> Tensor:
        y = as_floats(points)
        z = self.network.inverse(self.encode(y, is_source=False))
        return self.source.restore(z.to(y) @ torch.linalg.pinv(self.encode_source).to(y))
