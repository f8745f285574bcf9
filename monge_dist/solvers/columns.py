"""What a table's columns are like: their wild cells, their bounds, and the values that they take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.hashing import scrambled
from monge_dist.core.quantiles import in_order, knots_between, largest_gap
from monge_dist.distributions.base import Distribution
from monge_dist.nn.column_rules import ColumnRules

_OUTWARDS = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
_WILD_RATIO, _SPARSE_WILD_RATIO = 8, 100
_WILD_SHARE, _SENTINEL_SHARE = 0.01, 0.05
_MOST_LEVELS, _MOST_PATTERNS = 32, 64
_MOST_NEW = 0.02  # the share of rows whose value occurs only once, which is about how often a new row has a new one
_APPEAL_STEPS = 40


def sample_size(dim: int) -> int:
    return int(np.clip(2**23 // dim, 2000, 2**17))


@dataclass
class ColumnFacts:
    """Of one side. Tensors of two rows hold a lower and an upper value for each column."""

    extent: Tensor
    fences: Tensor
    bounds: Tensor
    kinds: dict[str, Tensor]
    wild: Tensor  # cells beyond these limits are wild
    wild_cells: np.ndarray  # how many each column had

    @staticmethod
    def cleaned(side: Distribution) -> tuple["ColumnFacts", Distribution]:
        """Also the side with each wild cell redrawn from its column, as a missing value might be."""
        rows = side.distinct_rows(sample_size(side.dim)).double()
        ordered = in_order(rows)
        wild = torch.stack([-_wild_limit(-ordered.flip(1)), _wild_limit(ordered)])
        (low, high), pool = wild.numpy(), ordered.numpy()
        found: dict[int, np.ndarray] = {}  # by piece, since one may be looked at twice
        first, last = (pool < low[:, None]).sum(axis=1), (pool <= high[:, None]).sum(axis=1)

        def redrawn(values: np.ndarray, start: int) -> np.ndarray:
            places, columns = np.nonzero((values < low) | (values > high))
            if not len(places):
                return values
            found[start] = np.bincount(columns, minlength=side.dim)
            shares, values = scrambled((places + start) * side.dim + columns, 0) / 2.0**64, values.copy()
            values[places, columns] = pool[columns, (first[columns] + shares * (last - first)[columns]).astype(int)]
            return values

        if (cleaned := side.edited(redrawn)) is not side:
            ordered = in_order(rows := cleaned.distinct_rows(len(rows)).double())
        counts = sum(found.values(), np.zeros(side.dim, int))
        wild = wild.where(torch.from_numpy(counts > 0), _OUTWARDS * torch.inf)
        return ColumnFacts(
            ordered[:, [0, -1]].T, _fences(ordered), _bounds(ordered), _kinds(rows, ordered), wild, counts
        ), cleaned


def _fences(ordered: Tensor) -> Tensor:
    """As far again beyond the middle 98 % as those span: seven standard deviations, for a normal column."""
    outer = _outer(ordered.shape[1], _WILD_SHARE)
    middle = ordered[:, [outer, -1 - outer]].T
    return middle + _OUTWARDS * middle.diff(dim=0).where(middle[1] > middle[0], torch.inf)


def _bounds(ordered: Tensor) -> Tensor:
    """The column's ends where it stops abruptly; else 0 and 1, where it keeps within them."""
    extent, count = ordered[:, [0, -1]].T, ordered.shape[1]
    least, most = extent
    outer = max(count // 50, min(10, count // 4))
    spread = ordered[:, 3 * count // 4] - ordered[:, count // 4]
    is_abrupt = (ordered[:, [outer, -1 - outer]].T - extent).abs() <= 4 * outer / count * spread
    is_abrupt &= (count >= 50) | (least == most)
    low = (least / 2).where(least >= 0, -torch.inf)  # not 0 itself, where a logarithm would fail
    high = (most / 2).where(most <= 0, torch.where((least >= 0) & (most <= 1), 1, torch.inf))
    return extent.where(is_abrupt, torch.stack([low, high]))


def _kinds(rows: Tensor, ordered: Tensor) -> dict[str, Tensor]:
    """The tensors of `ColumnRules` that depend on the target alone, and which columns have an atom."""
    count = len(rows)
    is_first = torch.nn.functional.pad(ordered.diff() > 0, (1, 0), value=True)
    ranks = is_first.cumsum(dim=1) - 1
    copies = torch.zeros_like(ranks).scatter_add_(1, ranks, torch.ones_like(ranks))
    is_leveled = (ranks[:, -1] < min(_MOST_LEVELS, count / 4)) & ((copies == 1).sum(dim=1) <= _MOST_NEW * count)
    is_whole = (ordered == ordered.round()).all(dim=1)
    levels = ordered[is_leveled, -1:].repeat(1, _MOST_LEVELS).scatter(1, ranks[is_leveled], ordered[is_leveled])
    most, _, third = copies.topk(3).values.T
    has_atom = (most >= max(5, count / 200)) & (most >= 4 * third)
    leveled, patterned = _listed(is_leveled), _listed(is_leveled & (ranks[:, -1] > 0))
    patterns = _few_patterns(rows[:, patterned], float((ranks[patterned, -1] + 1).double().prod()))
    return {
        "whole": _listed(is_whole & ~is_leveled),
        "leveled": leveled,
        "levels": levels,
        "patterned": patterned[: patterns.shape[1]],
        "patterns": patterns,
        "has_atom": has_atom & ~is_leveled & ~is_whole,
    }


def column_rules(
    source: ColumnFacts, target: ColumnFacts, mapped: Tensor, y: Tensor, ordered_y: Tensor, noise: float
) -> ColumnRules:
    """For a map whose outputs on training rows are `mapped`. A column is matched only if it clearly needs to be.

    `noise` is √(1 / n + 1 / m), for the two sides' effective rows.
    """
    tensors: dict[str, Any] = target.kinds | {"extent": source.extent, "wild": source.wild, "bounds": target.bounds}
    has_atom, none = tensors.pop("has_atom"), mapped.new_zeros(0, 2)
    tensors |= {"matched": _listed(none[:, 0]), "before": none, "after": none}
    rules = ColumnRules(**tensors, appeal=mapped.new_zeros(len(tensors["patterns"])))
    # Each is a level of 2 % over all columns. With few values, there are few places at which chance can differ.
    limits = torch.full(has_atom.shape, noise * (np.log(100 * len(has_atom)) / 2) ** 0.5)
    limits[rules.leveled] *= 0.75
    is_off = has_atom | (largest_gap(in_order(rules(mapped)), ordered_y) > limits)
    if is_off[rules.patterned].any():
        _share_out(rules, mapped, y)
    is_off[rules.patterned] = False
    if is_off.any():
        rules.matched = _listed(is_off)
        rules.before, rules.after = knots_between(in_order(mapped[:, is_off]), ordered_y[is_off])
    return rules


def _listed(is_chosen: Tensor) -> Tensor:
    return is_chosen.nonzero()[:, 0]


def _outer(rows: int, share: float) -> int:
    return max(min(2, rows // 15), int(share * rows))


def _wild_limit(ordered: Tensor) -> Tensor:
    """Above it lie a few cells, or one repeated value other than 0, many times further out than any other."""
    count = ordered.shape[1]
    outer, middle = _outer(count, _SENTINEL_SHARE), ordered[:, count // 2, None]
    tail, reach = ordered[:, -1 - outer :], (ordered[:, -1 - outer, None] - ordered[:, outer, None]) / 2
    distances = (tail - middle).maximum(reach)
    limits = (middle + torch.where(reach > 0, _WILD_RATIO, _SPARSE_WILD_RATIO) * distances).where(
        distances > 0, torch.inf
    )
    may_be_wild = (tail[:, 1:] == tail[:, -1:]) | (torch.arange(outer, 0, -1) <= _outer(count, _WILD_SHARE))
    is_gap = (tail[:, 1:] > limits[:, :-1]) & may_be_wild & (tail[:, 1:] != 0)
    return limits.where(torch.nn.functional.pad(is_gap, (0, 1), value=True), torch.inf).amin(dim=1)


def _few_patterns(rows: Tensor, combinations: float) -> Tensor:
    """Those of discrete columns, if they are few and not all that could be, as with one-hot flags. Else none."""
    if rows.shape[1] > 1:
        patterns, copies = np.unique(rows.numpy(), axis=0, return_counts=True)
        if len(patterns) <= min(_MOST_PATTERNS, combinations - 1) and (copies == 1).sum() <= _MOST_NEW * len(rows) / 2:
            return torch.from_numpy(patterns)
    return rows.new_zeros(0, 0)


def _share_out(rules: ColumnRules, mapped: Tensor, y: Tensor) -> None:
    """Semi-discrete transport: each step moves every pattern's appeal half way to where it gets its share."""
    shares = torch.bincount(rules.pattern_scores(y).argmax(dim=1), minlength=len(rules.patterns)) / len(y)
    mapped = mapped[:8192]
    places = ((1 - shares) * (len(mapped) - 1)).round().long()[:, None]
    for _ in range(_APPEAL_STEPS):
        scores = rules.pattern_scores(mapped)
        best, second = scores.topk(2).values.T[..., None]
        rules.appeal -= in_order(scores - best.where(scores < best, second)).gather(1, places)[:, 0] / 2
