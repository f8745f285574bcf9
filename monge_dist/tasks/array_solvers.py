"""The two ways to set up a map between arrays: in canonical coordinates, or in the data's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import VectorRecipe
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.core.costs import NamedCost, quadratic
from monge_dist.core.gaussian import CanonicalCoordinates, Gaussian, as_divisor, oracle_shrink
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
from monge_dist.networks.canonical import TwoWayMap, scale_groups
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


class Solver(ABC):
    description: MapDescription
    networks: dict[str, nn.Module]
    cost_unit = 1.0  # of a game's cost, in the user's

    @abstractmethod
    def encode(self, values: Tensor, is_source: bool) -> Tensor:
        """Rows as the streams hold them."""

    @abstractmethod
    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]: ...

    @abstractmethod
    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game | None:
        """The map and the potential of `networks`, on encoded rows, if the objective has a potential for the cost."""

    def error_terms(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return game.error_terms() if (game := self.game(networks, x, y)) else ()


class CanonicalSolver(Solver):
    """On the sphere, the cosine cost is the quadratic one between unit vectors."""

    def __init__(self, recipe: VectorRecipe, description: MapDescription, source: Side, target: Side) -> None:
        moments = [side.moments for side in (source, target)]
        if recipe.start.kind == "none" and recipe.map.kind in MONOTONE_KINDS:
            moments = [replace(side, covariance=side.shrunk(1)) for side in moments]
        self.coordinates = CanonicalCoordinates.of(moments[0], moments[1], _shrink(recipe, source, target))
        canonical = Canonical(rank=len(self.coordinates.scales), groups=scale_groups(self.coordinates.scales))
        self.recipe, self.cost_unit = recipe, self.coordinates.cost_unit
        self.description = description.model_copy(update={"canonical": canonical})
        self.transport = build_canonical_map(self.description)
        self.transport.match(self.coordinates)
        self.transport.source.mean.copy_(source.moments.mean)
        self.transport.target.mean.copy_(target.moments.mean)
        self.transport.target.norm.fill_(target.norm)
        self.networks = {"map": self.transport}

    def encode(self, values: Tensor, is_source: bool) -> Tensor:
        return self.transport.encode(values, is_source)


class TwoWaySolver(CanonicalSolver):
    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]:
        assert isinstance(self.transport, TwoWayMap)
        return two_way_phases(self.transport, streams, self.recipe)

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game:
        transport = networks["map"]
        assert isinstance(transport, TwoWayMap)
        return Game(quadratic, lambda w: -transport.back(w), x, transport.move(x), y)


class SaddleSolver(Solver):
    def __init__(
        self, recipe: VectorRecipe, description: MapDescription, source: Side, target: Side, cost: NamedCost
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
        self.networks = {"map": self.transport, "potential": self.potential}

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

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game | None:
        if self.recipe.objective == "wasserstein_gan":
            return None
        with torch.no_grad():
            mapped = self.cost.view(networks["map"](x))
        return Game(self.cost.function, networks["potential"], x, mapped, y, self.cost.view)


def _shrink(recipe: VectorRecipe, source: Side, target: Side) -> float:
    return recipe.start.shrink or max(oracle_shrink(source.moments), oracle_shrink(target.moments))


def _standard_moments(moments: Gaussian, units: Units) -> Gaussian:
    divisor = as_divisor(units.spread)
    return replace(moments, mean=0 * moments.mean, covariance=moments.covariance / divisor.outer(divisor))
