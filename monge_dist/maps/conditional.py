"""A map that takes a condition: a weighted sum of the maps at the anchors near it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import Cost
from monge_dist.core.points import Captions
from monge_dist.data.labels import Labels, named_columns, typed_condition
from monge_dist.data.tables.cells import is_number, listed
from monge_dist.data.tables.sheet import Sheet
from monge_dist.maps.columns import Columns
from monge_dist.maps.saved import SavedMap
from monge_dist.maps.transport_map import TransportMap
from monge_dist.nn.canonical import refined_inverse
from monge_dist.nn.column_rules import ColumnRules

PartFunction = Callable[[TransportMap, Tensor, Tensor], Tensor]
"""Of an anchor's map, some rows, and those rows' numbers."""


def restore(saved: SavedMap, cost: Cost | None = None) -> TransportMap:
    return (ConditionalMap if saved.description.anchors else TransportMap)(saved, cost)


class ConditionalMap(TransportMap):
    """The `TransportMap` that `fit` returns with a `target_condition`. Its methods also take a `condition`.

    That is one value, or one for each row, or the name of a column of x. A condition of several values is a tuple or
    a dict. Without one, the source's own condition columns are looked for in x. `conditions` are those that have a map
    of their own, and `report["conditions"]` has their scores.
    """

    _left: np.ndarray | None = None  # the conditions of the rows still to come, or one for all

    def _restore(self) -> None:
        assert self.description.anchors
        self.anchors, self.rules = self.description.anchors, None
        self.network = nn.ModuleList(TransportMap(part, self.cost) for part in self.saved.parts())
        self.conditions = list(map(self.anchors.label, self.anchors.points))
        means = self.anchors.source_means, self.anchors.target_means
        self.source_means, self.target_means = (
            torch.tensor(own, dtype=torch.float64) if own else None for own in means
        )
        rules = [part.rules for part in self._maps()]
        self.common = _CommonRules.of(rules, self.anchors.target_extent) if all(rules) else None

    def forward(self, x: Any, condition: Any = None) -> Any:  # type: ignore[override]
        """T(x, u): [B, n] → [B, m]."""
        return TransportMap.forward(self._for(x, condition), x)

    def sample(self, x: Any, n: int = 1, seed: int | None = None, variety: float = 1, condition: Any = None) -> Tensor:
        return TransportMap.sample(self._for(x, condition), x, n, seed, variety)

    def mean(self, x: Any, condition: Any = None) -> Any:
        return TransportMap.mean(self._for(x, condition), x)

    def mass(self, x: Any, condition: Any = None) -> Any:
        return TransportMap.mass(self._for(x, condition), x)

    def inverse(self, y: Any, condition: Any = None) -> Any:
        return TransportMap.inverse(self._for(y, condition, self.anchors.names), y)

    def interpolate(self, x: Any, t: float, condition: Any = None) -> Any:
        return TransportMap.interpolate(self._for(x, condition), x, t)

    def potential(self, y: Any, condition: Any = None) -> Any:
        """At one of the `conditions` alone."""
        return TransportMap.potential(self._for(y, condition, self.anchors.names), y)

    def is_far(self, x: Any, condition: Any = None) -> Any:
        """Whether a row lies far outside the source at every condition, or its `condition` far outside theirs."""
        if not self.knows_extent:
            return TransportMap.is_far(self, x)

        def at_all(rows: Tensor) -> Tensor:
            return reduce(torch.logical_and, (part.rules.is_far(rows) for part in self._maps()))

        far, names = self._on_rows(at_all, x, self.source_columns, Columns(1, ["is_far"])), self.anchors.source_names
        sheet = self.source_columns.sheet(x) if names or condition is not None else None
        if not _row_count(x) or (condition is None and not (sheet and names and sheet.has(names))):
            return far
        given = self.anchors.is_far(_for_each_row(self._encoded(condition, sheet, names), x))
        if isinstance(far, Tensor):
            return far | torch.from_numpy(given).to(far.device)
        return far | (bool(given[0]) if len(given) == 1 else given)

    def plot(self, source: Any = None, target: Any = None, condition: Any = None) -> Any:
        """At one `condition`. Without arguments, the report's figure, or else the last of the `conditions`."""
        if source is None and condition is None:
            return TransportMap.plot(self.at(self.anchors.points[-1]))
        view = self._for(source, condition) if source is not None else self
        if view._left is None or len(np.unique(view._left, axis=0)) > 1:
            raise MongeError("a picture is of one condition; call plot(source, target, condition) on its rows")
        return TransportMap.plot(self.at(view._left[:1]), source, target)

    def at(self, conditions: Any) -> Self:
        view = copy(self)
        view._left = np.atleast_2d(conditions)
        return view

    def given(self, condition: Any, sheet: Sheet | None = None, names: list[str] | None = None) -> Self:
        """The same module with its `condition` set. If that has a value for each row, calls take the rows in turn."""
        conditions = self._encoded(condition, sheet, names or self.anchors.source_names)
        if (is_far := self.anchors.is_far(conditions)).any():
            first, others = self.anchors.label(conditions[is_far][0]), len(np.unique(conditions[is_far], axis=0)) - 1
            which = f"{first} lies" if not others else f"{first} and {others:,} other conditions lie"
            warnings.warn(
                f"{which} far outside those that the map was fitted to, so its output is a guess", stacklevel=2
            )
        return self.at(conditions)

    @property
    def knows_extent(self) -> bool:
        return all(part.knows_extent for part in self._maps())

    def inverse_function(self) -> Callable[[Tensor], Tensor]:
        backwards = {part: part.inverse_function() for part in self._maps()}

        def inverse(y: Tensor) -> Tensor:
            weights, flat = self._next_weights(y), y.reshape(-1, y.shape[-1])
            learned = partial(self._mixed, lambda part, rows, _: backwards[part](rows), weights, is_onward=False)
            if (weights == 1).any(dim=1).all():
                return learned(flat).reshape(*y.shape[:-1], self.description.source_dim)
            onward = partial(self._mixed, lambda part, rows, _: part._map(rows), weights)
            return refined_inverse(onward, learned, flat).reshape(*y.shape[:-1], self.description.source_dim)

        return inverse

    def potential_function(self) -> Callable[[Tensor], Tensor]:
        potentials = {part: part.potential_function() for part in self._maps()}

        def potential(y: Tensor) -> Tensor:
            if not ((weights := self._next_weights(y)) == 1).any(dim=1).all():
                raise MongeError(f"this map has a potential only at {listed(self.conditions)}")
            return self._summed(
                lambda part, rows, _: potentials[part](rows), weights, y.reshape(-1, y.shape[-1])
            ).reshape(y.shape[:-1])

        return potential

    def _geodesics(self) -> Any:
        return self.network[0]._geodesics()

    def as_saved(self) -> SavedMap:
        joined = SavedMap.joined_weights([part.as_saved().weights for part in self._maps()])
        return replace(self.saved, weights=joined)

    def _maps(self) -> Iterator[Any]:
        return iter(self.network)

    def _encoded(self, condition: Any, sheet: Sheet | None, own_columns: list[str] | None) -> np.ndarray:
        """Without a `condition`, from the `own_columns` of the sheet."""
        names, categories = self.anchors.names, self.anchors.categories
        if condition is None:
            if not (sheet and own_columns and sheet.has(own_columns)):
                raise MongeError(f"this map needs a condition: {listed(names)}, as in {self.conditions[0]}")
            return Labels.of_sheet(sheet, sheet.find(own_columns)).encoded(names, categories)
        is_named = sheet and named_columns(condition, sheet) and not self._are_values(condition)
        labels = Labels.of(
            condition if is_named else typed_condition(condition, names), (is_named and sheet) or None, "the condition"
        )
        return labels.encoded(names, categories)

    def _are_values(self, words: Any) -> bool:
        """A number or a category is one, even where a column has it for its name."""
        known = {text.casefold() for own in self.anchors.categories for text in own or ()}
        words = words.split(",") if isinstance(words, str) and words.casefold() not in known else np.atleast_1d(words)
        return all(is_number(word.strip()) or word.strip().casefold() in known for word in words)

    def _for(self, points: Any, condition: Any, names: list[str] | None = None) -> Self:
        if condition is None and self._left is not None:
            return self
        if not _row_count(points):
            return self.at(self.anchors.points[0])
        view = self.given(condition, self.source_columns.sheet(points), names)
        assert view._left is not None
        return self.at(_for_each_row(view._left, points))

    def _next_weights(self, points: Any) -> Tensor:
        """[rows, anchors]"""
        if self._left is None:
            raise MongeError("this map needs a condition; T.given(condition) sets one")
        if isinstance(points, Captions):
            raise MongeError("a conditional map reads pooled embeddings")
        rows = points.shape[:-1].numel()
        if len(own := self._left) > 1:
            own, self._left = own[: len(points)].repeat(rows // max(1, len(points)), axis=0), own[len(points) :]
        return torch.from_numpy(self.anchors.weights(own)).to(points).expand(rows, -1)

    def _summed(self, function: PartFunction, weights: Tensor, x: Tensor, means: Tensor | None = None) -> Tensor:
        total, centres = None, None if means is None else means.to(x.device)
        for number in weights.any(dim=0).nonzero()[:, 0].tolist() or [0]:
            rows, part = weights[:, number].nonzero()[:, 0], self.network[number]
            own = x[rows]
            if centres is not None and own.shape[1:] == centres.shape[1:]:
                own = own + (centres[number] - weights[rows].double() @ centres).to(x)
            found = function(part, own, rows)
            total = found.new_zeros(len(x), *found.shape[1:]) if total is None else total
            total = total.index_add(0, rows, found * weights[rows, number].view(-1, *[1] * (found.dim() - 1)))
        assert total is not None
        return total

    def _mixed(self, function: PartFunction, weights: Tensor, x: Tensor, is_onward: bool = True) -> Tensor:
        found = self._summed(function, weights, x, self.source_means if is_onward else self.target_means)
        if not self.description.on_sphere:
            return found
        norms = torch.stack(
            [(part.network.target if is_onward else part.network.source).norm[0] for part in self._maps()]
        )
        return functional.normalize(found, dim=-1) * (weights @ norms.to(weights)).view(-1, *[1] * (found.dim() - 1))

    def _output(self, function: PartFunction, points: Tensor, is_snapped: bool = True) -> Tensor:
        weights, x = self._next_weights(points), points.reshape(-1, points.shape[-1])
        found = self._mixed(function, weights, x)
        if self.common and not (weights == 1).any(dim=1).all():
            bounds, discrete, is_whole = (tensor.to(x.device) for tensor in self.common)
            found = found.clamp(*bounds.to(found))
            if is_snapped and len(discrete):
                nearest = self._summed(function, functional.one_hot(weights.argmax(dim=1), weights.shape[1]).to(x), x)
                snapped = found[..., discrete].round().where(is_whole, nearest[..., discrete])
                found = found.index_copy(-1, discrete, snapped)
        return found.reshape(*points.shape[:-1], *found.shape[1:])

    def _map(self, x: Any) -> Tensor:
        return self._output(lambda part, rows, _: part._map(rows), x)

    def _mean(self, x: Any) -> Tensor:
        return self._output(lambda part, rows, _: part._mean(rows), x, is_snapped=not self.epsilon)

    def _sample(self, x: Any, keys: np.ndarray, variety: float) -> Tensor:
        """Each anchor draws with the same noise, so the sum has a spread between theirs."""
        return self._output(lambda part, rows, numbers: part._sample(rows, keys[numbers.cpu().numpy()], variety), x)

    def _log_mass(self, x: Tensor) -> Tensor:
        """The masses are mixed, and not their logarithms, so that they still average 1."""
        weights, flat = self._next_weights(x), x.reshape(-1, x.shape[-1])
        masses = self._summed(lambda part, rows, _: part._log_mass(rows).exp(), weights, flat, self.source_means)
        return masses.clamp(min=torch.finfo(masses.dtype).tiny).log().reshape(x.shape[:-1])


class _CommonRules(NamedTuple):
    """Those of the anchors' column rules that also hold between them."""

    bounds: Tensor
    discrete: Tensor  # the columns that are so at every anchor
    is_whole: Tensor  # of each of those

    @staticmethod
    def of(rules: Sequence[ColumnRules], extent: list[list[float]] | None) -> "_CommonRules":
        spans = [own.bounds.cpu().double() for own in rules]
        low, high = torch.stack([*spans, *([torch.tensor(extent, dtype=torch.float64)] if extent else [])]).unbind(1)
        discrete = sorted(set.intersection(*({*own.whole.tolist(), *own.leveled.tolist()} for own in rules)))
        columns, whole = torch.tensor(discrete, dtype=torch.long), torch.cat([own.whole.cpu() for own in rules])
        return _CommonRules(torch.stack([low.amin(dim=0), high.amax(dim=0)]), columns, torch.isin(columns, whole))


def _row_count(points: Any) -> int:
    return points.shape[0] if getattr(points, "shape", ()) else len(points) if hasattr(points, "__len__") else 1


def _for_each_row(conditions: np.ndarray, points: Any) -> np.ndarray:
    if len(conditions) not in (1, rows := _row_count(points)):
        raise MongeError(f"there are {len(conditions):,} conditions for {rows:,} rows; give one, or one for each row")
    return conditions
