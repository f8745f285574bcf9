"""The two ways to set up a map between arrays: in canonical coordinates, or in the data's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import ArraysRecipe
from monge_dist.core.costs import NamedCost, quadratic
from monge_dist.core.gaussian import CanonicalCoordinates, Gaussian, oracle_shrink
from monge_dist.core.hardware import default_device
from monge_dist.core.linear_start import LinearStart, cheapest_linear_start
from monge_dist.core.protocols import Phase, Stream
from monge_dist.evaluation.duality import Game
from monge_dist.networks.building import (
    Canonical,
    MapDescription,
    build_canonical_map,
    build_standard_map,
    vector_network,
)
from monge_dist.networks.canonical import scale_groups
from monge_dist.networks.standard import StandardPotential, Units, begin_at, cosine_start
from monge_dist.objectives.saddle import reply_penalty, saddle_phases
from monge_dist.objectives.two_way import two_way_phases
from monge_dist.objectives.wasserstein_gan import wasserstein_gan_phases

_START_ROWS = 4096
_REACH_MARGIN = 1.2


@dataclass(frozen=True)
class Side:
    sample: Tensor  # of the training rows, in random order
    moments: Gaussian  # of the unit vectors, on the sphere
    norm: float


class Solver(Protocol):
    description: MapDescription
    networks: dict[str, nn.Module]
    cost_unit: float  # of a game's cost, in the user's

    def encode(self, values: Tensor, is_source: bool) -> Tensor:
        """Rows as the streams hold them."""

    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]: ...

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game:
        """The map and the potential of `networks`, on encoded rows."""


class TwoWaySolver:
    """On the sphere, the cosine cost is the quadratic one between unit vectors."""

    def __init__(self, recipe: ArraysRecipe, description: MapDescription, source: Side, target: Side) -> None:
        coordinates = CanonicalCoordinates.of(source.moments, target.moments, _shrink(recipe, source, target))
        canonical = Canonical(rank=len(coordinates.scales), groups=scale_groups(coordinates.scales))
        self.recipe, self.cost_unit = recipe, coordinates.cost_unit
        self.description = description.model_copy(update={"canonical": canonical})
        self.transport = build_canonical_map(self.description)
        self.transport.match(coordinates)
        self.transport.source.mean.copy_(source.moments.mean)
        self.transport.target.mean.copy_(target.moments.mean)
        self.transport.target.norm.fill_(target.norm)
        self.networks: dict[str, nn.Module] = {"map": self.transport}

    def encode(self, values: Tensor, is_source: bool) -> Tensor:
        return self.transport.encode(values, is_source)

    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]:
        return two_way_phases(self.transport, streams, self.recipe)

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game:
        onward, back = networks.get_submodule("map.onward"), networks.get_submodule("map.back")
        mapped = x + onward.value_and_step(x)[1]  # type: ignore[operator]
        return Game(quadratic, lambda w: -back(w), x, mapped, y)


class SaddleSolver:
    cost_unit = 1.0

    def __init__(
        self, recipe: ArraysRecipe, description: MapDescription, source: Side, target: Side, cost: NamedCost
    ) -> None:
        self.recipe, self.description, self.cost = recipe, description, cost
        width = description.target_width
        self.transport = build_standard_map(description)
        self.transport.source.match(source.moments, source.norm)
        self.transport.target.match(target.moments, target.norm)
        self.potential = StandardPotential(vector_network(recipe.potential, width, 1), width, cost.on_sphere)
        begin_at(self._start(source, target), self.transport, self.potential, recipe.start.kind == "gaussian")
        farthest = self.transport.target.standardise(target.sample).norm(dim=1).max()
        self.potential.reach.fill_(_REACH_MARGIN * farthest + 1)
        self.networks: dict[str, nn.Module] = {"map": self.transport, "potential": self.potential}

    def _start(self, source: Side, target: Side) -> LinearStart:
        shrink = _shrink(self.recipe, source, target)
        if self.cost.name == "cosine":
            return cosine_start(source.moments, target.moments, shrink)
        x, units = source.sample[:_START_ROWS], self.transport
        z = units.source.standardise(x)

        def standard_cost(z: Tensor, w: Tensor) -> Tensor:
            points = units.source.restore(z.to(x)), units.target.restore(w.to(x))
            return self.cost.function(*(side.to(default_device()) for side in points)).cpu()

        moments = _standard_moments(source.moments, units.source), _standard_moments(target.moments, units.target)
        return cheapest_linear_start(standard_cost, z, *moments, shrink)

    def encode(self, values: Tensor, is_source: bool) -> Tensor:
        return self.cost.view(values)

    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]:
        if self.recipe.objective == "wasserstein_gan":
            return wasserstein_gan_phases(self.transport, self.potential, streams, self.recipe)
        unit = float(self.potential.gain)
        penalty = reply_penalty(self.potential, self.cost.function, self.recipe.reply_penalty)
        return saddle_phases(self.transport, self.potential, self.cost.function, streams, self.recipe, unit, penalty)

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game:
        with torch.no_grad():
            mapped = self.cost.view(networks["map"](x))
        return Game(self.cost.function, networks["potential"], x, mapped, y, self.cost.view)


def _shrink(recipe: ArraysRecipe, source: Side, target: Side) -> float:
    return recipe.start.shrink or max(oracle_shrink(source.moments), oracle_shrink(target.moments))


def _standard_moments(moments: Gaussian, units: Units) -> Gaussian:
    divisor = units.spread.where(units.spread > 0, torch.inf)
    return replace(moments, mean=0 * moments.mean, covariance=moments.covariance / divisor.outer(divisor))
