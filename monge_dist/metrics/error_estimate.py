"""An estimate of 100 · E‖T − T*‖² / Var(ρb) from unpaired rows, with an interval. `docs/accuracy.md` explains it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monge_dist.core.costs import Cost, all_quadratic
from monge_dist.metrics.estimates import Estimate
from monge_dist.metrics.misfit import linear_misfit, ridge_misfit, shape_misfit, witness_misfit

_RIDGE_DIMS, _WITNESS_DIMS, _LEAST_WITNESS_ROWS = range(2, 33), range(5, 1025), 500
_MOST_VALUES = 2**22
_REASSIGNED_ROWS = 800

Sides = tuple[Tensor, Tensor]
"""Mapped source rows, and target rows."""


class ErrorEstimate(NamedTuple):
    percent: float
    low: float
    high: float


def nonlinear_misfits(mapped: Tensor, y: Tensor) -> list[Estimate]:
    """That of the columns' shapes, and then those searches that suit the table's size."""
    mapped, y = (side[: _MOST_VALUES // y.shape[1]] for side in (mapped, y))
    misfits = [shape_misfit, *[ridge_misfit] * (y.shape[1] in _RIDGE_DIMS)]
    misfits += [witness_misfit] * (y.shape[1] in _WITNESS_DIMS and min(len(mapped), len(y)) >= _LEAST_WITNESS_ROWS)
    return [misfit(mapped, y) for misfit in misfits]


def gaussian_sampling(y: Tensor, *rows: float) -> float:
    """About the squared error of a linear map that is fitted to so many rows a side."""
    variances = y.double().var(dim=0)
    return sum(1 / count for count in rows) * float(variances.sum()) * (1 + _effective_dim(variances) / 4)


def _effective_dim(variances: Tensor) -> float:
    return float(variances.sum() ** 2 / variances.square().sum())


def estimate_error(
    trials: Sequence[Sides], nonlinear: Sequence[Estimate], y: Tensor, sampling: float, unseen: float
) -> ErrorEstimate:
    """`trials` are on held-out rows. The `nonlinear` misfits may be on training rows, for a stiff map.

    `sampling` is the part of the squared error that another sample would change, and `unseen` the part that the
    outputs' distribution hardly shows: detours, or detail that is finer than the rows are dense.
    """
    found, variances = [linear_misfit(*trial) for trial in trials], y.double().var(dim=0)
    values, margins = torch.tensor(found).T
    linear = Estimate(float(values.mean()), float(margins.norm()) / len(found))
    shapes, *others = nonlinear

    def total(margins: float, sampling: float) -> float:
        first, second, *rest = (max(0, value + margins * (margin or 0)) for value, margin in (linear, shapes, *others))
        return 100 * (max([max(first, sampling) + second, *rest]) + unseen) / float(variances.sum())

    # The sampling error is about χ², with a degree of freedom for each column that counts.
    width = (2 / 9 / _effective_dim(variances)) ** 0.5
    few, many = (max(0, 1 - width**2 + sign * 1.96 * width) ** 3 for sign in (-1, 1))
    # The misfits are from below, so the interval reaches further up.
    return ErrorEstimate(total(-0.5, sampling), total(-1, few * sampling) / 1.5, 2 * total(0.5, many * sampling))


@torch.no_grad()
def detour_of(cost: Cost, x: Tensor, mapped: Tensor) -> float:
    """How far the outputs are from where the cheapest way of handing out these very outputs would put them."""
    from scipy.optimize import linear_sum_assignment

    x, mapped = x[:_REASSIGNED_ROWS], mapped[:_REASSIGNED_ROWS]
    costs = all_quadratic(x.double(), mapped.double()) if cost.is_quadratic else cost.pairwise(x, mapped)
    costs = costs.double().nan_to_num(1e300).cpu()
    tie_break = 1e-6 * (costs - costs.diagonal()[:, None]).abs().median() * torch.eye(len(x))
    return float((mapped[linear_sum_assignment(costs - tie_break)[1]] - mapped).double().square().sum(dim=1).mean())


@torch.no_grad()
def mean_curvature(cost: Cost, x: Tensor, mapped: Tensor) -> float:
    """Of c(x, ·) − f: a map that errs by a small δ loses about this times δ² / 2 in the dual."""
    other = mapped.roll(1, 0)
    return float(
        (cost(x, other) - cost(x, mapped)).double().mean() * 2 / (other - mapped).double().square().sum(dim=1).mean()
    )
