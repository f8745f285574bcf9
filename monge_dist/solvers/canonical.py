"""Solvers for the quadratic cost, which work in canonical coordinates. On the sphere, that cost is the cosine."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.core.costs import quadratic
from monge_dist.core.gaussian import CanonicalCoordinates, oracle_shrink
from monge_dist.core.points import Points, vectors
from monge_dist.core.protocols import RowFunction
from monge_dist.metrics.duality import DualPair
from monge_dist.nn.building import Canonical
from monge_dist.nn.canonical import scale_groups
from monge_dist.solvers.base import Solver
from monge_dist.solvers.saddle import CLOSED_FORM, SaddleSolver


class CanonicalSolver(Solver):
    is_gradient = True

    def build(self) -> dict[str, Any]:
        if not self.problem.cost.is_quadratic:
            raise MongeError(f"{type(self).__name__} needs the quadratic or the cosine cost; set objective=saddle")
        (source, target), start = self.problem.moments, self.settings.start
        if start.kind == "none" and self.settings.map.kind in MONOTONE_KINDS:
            source, target = (replace(side, covariance=side.shrunk(1)) for side in (source, target))
        coordinates = CanonicalCoordinates.of(source, target, self.shrink)
        if frame := self.problem.frame and self.problem.frame():  # conditions share a network, so their axes must agree
            common = CanonicalCoordinates.of(frame[0], frame[1], max(map(oracle_shrink, frame)))
            coordinates = coordinates.turned_to(common, source)
        transport = self.new_map(
            canonical=Canonical(rank=len(coordinates.scales), groups=scale_groups(coordinates.scales))
        )
        transport.match(coordinates)
        self.start = CLOSED_FORM if start.kind == "gaussian" else None
        return {"map": transport}

    def adapt(self) -> None:
        """Shifting a side only shifts the optimal map, so that much need never be learned."""
        transport, problem = self.networks["map"], self.problem
        for units, side, moments in zip(
            (transport.source, transport.target), problem.sides, problem.moments, strict=True
        ):
            units.mean.copy_(moments.mean)
            units.norm.fill_(side.mean_norm() if problem.cost.on_sphere else 1)

    def encoder(self, is_source: bool) -> Any:
        return partial(self.networks["map"].encode, is_source=is_source)

    def canonical_potential(self, networks: nn.ModuleDict) -> Any:
        return None

    @torch.no_grad()
    def dual_pair(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> DualPair | None:
        if (potential := self.canonical_potential(networks)) is None:
            return None
        transport: Any = networks["map"]
        z, w = transport.encode(vectors(x), True), transport.encode(y, False)
        return DualPair(
            quadratic, potential, z, transport.move(z), w, unit=float(transport.cost_unit), other_starts=[z]
        )


class MonotoneSolver(CanonicalSolver, SaddleSolver):
    """The saddle scheme, with a monotone gradient network as T."""

    def build(self) -> dict[str, Any]:
        return super().build() | {"potential": self.new_potential()}

    def adapt(self) -> None:
        super().adapt()
        potential = self.networks["potential"]
        potential.gain.fill_(len(potential.slope) ** 0.5)
        SaddleSolver.adapt(self)

    def players(self, networks: Any) -> tuple[nn.Module, Any, RowFunction]:
        return networks["map"].network, networks["potential"], quadratic

    def canonical_potential(self, networks: nn.ModuleDict) -> Any:
        return networks["potential"]
