"""The conditions at which maps are fitted, and how any other condition is made of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from monge_dist.core.extent import lies_far

_REACH = 30  # in ranges. So far that the kernel is all but linear, and with it the interpolation
_OWN_SHARE = 0.3  # of a category, in the kernel. Below 1, single effects count for more than joint ones
_LEAST_WEIGHT = 1e-3
_Item = TypeVar("_Item")


class Anchors(BaseModel, frozen=True):
    """A condition is a row with a value for each of the `names`: a number, or a place in that name's `categories`."""

    names: list[str]
    categories: list[list[str] | None]
    points: list[list[float]]  # [anchors, names]
    extent: list[list[float]]  # the least and the greatest condition of the training rows
    source_names: list[str] | None = None  # None if one source serves all conditions
    # [anchors, dim]. Between anchors, points are shifted by their differences. None where that makes no sense.
    source_means: list[list[float]] | None = None
    target_means: list[list[float]] | None = None
    target_extent: list[list[float]] | None = None  # [2, dim], if the rows were shifted to their anchors

    @property
    def is_number(self) -> np.ndarray:
        return np.array([known is None for known in self.categories])

    def label(self, condition: Sequence[float] | np.ndarray) -> str:
        columns = zip(self.categories, condition, np.reshape(self.points, (-1, len(self.names))).T, strict=True)
        values = (known[int(value)] if known else _written(value, others) for known, value, others in columns)
        return ", ".join(f"{name}={value}" for name, value in zip(self.names, values, strict=True))

    def is_far(self, conditions: np.ndarray) -> np.ndarray:
        return lies_far(conditions, np.array(self.extent))

    def weights(self, conditions: np.ndarray) -> np.ndarray:
        """[rows, anchors], by kriging. Along one number that interpolates linearly, and goes on with the trend."""
        distinct, rows = np.unique(conditions, axis=0, return_inverse=True)
        kernel = self._kernel(distinct)
        weights = (np.hstack([kernel, self._trends(distinct)]) @ self._inverse)[:, : len(self.points)]
        is_at = kernel > 1 - 1e-10
        weights = np.where(is_at.any(axis=1, keepdims=True), is_at, weights * (np.abs(weights) > _LEAST_WEIGHT))
        return (weights / weights.sum(axis=1, keepdims=True))[rows.ravel()]

    def _scaled(self, conditions: np.ndarray) -> np.ndarray:
        low, high = np.array(self.extent)[:, self.is_number]
        return (conditions[:, self.is_number] - low) / np.where(high > low, high - low, np.inf)

    def _kernel(self, conditions: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist

        points, is_category = np.array(self.points), ~self.is_number
        differing = (conditions[:, None, is_category] != points[:, is_category]).sum(axis=2)
        return np.exp(-cdist(self._scaled(conditions), self._scaled(points)) / _REACH) / (1 + _OWN_SHARE) ** differing

    def _trends(self, conditions: np.ndarray) -> np.ndarray:
        """A constant; and the numbers, if there are anchors enough to tell their slopes."""
        numbers = self._scaled(conditions)
        return np.hstack([np.ones((len(numbers), 1)), numbers * (len(self.points) >= 2 * numbers.shape[1])])

    @cached_property
    def _inverse(self) -> np.ndarray:
        kernel, trends = self._kernel(points := np.array(self.points)), self._trends(points)
        return np.linalg.pinv(np.block([[kernel, trends], [trends.T, 0 * trends.T @ trends]]), 1e-13, hermitian=True)


def evenly_spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Up to `most` of them, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _written(value: float, others: np.ndarray) -> str:
    """With six digits, or as many as tell it from the others."""
    distinct = {value, *others.tolist()}
    digits = next(n for n in range(6, 18) if len({f"{own:.{n}g}" for own in distinct}) == len(distinct))
    return f"{value:.{digits}g}"
