"""The problem, the solvers and the validator of a population run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist import Cost, Diagnosis, Phase, Problem, SaddleSolver, Solver, SolverSettings, Stream, Validator
from monge_dist.apps.population.inputs import Globe
from monge_dist.config.recipe import PopulationRecipe

_LAND_PULL = 0.5  # at 1 it would cancel the c-transform's pull, and no point could cross a sea
_CLOSE_ENOUGH = 0.005  # radians; nearer than this to its goal, the map's loss is quadratic
_PIECE_ENTRIES = 2**18  # stays in a CPU's cache


class GlobeSolver(SaddleSolver):
    """The plain scheme, from the identity."""

    application = "population"

    def __init__(self, problem: Problem, recipe: PopulationRecipe, globe: Globe) -> None:
        self.land, self.damping, self.blur_radians = globe.land, recipe.damping, math.radians(recipe.data.blur)
        super().__init__(problem, SolverSettings(map=recipe.map, potential=recipe.potential, reply_penalty=0))

    def build(self) -> dict[str, Any]:
        return {"map": self.new_map(shape=self.land.mask.shape), "potential": self.new_potential()}

    def adapt(self) -> None:
        self.networks["map"].land_bits.copy_(torch.from_numpy(np.packbits(self.land.mask)))

    def blur(self, is_source: bool, device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
        return (lambda x, noise: functional.normalize(x + self.blur_radians * noise)) if is_source else None

    def dual_pair(self, *_: Any) -> None:
        return None


class SearchSolver(GlobeSolver):
    """The inner minimum is solved by search, since gradient steps cannot carry T(x) across an ocean.

    f climbs the dual with its c-transform over all the land's points, and T is fitted to the points that attain it.
    """

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        transport, potential, inland = self.networks["map"], self.networks["potential"], self.land.inland().inland()
        shore = (
            inland if inland.mask.mean() > 0.9 * self.land.mask.mean() else self.land
        )  # a coarse grid has no cells to spare
        distance = Cost.of("geodesic", damping=math.cos(_CLOSE_ENOUGH))
        self.candidates = self.problem.target.sample(2**31)

        def map_loss(x: Tensor) -> dict[str, Tensor]:
            """Without the distance to the land, a map between two coasts ends in the sea."""
            mapped = transport(x)
            landed = torch.from_numpy(shore.nearest(mapped.detach().nan_to_num().cpu().numpy())).to(mapped)
            return {"loss": distance(mapped, self.search(x)) + _LAND_PULL * distance(mapped, landed)}

        def potential_loss(x: Tensor, y: Tensor) -> dict[str, Tensor]:
            at_found, at_target = potential(torch.cat([self.search(x), y])).chunk(2)
            return {"loss": at_found - at_target}

        return (
            Phase.of("map", self.settings.map, [source], map_loss),
            Phase.of("potential", self.settings.potential, [source, target], potential_loss),
        )

    @torch.no_grad()
    def search(self, x: Tensor) -> Tensor:
        self.candidates = y = self.candidates.to(x)
        with torch.autocast(x.device.type, enabled=False):
            values = self.networks["potential"](y)
            pieces = x.split(len(x) if x.is_cuda else max(1, _PIECE_ENTRIES // len(values)))
            return y[torch.cat([_argmin((self.damping * p @ y.T).clamp_(-1, 1).acos_().sub_(values)) for p in pieces])]


def _argmin(matrix: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and torch's is not."""
    return matrix.argmin(dim=1) if matrix.is_cuda else torch.from_numpy(matrix.numpy().argmin(axis=1))


class LandValidator(Validator):
    watched_rows, refuses_mismatch = 2000, False

    @property
    def held_out(self) -> Any:
        """Every point of the land has to be trained on."""
        return [side.training_rows(self.watched_rows) for side in self.problem.sides]

    def scores(self) -> dict[str, Any]:
        return {"scores": self.in_sea}

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        found = super().diagnose(networks)
        return Diagnosis(found.values | self.in_sea(networks["map"]), found.notes)

    def why_no_estimate(self, rows: float) -> str:
        return "`evaluate` compares the map with exact transport instead"

    def in_sea(self, transport: Any) -> dict[str, float]:
        return {
            "in_sea_percent": 100 * float(1 - transport.land.contains(transport(self.watched[0]).cpu().numpy()).mean())
        }


def assemble(recipe: PopulationRecipe, globe: Globe) -> tuple[Solver, Validator]:
    land, cost = globe.land.even_points(recipe.data.land_points), Cost.of("geodesic", damping=recipe.damping)
    problem = Problem(globe.people, land, cost, held_out=0, seed=recipe.train.seed)
    return (GlobeSolver if recipe.objective == "saddle" else SearchSolver)(problem, recipe, globe), LandValidator(
        problem
    )
