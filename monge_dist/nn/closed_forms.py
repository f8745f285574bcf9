"""Maps that are computed and not trained. They move centred points, and each has an inverse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.costs import quadratic
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import RowFunction
from monge_dist.core.quantiles import through
from monge_dist.nn.canonical import refined_inverse
from monge_dist.nn.standard import Standardizer, as_floats

_GRID_POINTS = 128
_PAIRS_AT_ONCE = 2**22
_NEARLY_A_SHIFT = 1e-3


class Fitted(nn.Module):
    """Its tensors' shapes follow from the data, so it is made from them."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))


class ClosedForm(Fitted):
    """`unit` is k if the cost is k · ½ ‖x − y‖², and 0 if it is of another kind."""

    unit: Tensor
    is_optimal = True  # for its own image, so that it attains the c-transform of `centred_potential`

    def placed(self, source: Standardizer, target: Standardizer) -> "ClosedForm":
        self.source, self.target = source, target  # these only centre
        return self

    def move(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def move_back(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, points: Points) -> Tensor:
        x = self.source.standardize(as_floats(vectors(points)))
        return self.target.restore(self.move(x.reshape(-1, x.shape[-1])).reshape(x.shape))

    def inverse(self, points: Tensor) -> Tensor:
        y = self.target.standardize(points)
        return self.source.restore(self.move_back(y.reshape(-1, y.shape[-1])).reshape(y.shape))

    def centred_cost(self, cost: RowFunction) -> RowFunction:
        if self.unit:
            return quadratic
        return lambda x, y: cost(x + self.source.mean.to(x), y + self.target.mean.to(y))

    def centred_potential(self, y: Tensor, cost: RowFunction) -> Tensor:
        """∇f(y) = ∇_y c(T⁻¹(y), y). Where both split by column, so does f, and each part is an integral from 0."""
        ends = y.detach().amin(dim=0).clamp(max=0), y.detach().amax(dim=0).clamp(min=0)
        filling = torch.lerp(*ends, torch.linspace(0, 1, _GRID_POINTS).to(y)[:, None])
        grid, order = torch.cat([y.detach(), torch.zeros_like(y[:1]), filling]).sort(dim=0)
        with torch.enable_grad():
            x = self.move_back(grid)
            (slopes,) = torch.autograd.grad(cost(x, grid.requires_grad_()).sum(), grid)
        heights = nn.functional.pad(torch.cumulative_trapezoid(slopes, grid.detach(), dim=0), (0, 0, 1, 0))
        heights, slopes = (values.scatter(0, order, values) for values in (heights, slopes))
        return (heights[: len(y)] - heights[len(y)] + slopes[: len(y)] * (y - y.detach())).sum(dim=1)

    def potential(self, points: Tensor, cost: RowFunction) -> Tensor:
        y = self.target.standardize(points).reshape(-1, points.shape[-1])
        found = self.centred_potential(y, self.centred_cost(cost))
        if self.unit:
            x, cost = self.source.mean.to(y).expand_as(y), quadratic if self.target.on_sphere else cost
            found = self.unit.to(y) * (found - quadratic(0 * y, y)) + cost(x, y + self.target.mean.to(y))
        return found.reshape(points.shape[:-1])


class LinearMap(ClosedForm):
    """x ↦ x · (diag(scale) + axes · diag(gains) · axesᵀ). The inverse has the same form."""

    scale: Tensor
    axes: Tensor
    gains: Tensor
    back_scale: Tensor
    back_axes: Tensor
    back_gains: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return _symmetric_product(x, self.scale, self.axes, self.gains)

    def linear_back(self, y: Tensor) -> Tensor:
        return _symmetric_product(y, self.back_scale, self.back_axes, self.back_gains)

    move, move_back = linear, linear_back

    def centred_potential(self, y: Tensor, cost: RowFunction) -> Tensor:
        return ((y - self.linear_back(y)) * y).sum(dim=1) / 2 if self.unit else super().centred_potential(y, cost)


class DilationMap(LinearMap):
    """One scale for all columns, under any convex function of y − x."""

    def centred_potential(self, y: Tensor, cost: RowFunction) -> Tensor:
        share = 1 - float(self.back_scale[0])  # of y that the move makes up
        if abs(share) < _NEARLY_A_SHIFT:  # the slope is then the same everywhere
            return super().centred_potential(y, cost)
        return cost(self.linear_back(y), y) / share


class SortingMap(ClosedForm):
    """Each column goes to the target's quantiles."""

    xs: Tensor
    ys: Tensor

    def move(self, x: Tensor) -> Tensor:
        return through(self.xs, self.ys, x)

    def move_back(self, y: Tensor) -> Tensor:
        return through(self.ys, self.xs, y)


class CopulaMap(LinearMap):
    """Sorting, and then a linear map for the correlations."""

    xs: Tensor
    ys: Tensor
    is_optimal = False

    def move(self, x: Tensor) -> Tensor:
        return self.linear(through(self.xs, self.ys, x))

    def move_back(self, y: Tensor) -> Tensor:
        return through(self.ys, self.xs, self.linear_back(y))


class EntropicMap(LinearMap):
    """L(x) + E[y | x] − E[L(x′) | x], under the entropic plans onto the target and onto the source's linear image.

    The second mean takes out the blur of the first. It holds the training rows `x` and `y`, and each plan's dual.
    """

    x: Tensor
    y: Tensor
    epsilon: Tensor
    onward_dual: Tensor
    onward_own_dual: Tensor
    back_dual: Tensor
    back_own_dual: Tensor

    def move(self, x: Tensor) -> Tensor:
        own = self.linear(self.x)
        return self.linear(x) + self._mean(x, self.y, self.onward_dual) - self._mean(x, own, self.onward_own_dual)

    def move_back(self, y: Tensor) -> Tensor:
        own = self.linear_back(self.y)
        return self.linear_back(y) + self._mean(y, self.x, self.back_dual) - self._mean(y, own, self.back_own_dual)

    def inverse(self, points: Tensor) -> Tensor:
        return refined_inverse(self, super().inverse, points, self.source)

    def centred_potential(self, y: Tensor, cost: RowFunction) -> Tensor:
        across, within = (
            self._logits(y, rows, dual).logsumexp(dim=1)
            for rows, dual in ((self.x, self.back_dual), (self.linear_back(self.y), self.back_own_dual))
        )
        return super().centred_potential(y, cost) - self.epsilon.to(y) * (across - within)

    def _logits(self, points: Tensor, rows: Tensor, dual: Tensor) -> Tensor:
        return torch.addmm(dual.to(points), points, (rows / self.epsilon).to(points).T)

    def _mean(self, points: Tensor, rows: Tensor, dual: Tensor) -> Tensor:
        pieces = points.split(_PAIRS_AT_ONCE // len(rows))
        return torch.cat([self._logits(piece, rows, dual).softmax(dim=1) @ rows.to(points) for piece in pieces])


FORMS: dict[str, type[ClosedForm]] = {
    "linear": LinearMap,
    "dilation": DilationMap,
    "sorting": SortingMap,
    "copula": CopulaMap,
    "entropic": EntropicMap,
}


def kind_of(form: ClosedForm) -> str:
    return next(kind for kind, own in FORMS.items() if type(form) is own)


def restore_form(kind: str, weights: Mapping[str, Any], on_sphere: bool) -> ClosedForm:
    sides = (Standardizer(len(weights["source.mean"]), on_sphere) for _ in range(2))
    form = FORMS[kind](**{name: value for name, value in weights.items() if "." not in name}).placed(*sides)
    form.load_state_dict(weights)
    return form


def _symmetric_product(rows: Tensor, scale: Tensor, axes: Tensor, gains: Tensor) -> Tensor:
    scaled, axes = rows * scale.to(rows), axes.to(rows)
    return torch.addmm(scaled, rows @ axes * gains.to(rows), axes.T) if len(gains) else scaled
