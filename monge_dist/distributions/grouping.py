"""Two sides with conditions, as one pair of sides for each anchor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.anchors import Anchors
from monge_dist.data.labels import Labels, rounded, typed_condition
from monge_dist.data.samples import LEAST_ROWS
from monge_dist.data.tables import cells
from monge_dist.distributions.base import Distribution

MOST_ANCHORS = 256
_LEAST_BINNED_ROWS = 30

Group = list[np.ndarray]
"""Row numbers on each side that has conditions: the target, then any source."""


@dataclass(frozen=True)
class Grouping:
    anchors: Anchors
    sides: list[tuple[Distribution, Distribution]]  # for each anchor
    held_out: list[tuple[np.ndarray, Distribution, Distribution]]  # whole conditions, each with its two sides
    notes: list[str]


def grouped(source: Distribution, target: Distribution, held_out: Sequence[Any], may_shift: bool) -> Grouping:
    """Where numbers take too many values, rows are binned, and if they `may_shift`, moved to their anchor's mean."""
    if target.labels is None:
        raise MongeError("a source condition needs a target condition too")
    names, categories = target.labels.names, target.labels.categories()
    tables: list[Any] = [side for side in (target, source) if side.labels]
    if source.labels and len(source.labels.names) == len(names):
        # So that a category of the source alone is counted, and not refused.
        own = source.labels.categories() if source.labels.names == names else [None] * len(names)
        categories = [known and known + _others(theirs, known) for known, theirs in zip(categories, own, strict=True)]
    conditions = [side.labels.encoded(names, categories) for side in tables]
    spelling = Anchors(names=names, categories=categories, points=[], extent=[])
    is_used = [
        np.ones(len(own), bool) if side.samples.weights is None else side.samples.weights > 0
        for side, own in zip(tables, conditions, strict=True)
    ]

    def sides_of(group: Group, condition: np.ndarray, shifts: Sequence[Any] = (0, 0)) -> tuple[Any, Any]:
        label = spelling.label(condition)
        for side, rows in zip(tables, group, strict=True):
            if len(rows) < LEAST_ROWS:
                raise MongeError(f"{side.origin} has {len(rows)} rows at {label}; a map needs at least {LEAST_ROWS}")
        own, *other = (side.subset(*of, label) for side, *of in zip(tables, group, shifts, strict=False))
        return other[0] if other else source, own

    unseen = []
    for given in (own for text in held_out for own in _each_condition(text, names)):
        (condition,) = Labels.of(typed_condition(given, names), None, "a held-out condition").encoded(names, categories)
        are_there = [(rounded(own) == rounded(condition)).all(axis=1) for own in conditions]
        unseen.append((condition, *sides_of(list(map(np.flatnonzero, are_there)), condition)))
        is_used = [used & ~is_there for used, is_there in zip(is_used, are_there, strict=True)]
    if not is_used[0].any():
        raise MongeError("every condition is held out")

    rows, is_number = list(map(np.flatnonzero, is_used)), spelling.is_number
    is_binned = _is_continuous(conditions[0][rows[0]]) and is_number.any()
    keys = [own[:, ~is_number] if is_binned else rounded(own) for own in conditions]
    groups = _equal_rows(keys, rows)
    if is_binned:
        numbers = [own[:, is_number] / (np.ptp(conditions[0][:, is_number], axis=0) + 1e-300) for own in conditions]
        groups = _binned(numbers, groups)
    notes = []
    if source.labels and (count := len(rows[1]) - sum(len(group[1]) for group in groups)):
        notes.append(f"{count:,} rows of {source.origin} are left out, since the target lacks their conditions.")

    points = np.array([_centre(conditions[0][group[0]]) for group in groups])
    for condition, *_ in unseen:
        if not (points == condition).any(axis=0)[~is_number].all():
            raise MongeError(f"{spelling.label(condition)} cannot be held out: no other condition has its category")
    trained = conditions[0][rows[0]]
    means = [
        np.array(
            [
                np.average(side.samples.values[g[n]], 0, _weights(side, g[n])) if len(g[n]) else np.zeros(side.dim)
                for g in groups
            ]
        )
        for n, side in enumerate(tables)
    ]
    facts = {"points": points.tolist(), "extent": [trained.min(axis=0).tolist(), trained.max(axis=0).tolist()]}
    facts |= dict(zip(("target_means", "source_means"), (own.tolist() for own in means if may_shift), strict=False))
    if is_binned and may_shift:
        ends = np.array(
            [(own.min(axis=0), own.max(axis=0)) for own in (tables[0].samples.values[g[0]] for g in groups)]
        )
        facts["target_extent"] = [ends[:, 0].min(axis=0).tolist(), ends[:, 1].max(axis=0).tolist()]
    anchors = _without_unused(
        spelling.model_copy(update=facts | {"source_names": source.labels and source.labels.names}), target.labels
    )

    def shifts(number: int, group: Group) -> Iterator[Any]:
        for side, own, centres, chosen in zip(tables, conditions, means, group, strict=True):
            is_moved = is_binned and may_shift and len(chosen)
            yield (
                (centres[number] - anchors.weights(own[chosen]) @ centres) * _is_continuous_column(side)
                if is_moved
                else 0
            )

    sides = [sides_of(group, points[number], list(shifts(number, group))) for number, group in enumerate(groups)]
    return Grouping(anchors, sides, unseen, notes)


