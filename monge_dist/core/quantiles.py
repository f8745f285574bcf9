"""Increasing, piecewise linear functions, one for each column. Their knots are [columns, knots]."""

import torch
from torch import Tensor

_MOST_KNOTS = 1024


def in_order(rows: Tensor) -> Tensor:
    """[columns, rows], each column sorted."""
    values = rows.T.contiguous().numpy().copy()
    values.sort()  # NumPy's is several times faster than torch's
    return torch.from_numpy(values)


def knots_between(source: Tensor, target: Tensor, count: int = _MOST_KNOTS) -> tuple[Tensor, Tensor]:
    """Of the map that sends each column's quantiles to the target's. Both are `in_order`.

    The knots are evenly spaced for a normal column, so that tails get their share. Fewer knots average more rows.
    """
    rows = min(source.shape[1], target.shape[1])
    count = min(count, rows)
    each = max(1, min(rows, _MOST_KNOTS) // count)
    outermost = 0.5 if each > 1 and count < rows // 4 else min(2.5, rows / 20)  # single extreme values are too noisy
    reach = float(torch.special.ndtri(torch.tensor(1 - outermost / rows, dtype=torch.float64)))
    levels = torch.special.ndtr(torch.linspace(-reach, reach, count * each, dtype=torch.float64))
    xs, ys = (_quantiles(side, levels).unflatten(1, (count, each)).mean(dim=2) for side in (source, target))
    # Equal values cannot be told apart, so they all go where the middle one does.
    ys = ys.gather(1, (torch.searchsorted(xs, xs) + torch.searchsorted(xs, xs, right=True) - 1) // 2)
    return _extended(xs, ys)


def through(xs: Tensor, ys: Tensor, rows: Tensor) -> Tensor:
    """[rows, columns]. Beyond the ends it goes on straight."""
    values, xs, ys = rows.T.contiguous(), xs.to(rows), ys.to(rows)
    left = (torch.searchsorted(xs, values.detach(), right=True) - 1).clamp(0, xs.shape[1] - 2)
    start, width = xs.gather(1, left), xs.diff().gather(1, left)
    return torch.addcmul(ys.gather(1, left), ys.diff().gather(1, left), (values - start) / width.where(width > 0, 1)).T


def largest_gap(first: Tensor, second: Tensor) -> Tensor:
    """Kolmogorov and Smirnov's statistic for each column, at up to 256 of `second`'s values. Both are `in_order`."""
    marks = second[:, :: max(1, second.shape[1] // 256)].contiguous()
    gaps = (
        torch.searchsorted(first, marks, right=right) / first.shape[1]
        - torch.searchsorted(second, marks, right=right) / second.shape[1]
        for right in (False, True)
    )
    return torch.cat(list(gaps), dim=1).abs().amax(dim=1)


def _quantiles(ordered: Tensor, levels: Tensor) -> Tensor:
    places = (levels * ordered.shape[1] - 0.5).clamp(0, ordered.shape[1] - 1)
    return torch.lerp(ordered[:, places.floor().long()], ordered[:, places.ceil().long()], places.frac().to(ordered))


def _extended(xs: Tensor, ys: Tensor) -> tuple[Tensor, Tensor]:
    """With a further knot at each end. Its slope is that of several segments, and neither flat nor upright."""
    inner, ends = max(1, xs.shape[1] // 10), [0, -1]
    width, height = (side[:, -1:] - side[:, :1] for side in (xs, ys))
    rises, runs = (side[:, ends] - side[:, [inner, -1 - inner]] for side in (ys, xs))
    mean_slope = (height / width).nan_to_num(0, 0, 0)
    slopes = (rises / runs).nan_to_num(0, 0, 0).clamp(0.01 * mean_slope, 3 * mean_slope)
    steps = width.where(width > 0, 1) * torch.tensor([-1, 1])
    outer = xs[:, ends] + steps, ys[:, ends] + steps * slopes
    xs, ys = (torch.cat([o[:, :1], side, o[:, 1:]], dim=1) for o, side in zip(outer, (xs, ys), strict=True))
    return xs, ys
