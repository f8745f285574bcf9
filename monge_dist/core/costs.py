"""Transport costs. The functions take [B, n] and [B, m] and return [B]."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse
from monge_dist.config.specs import CostSpec
from monge_dist.config.trust import Given, asked, import_asked
from monge_dist.core.gaussian import as_divisor
from monge_dist.core.hardware import default_device
from monge_dist.core.protocols import RowFunction

Geodesics = Callable[[Tensor, Tensor, float], Tensor]

_PAIRWISE_VALUES = 2**22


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


def shadow(x: Tensor, y: Tensor) -> Tensor:
    """An example between spaces of different dimension: ½ ‖x's first columns − y‖²."""
    return quadratic(x[:, : y.shape[1]], y)


def all_quadratic(x: Tensor, y: Tensor) -> Tensor:
    """[B, M]. The points are centred, since a matrix product would lose their digits to a large offset."""
    return torch.cdist(x - y[0].detach(), y - y[0].detach()).square() / 2


def _all_geodesics(x: Tensor, y: Tensor, damping: float) -> Tensor:
    return (damping * _directions(x) @ _directions(y).T).clamp(-1, 1).acos()


def straight_line(x: Tensor, y: Tensor, t: float) -> Tensor:
    return torch.lerp(x, y, t)


def great_circle(x: Tensor, y: Tensor, t: float) -> Tensor:
    """The direction turns at a constant rate, and the length changes linearly."""
    turn = geodesic(x, y)[..., None] / torch.pi
    ends = (share * torch.sinc(share * turn) * _directions(end) for share, end in ((1 - t, x), (t, y)))
    return _directions(torch.add(*ends)) * torch.lerp(x.norm(dim=-1, keepdim=True), y.norm(dim=-1, keepdim=True), t)


def _directions(points: Tensor) -> Tensor:
    return functional.normalize(points, dim=-1, eps=1e-30)


def _between_directions(cost: RowFunction, x: Tensor, y: Tensor) -> Tensor:
    return cost(_directions(x), _directions(y))


