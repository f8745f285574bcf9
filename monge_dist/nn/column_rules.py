"""What happens to a table's columns around a map, so that its outputs lie where the target does."""

import torch
from torch import Tensor

from monge_dist.core.extent import lies_far
from monge_dist.core.quantiles import through
from monge_dist.nn.closed_forms import Fitted


class ColumnRules(Fitted):
    """Tensors of two rows hold a lower and an upper value for each column. Lists of columns may be empty."""

    extent: Tensor  # of the source
    wild: Tensor  # a source cell beyond these counts as the end of the extent
    bounds: Tensor  # of the target
    matched: Tensor  # the columns that go through the knots `before` and `after`
    before: Tensor
    after: Tensor
    whole: Tensor  # the columns of whole numbers
    leveled: Tensor  # the columns that have a few `levels`
    levels: Tensor
    patterned: Tensor  # the columns that together have a few `patterns`
    patterns: Tensor
    appeal: Tensor  # of each pattern, which sets its share

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.has_wild, self.has_bounds = bool(self.wild.isfinite().any()), bool(self.bounds.isfinite().any())

    def is_far(self, x: Tensor) -> Tensor:
        return lies_far(x, self.extent.to(x))

    def tame(self, x: Tensor) -> Tensor:
        if not self.has_wild or x.shape[-1:] != self.wild.shape[1:]:  # the map names a wrong shape
            return x
        (low, high), (least, most) = self.wild.to(x), self.extent.to(x)
        return least.where(x < low, most.where(x > high, x))

    def forward(self, mapped: Tensor) -> Tensor:
        """A snapped column keeps the gradient that it had before."""
        y = mapped.reshape(-1, mapped.shape[-1])
        if len(self.matched):
            y = y.index_copy(1, self.matched, through(self.before, self.after, y[:, self.matched]))
        if self.has_bounds:
            y = y.clamp(*self.bounds.to(y))
        if len(self.whole) + len(self.leveled):
            y = self._snapped(y.detach(), mapped.detach().reshape(y.shape)) + (y - y.detach())
        return y.reshape(mapped.shape)

    def undo(self, points: Tensor) -> Tensor:
        """One of the map's outputs that `forward` sends to each point."""
        if not len(self.matched):
            return points
        y = points.reshape(-1, points.shape[-1])
        return y.index_copy(1, self.matched, through(self.after, self.before, y[:, self.matched])).view_as(points)

    def pattern_scores(self, mapped: Tensor) -> Tensor:
        """[rows, patterns]: each row takes its highest."""
        patterns = self.patterns.to(mapped)
        distances = torch.cdist(mapped[:, self.patterned] - patterns[0], patterns - patterns[0])
        return self.appeal.to(mapped) - distances.square()

    def _snapped(self, y: Tensor, mapped: Tensor) -> Tensor:
        y = y.index_copy(1, self.whole, y[:, self.whole].round() + 0)  # and no −0
        levels = self.levels.to(y)
        nearest = torch.searchsorted((levels[:, 1:] + levels[:, :-1]) / 2, y[:, self.leveled].T.contiguous())
        y[:, self.leveled] = levels.gather(1, nearest).T
        if len(self.patterned):
            y[:, self.patterned] = self.patterns.to(y)[self.pattern_scores(mapped).argmax(dim=1)]
        return y
