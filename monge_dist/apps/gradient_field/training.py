"""A network fitted to the gradient of F = x₁⁴ + x₁²/2 + x₁x₂/2 + 3x₂²/2 − x₂³/3 on the unit square."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist import Diagnosis, Phase, Problem, Solver, Stream, Validation, Validator
from monge_dist.config.recipe import Recipe

GRID_SIDE = 100
_POINTS = 2**17
_LEEWAY_DECIBELS = 1


def true_gradient(x: Tensor) -> Tensor:
    a, b = x.unbind(-1)
    return torch.stack([4 * a**3 + a + b / 2, a / 2 + 3 * b - b**2], dim=-1)


def squared_error(network: nn.Module, x: Tensor) -> Tensor:
    return (network(x) - true_gradient(x)).square().sum(dim=-1)


@torch.no_grad()
def grid_errors(network: nn.Module) -> Tensor:
    """Squared, [x₁, x₂], on a grid that takes in the square's edges."""
    axis = torch.linspace(0, 1, GRID_SIDE, device=next(network.parameters()).device)
    return squared_error(network, torch.cartesian_prod(axis, axis)).view(GRID_SIDE, GRID_SIDE).cpu()


def decibels(network: nn.Module) -> float:
    return 10 * float(grid_errors(network).mean().log10())


class FieldRegression(Solver):
    application, stream_names = "gradient_field", ("points",)

    def build(self) -> dict[str, Any]:
        transport = self.new_map()
        for units, moments in zip((transport.source, transport.target), self.problem.moments, strict=True):
            units.match(moments)
            units.spread.fill_(moments.spread)  # one scale for both columns, or the map would be no gradient
        return {"map": transport}

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        return [
            Phase.of("map", self.settings.map, [source], lambda x: {"loss": squared_error(self.networks["map"], x)})
        ]


class FieldValidator(Validator):
    watched_rows = 4096

    def validate(self, networks: nn.ModuleDict) -> Validation:
        error = squared_error(networks["map"], self.watched[0]).mean()
        return Validation.of_error(10 * float(error.log10()), _LEEWAY_DECIBELS)

    def scores(self) -> dict[str, Any]:
        return {"scores": lambda network: {"error_db": decibels(network)}}

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        return Diagnosis({"error_db": decibels(networks["map"])}, [])


def open_inputs(*_: object) -> SimpleNamespace:
    return SimpleNamespace(fingerprint="gradient field")


def assemble(recipe: Recipe, _: object) -> tuple[Solver, Validator]:
    x = torch.rand(_POINTS, 2, generator=torch.Generator().manual_seed(recipe.train.seed))
    problem = Problem(x, true_gradient(x), held_out=0, seed=recipe.train.seed)
    return FieldRegression(problem, recipe), FieldValidator(problem)
