"""A monotone gradient network as the map between arrays, under the quadratic cost."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import VectorRecipe
from monge_dist.core.costs import quadratic
from monge_dist.core.mixture import Mixture
from monge_dist.core.protocols import Phase, Stream
from monge_dist.evaluation.duality import Game
from monge_dist.networks.building import MapDescription, vector_network
from monge_dist.networks.canonical import MonotoneMap
from monge_dist.networks.monotone import MonotoneNetwork
from monge_dist.networks.standard import StandardPotential
from monge_dist.objectives.likelihood import likelihood_phases, surprise
from monge_dist.objectives.saddle import reply_penalty, saddle_phases
from monge_dist.tasks.array_solvers import CanonicalSolver, Side


def _network(transport: nn.Module) -> MonotoneNetwork:
    assert isinstance(transport, MonotoneMap)
    return transport.network


class MonotoneSaddleSolver(CanonicalSolver):
    def __init__(self, recipe: VectorRecipe, description: MapDescription, source: Side, target: Side) -> None:
        super().__init__(recipe, description, source, target)
        rank = len(self.coordinates.scales)
        self.potential = StandardPotential(vector_network(recipe.potential, rank, 1), rank, on_sphere=False)
        self.potential.gain.fill_(rank**0.5)
        self.potential.reach.fill_(1.2 * self.encode(target.sample, False).norm(dim=1).max() + 1)
        self.networks["potential"] = self.potential

    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]:
        penalty, unit = reply_penalty(self.potential, quadratic, self.recipe.reply_penalty), float(self.potential.gain)
        return saddle_phases(_network(self.transport), self.potential, quadratic, streams, self.recipe, unit, penalty)

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Game:
        with torch.no_grad():
            return Game(quadratic, networks["potential"], x, _network(networks["map"])(x), y)


class LikelihoodSolver(CanonicalSolver):
    """The target's rows serve only to fit its density."""

    def __init__(self, recipe: VectorRecipe, description: MapDescription, source: Side, target: Side) -> None:
        super().__init__(recipe, description, source, target)
        if recipe.components == 1:  # from the moments of all rows, not from a sample
            encoder = self.coordinates.encode_target
            covariance = encoder.T @ target.moments.covariance @ encoder
            self.density = Mixture.centred_gaussian(covariance)
        else:
            self.density = Mixture.fit(self.encode(target.sample, False), recipe.components)

    def phases(self, streams: tuple[Stream, Stream]) -> Sequence[Phase]:
        return likelihood_phases(_network(self.transport), self.density, streams[0], self.recipe)

    def game(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> None:
        return None

    @torch.no_grad()
    def error_terms(self, networks: nn.ModuleDict, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return [surprise(_network(networks["map"]), self.density, x)]
