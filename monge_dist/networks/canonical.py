"""For the quadratic cost: the map and its inverse as gradients of scalar networks, in canonical coordinates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from monge_dist.core.gaussian import CanonicalCoordinates
from monge_dist.networks.standard import Units, as_floats

_SCALE_RATIO = 10
_SMALLEST_LEARNED_SCALE = 1e-6  # fp32 has no digits for the gradients of a smaller one
_GAIN = 0.05


def scale_groups(scales: Tensor) -> list[int]:
    """The ends of the runs of descending `scales` that lie within a factor of ten."""
    ends = [0]
    while ends[-1] < len(scales) and scales[ends[-1]] > _SMALLEST_LEARNED_SCALE:
        ends.append(int((scales > scales[ends[-1]] / _SCALE_RATIO).sum()))
    return ends[1:]


class GradientField(nn.Module):
    """A scalar function φ, and the map z ↦ z + ∇φ(z).

    φ has one network for each group of scales, which sees its own and all larger ones. A single network would bury
    the small coordinates under its error in the large ones.
    """

    divisors: Tensor
    gains: Tensor

    def __init__(self, build: Callable[[int, bool], nn.Module], group_ends: Sequence[int]) -> None:
        super().__init__()
        self.group_ends = group_ends
        self.networks = nn.ModuleList(build(end, number == 0) for number, end in enumerate(group_ends))
        self.register_buffer("divisors", torch.ones(len(group_ends), group_ends[-1]))
        self.register_buffer("gains", torch.ones(len(group_ends)))

    def match(self, scales: Tensor) -> None:
        for group, (start, end) in enumerate(zip([0, *self.group_ends], self.group_ends, strict=False)):
            scale = scales[start:end].square().mean().sqrt()
            self.divisors[group, :start] = scales[:start]
            self.divisors[group, start:] = scale
            self.gains[group] = _GAIN * scale**2 * (end - start)

    def forward(self, z: Tensor) -> Tensor:
        first, *others = (
            self.gains[group] * network(z[..., :end] / self.divisors[group, :end]).squeeze(-1).to(z)
            for group, (network, end) in enumerate(zip(self.networks, self.group_ends, strict=True))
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
    encode_source: Tensor
    encode_target: Tensor
    decode_target: Tensor

    def __init__(self, onward: GradientField, back: GradientField, width: int, rank: int, on_sphere: bool) -> None:
        super().__init__()
        self.onward, self.back = onward, back
        self.source, self.target = Units(width, on_sphere), Units(width, on_sphere)  # these only centre
        self.register_buffer("encode_source", torch.zeros(width, rank, dtype=torch.float64))
        self.register_buffer("encode_target", torch.zeros(width, rank, dtype=torch.float64))
        self.register_buffer("decode_target", torch.zeros(rank, width, dtype=torch.float64))

    def match(self, coordinates: CanonicalCoordinates) -> None:
        for name in ("encode_source", "encode_target", "decode_target"):
            self.get_buffer(name).copy_(getattr(coordinates, name))
        self.onward.match(coordinates.scales)
        self.back.match(coordinates.scales)

    def encode(self, points: Tensor, is_source: bool) -> Tensor:
        units, matrix = (self.source, self.encode_source) if is_source else (self.target, self.encode_target)
        return (units.standardise(points) @ matrix.to(points)).to(self.onward.gains)

    def forward(self, points: Tensor) -> Tensor:
        x = as_floats(points)
        z = self.encode(x, is_source=True)
        w = z + self.onward.value_and_step(z)[1]
        return self.target.restore(w.to(x) @ self.decode_target.to(x))
