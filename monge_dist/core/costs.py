"""Transport costs. Each takes [B, n] and [B, m] and returns [B]."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import CostSpec
from monge_dist.config.trust import import_asked
from monge_dist.core.protocols import Cost


def quadratic(x: Tensor, y: Tensor) -> Tensor:
    """½ ‖x − y‖²"""
    return (x - y).square().sum(dim=-1) / 2


def cosine(x: Tensor, y: Tensor) -> Tensor:
    """−⟨x, y⟩ / (‖x‖ ‖y‖)"""
    return -(functional.normalize(x, dim=-1) * functional.normalize(y, dim=-1)).sum(dim=-1)


def geodesic(x: Tensor, y: Tensor, damping: float = 1) -> Tensor:
    """arccos(damping · cos ∠(x, y)), from half-angle chords, since acos has no gradient at ±1."""
    x, y = functional.normalize(x, dim=-1), functional.normalize(y, dim=-1)
    apart, opposite = (damping * quadratic(x, sign * y) + (1 - damping) + 1e-12 for sign in (1, -1))
    return 2 * torch.atan2(apart.sqrt(), opposite.sqrt())


def pnorm(x: Tensor, y: Tensor, p: float) -> Tensor:
    """Σ |xᵢ − yᵢ|ᵖ / p"""
    return (x - y).abs().pow(p).sum(dim=-1) / p


def inverse_square(x: Tensor, y: Tensor) -> Tensor:
    """1 / ‖x − y‖²"""
    return 1 / (x - y).square().sum(dim=-1)


def masked(x: Tensor, y: Tensor, known: list[int]) -> Tensor:
    """‖x ⊙ M − y ⊙ M‖² / n, where M is 1 on the `known` columns."""
    return (x[:, known] - y[:, known]).square().sum(dim=-1) / x.shape[1]


@dataclass(frozen=True)
class NamedCost:
    name: str
    function: Cost
    on_sphere: bool = False
    caveat: str | None = None  # why the error bound is not proved for it
    is_builtin: bool = True

    def view(self, points: Tensor) -> Tensor:
        """The points with what the cost ignores taken out."""
        return functional.normalize(points, dim=-1, eps=1e-30) if self.on_sphere else points

    @staticmethod
    def of_function(function: Cost, name: str) -> "NamedCost":
        caveat = "it is not known that ∇²xy c is invertible and that ∇²yy c does not depend on x"
        return NamedCost(name, function, caveat=caveat, is_builtin=False)


def resolve_cost(spec: CostSpec) -> NamedCost:
    if ":" in spec.name:
        return NamedCost.of_function(import_asked("cost.name", spec.name), str(spec.name))
    curved = "∇²yy c depends on x"
    costs = [
        NamedCost("quadratic", quadratic),
        NamedCost("cosine", cosine, on_sphere=True, caveat=f"on the sphere, {curved}"),
        NamedCost("geodesic", partial(geodesic, damping=spec.damping), on_sphere=True, caveat=curved),
        NamedCost("pnorm", partial(pnorm, p=spec.p), caveat=None if spec.p == 2 else curved),
        NamedCost("inverse_square", inverse_square, caveat=curved),
        NamedCost("masked", partial(masked, known=spec.known), caveat="∇²xy c is singular, so the map is not unique"),
    ]
    if spec.name == "masked" and not spec.known:
        raise MongeError("the masked cost needs its columns, such as cost.known=[0,1]")
    return next(cost for cost in costs if cost.name == spec.name)


@torch.enable_grad()
def try_cost(cost: NamedCost, x: Tensor, y: Tensor) -> list[float]:
    """Check the cost on real rows, equally many of each side, and return its values."""
    y = y.clone().requires_grad_()
    what, widths = f"the cost {cost.name}", f"widths {x.shape[1]} and {y.shape[1]}"
    if cost.is_builtin and x.shape[1] != y.shape[1]:
        raise MongeError(f"{what} needs equal widths, and the source and the target have {widths}")
    try:
        values = cost.function(x, y)
    except Exception as error:
        raise MongeError(f"{what} failed on {x.device.type} tensors of {widths}: {error!r}") from error
    if not isinstance(values, Tensor) or values.shape != (len(x),):
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise MongeError(f"{what} returned {found} for {len(x)} rows; it must return a tensor of shape ({len(x)},)")
    gradient = torch.autograd.grad(values.sum(), y, allow_unused=True)[0] if values.requires_grad else None
    if gradient is None or not gradient.any():
        raise MongeError(f"{what} has no gradient in y; write it in differentiable torch operations")
    if not (finite := values.isfinite() & gradient.isfinite().all(dim=1)).all():
        row = int(finite.int().argmin())
        raise MongeError(
            f"{what} or its gradient is not finite at x = {x[row, :6].tolist()}, y = {y[row, :6].tolist()}"
        )
    return values.tolist()


def shadow(x: Tensor, y: Tensor) -> Tensor:
    """An example between spaces of different dimension: ½ ‖x's first columns − y‖²."""
    return quadratic(x[:, : y.shape[1]], y)