def _each_condition(given: Any, names: list[str]) -> list[Any]:
    """With one name, `3,7` is two conditions."""
    words = given.split(",") if isinstance(given, str) and len(names) == 1 else []
    return words if words and all(cells.is_number(word.strip()) for word in words) else [given]


def _others(theirs: list[str] | None, known: list[str]) -> list[str]:
    folded = {text.casefold() for text in known}
    return [text for text in theirs or () if text.casefold() not in folded]


def _without_unused(anchors: Anchors, labels: Labels) -> Anchors:
    """The source's own categories come last, so the others keep their places."""
    return anchors.model_copy(update={"categories": labels.categories()})


def _weights(side: Any, rows: np.ndarray) -> np.ndarray | None:
    return None if side.samples.weights is None else side.samples.weights[rows]


def _is_continuous_column(side: Any) -> np.ndarray:
    """A shift would spoil a column's whole numbers, and its exact zeros."""
    sample = np.asarray(side.samples.values[:: 1 + len(side.samples.values) // 2000])
    return (sample != sample.round()).mean(axis=0) > 0.98


def _centre(conditions: np.ndarray) -> np.ndarray:
    return conditions[0] + (conditions - conditions[0]).mean(axis=0)  # exact where they are all the same


def _is_continuous(conditions: np.ndarray) -> bool:
    counts = np.unique(rounded(conditions), axis=0, return_counts=True)[1]
    return len(counts) > MOST_ANCHORS or int(counts.min()) < LEAST_ROWS


def _equal_rows(keys: list[np.ndarray], rows: Group) -> list[Group]:
    """For each of the target's keys."""
    joined = np.concatenate([own[chosen] for own, chosen in zip(keys, rows, strict=True)])
    places = np.unique(np.pad(joined, ((0, 0), (1, 0))), axis=0, return_inverse=True)[1].ravel()
    codes = np.split(places, [len(rows[0])])[: len(rows)]
    if len(distinct := np.unique(codes[0])) > MOST_ANCHORS:
        raise MongeError(f"the target has {len(distinct):,} conditions; the limit is {MOST_ANCHORS}")
    return [[chosen[own == code] for own, chosen in zip(codes, rows, strict=True)] for code in distinct]


def _binned(numbers: list[np.ndarray], categories: list[Group]) -> list[Group]:
    """Those with most bins yield to the limit first. A map that would ignore the numbers is refused."""
    finest = [_bins(numbers, own, MOST_ANCHORS) for own in categories]
    wanted = np.array(list(map(len, finest)))
    most = max(n for n in range(1, MOST_ANCHORS + 1) if wanted.clip(max=n).sum() <= MOST_ANCHORS)
    if most == 1:
        raise MongeError(
            f"the target needs {wanted.clip(max=2).sum():,} conditions, two for each category in which a number "
            f"varies; the limit is {MOST_ANCHORS}, so fit the categories in several runs"
        )
    if wanted.max() == 1 and any(np.ptp(numbers[0][own[0]], axis=0).any() for own in categories):
        raise MongeError(
            f"too few rows to follow the condition's numbers: each side that has them needs {_LEAST_BINNED_ROWS} rows "
            f"at low values and {_LEAST_BINNED_ROWS} at high ones, within one category"
        )
    return [
        leaf
        for own, bins in zip(categories, finest, strict=True)
        for leaf in (bins if len(bins) <= most else _bins(numbers, own, most))
    ]


def _bin_rows(rows: int, numbers: int) -> float:
    """The least in a bin. Finer bins follow the condition more closely, and each is then noisier."""
    return max(_LEAST_BINNED_ROWS, 0.7 * rows / (rows / _LEAST_BINNED_ROWS) ** (numbers / (numbers + 2)))


def _bins(numbers: list[np.ndarray], group: Group, most: int, least: float | None = None) -> list[Group]:
    """Halved at the median of the widest number, into at most `most`. Equal values stay together.

    The first cut need not leave `_bin_rows` on each side, since without it the numbers would have no effect.
    """
    own = numbers[0][group[0]]
    axis = int(own.std(axis=0).argmax())
    values, counts = np.unique(own[:, axis], return_counts=True)
    if len(values) == 1 or most == 1:
        return [group]
    middle = int(np.abs(counts.cumsum()[:-1] - len(own) / 2).argmin())
    are_low = [
        side[rows, axis] <= values[middle : middle + 2].mean() for side, rows in zip(numbers, group, strict=True)
    ]
    halves = [[rows[is_low == low] for rows, is_low in zip(group, are_low, strict=True)] for low in (True, False)]
    if any(len(half[0]) < (least or _LEAST_BINNED_ROWS) or len(half[-1]) < _LEAST_BINNED_ROWS for half in halves):
        return [group]
    least = least or _bin_rows(*own.shape)
    return _bins(numbers, halves[0], most // 2, least) + _bins(numbers, halves[1], most - most // 2, least)