class Cost:
    """c(x, y), with what is known of its geometry. Wrap a function in it, or subclass it and write `__call__`.

    `function` takes [B, n] and [B, m] and returns [B], differentiably in y. `on_sphere` says that only the points'
    directions count. `geodesics(x, y, t)` is the point at t on the cheapest path from x to y, for `interpolate`.
    """

    function: RowFunction | None = None
    on_sphere = False
    geodesics: Geodesics | None = None
    is_quadratic = False  # between the projected points, up to a constant
    decides_map = True  # False if many maps are equally cheap
    _pairwise: RowFunction | None = None  # faster than the default
    named: CostSpec | None = None  # as a recipe spells it
    is_wrapped = False  # so that its name alone would not give it back

    def __init__(
        self, function: RowFunction | None = None, *, on_sphere: bool = False, geodesics: Geodesics | None = None
    ) -> None:
        self.function, self.on_sphere, self.geodesics = (
            function,
            on_sphere or self.on_sphere,
            geodesics or self.geodesics,
        )

    @staticmethod
    def of(cost: "str | RowFunction | CostSpec", **keys: Any) -> "Cost":
        """From a name, a `module:callable` or a function. `keys` are a recipe's `cost.*`: `Cost.of("pnorm", p=1.5)`."""
        if callable(cost):
            return cost if isinstance(cost, Cost) else Cost(cost)
        spec = cost if isinstance(cost, CostSpec) else parse(CostSpec, asked({"name": cost, **keys}))
        if ":" not in spec.name:
            return _builtin(spec)
        if not callable(found := import_asked("cost.name", spec.name)):
            raise MongeError(f"cost.name={spec.name} is not a function")
        own = copy(Cost.of(found() if isinstance(found, type) else found))
        own.named = spec
        return own

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """c(xᵢ, yᵢ): [B, n], [B, m] → [B]."""
        if self.function is None:
            raise MongeError("a Cost needs a function, or a subclass with __call__")
        return self.function(x, y)

    def pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        """c(xᵢ, yⱼ): [B, n], [M, m] → [B, M]."""
        if self._pairwise:
            return self._pairwise(x, y)
        pieces = x.split(max(1, _PAIRWISE_VALUES // y.numel()))
        return torch.cat([self(p.repeat_interleave(len(y), 0), y.repeat(len(p), 1)) for p in pieces]).view(-1, len(y))

    def project(self, points: Tensor) -> Tensor:
        """The points with what the cost ignores taken out: unit vectors, on the sphere."""
        return _directions(points) if self.on_sphere else points

    def between_directions(self) -> "Cost":
        """c(x / ‖x‖, y / ‖y‖)."""
        if self.on_sphere:
            return self
        cost = Cost(partial(_between_directions, self), on_sphere=True, geodesics=self.geodesics and great_circle)
        cost.is_quadratic = self.is_quadratic
        return self._wrapped_by(cost, partial(_between_directions, self.pairwise))

    def within(self, x_bounds: Tensor, y_bounds: Tensor, x: Tensor, y: Tensor) -> "Cost":
        """The same between the bounds, [2, dim] each. Beyond them y pays a penalty, scaled by the rows `x` and `y`."""
        size = self(*(side.to(default_device()) for side in unrelated(x, y))).std().item()
        weights = size / as_divisor(y.var(dim=0).double())

        def bounded(x: Tensor, y: Tensor) -> Tensor:
            inside = y.clamp(*y_bounds.to(y))
            return self(x.clamp(*x_bounds.to(x)), inside) + (y - inside).square() @ weights.to(y)

        def pairwise(x: Tensor, y: Tensor) -> Tensor:
            return self.pairwise(x.clamp(*x_bounds.to(x)), y.clamp(*y_bounds.to(y)))

        return self._wrapped_by(Cost(bounded, geodesics=self.geodesics), pairwise)

    def _wrapped_by(self, cost: "Cost", pairwise: RowFunction) -> "Cost":
        cost.named, cost.decides_map, cost.is_wrapped, cost._pairwise = self.spec, self.decides_map, True, pairwise
        return cost

    def quadratic_unit(self, x: Tensor, y: Tensor) -> float | None:
        """As far as these rows show: k if this is k · ½ ‖x − y‖², up to a term in x alone.

        0 if it is a sum over the columns whose every part has ∂²c/∂x∂y ≤ 0, as a convex function of x − y has. A map
        that increases each column by itself is then optimal. Otherwise None.
        """
        if self.is_quadratic or self.on_sphere:
            return 1.0 if self.is_quadratic else None
        x, y = unrelated(x, y)
        is_changed = (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(x.device)
        other = x.roll(2, 0).where(is_changed, x)
        slopes = self._slopes(x, y)
        change, moves, noise = self._slopes(other, y) - slopes, (y - x).double(), 1e-4 * slopes.abs().mean(dim=0)
        if not (change * (other - x).sign() <= noise).all() or not (change.abs() <= noise)[other == x].all():
            return None
        unit = float((slopes * moves).sum() / moves.square().sum())
        return unit if ((slopes - unit * moves).abs() <= noise).all() else 0.0

    def is_convex_in_move(self, x: Tensor, y: Tensor) -> bool:
        """Whether these rows show a convex function of y − x. A shift and a single scale are then optimal."""
        if self.on_sphere:
            return False
        x, y = unrelated(x, y)
        slopes, offsets = self._slopes(x, y), (x.roll(2, 0) - x) / 2
        noise = 1e-3 * slopes.abs().mean(dim=0)
        if not ((self._slopes(x + offsets, y + offsets) - slopes).abs() <= noise).all():
            return False
        # In many dimensions, a concave cost shows only along the move itself.
        others = x.roll(2, 0), torch.lerp(x, y, 0.5), torch.lerp(x, y, 0.9)
        return all(bool(_is_monotone(self._slopes(other, y) - slopes, x - other, noise)) for other in others)

    @torch.enable_grad()
    def _slopes(self, x: Tensor, y: Tensor) -> Tensor:
        """∇_y c, or NaN: made-up rows may lie outside the domain of the user's code."""
        try:
            return torch.autograd.grad(self(x, y := y.clone().requires_grad_()).sum(), y)[0].double()
        except Exception:
            return torch.full_like(y, torch.nan, dtype=torch.float64)

    @property
    def spec(self) -> CostSpec:
        return self.named or CostSpec(name=Given.of(self.function or self))

    @property
    def is_builtin(self) -> bool:
        return ":" not in self.spec.name

    @torch.enable_grad()
    def check(self, x: Tensor, y: Tensor) -> list[float]:
        what, dims = f"the cost {self.spec.name}", f"dimensions {x.shape[1]} and {y.shape[1]}"
        x, y = unrelated(x, y)
        try:
            values = self(x, y := y.clone().requires_grad_())
        except Exception as error:
            raise MongeError(f"{what} failed on {x.device.type} tensors of {dims}: {error!r}") from error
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


def unrelated(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Equally many rows, shifted, since the sides may share their rows and a cost may be singular where x = y."""
    rows = min(len(x), len(y))
    return x[:rows], y[:rows].roll(1, 0)


def _is_monotone(changes: Tensor, moves: Tensor, noise: Tensor) -> Tensor:
    return ((changes * moves + noise * moves.abs()).sum(dim=1) >= 0).all()


def _builtin(spec: CostSpec) -> Cost:
    if spec.name == "masked" and not spec.known:
        raise MongeError("the masked cost needs its columns, such as cost.known=[0,1]")
    costs: dict[str, tuple[RowFunction, Geodesics | None]] = {
        "quadratic": (quadratic, straight_line),
        "cosine": (cosine, great_circle),
        "geodesic": (partial(geodesic, damping=spec.damping), great_circle),
        "pnorm": (partial(pnorm, p=spec.p), straight_line),
        "inverse_square": (inverse_square, None),
        "masked": (partial(masked, known=spec.known), None),
    }
    function, geodesics = costs[spec.name]
    cost = Cost(function, on_sphere=geodesics is great_circle, geodesics=geodesics)
    cost.named, cost.is_quadratic = spec, function in (quadratic, cosine)
    cost.decides_map = spec.name != "masked"
    faster: dict[str, RowFunction] = {
        "quadratic": all_quadratic,
        "geodesic": partial(_all_geodesics, damping=spec.damping),
    }
    cost._pairwise = faster.get(spec.name)
    return cost
