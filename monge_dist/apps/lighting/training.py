"""The solver and the validator of a lighting run."""

from torch import nn

from monge_dist import Problem, Solver, Validation, Validator, sliced_wasserstein
from monge_dist.apps.arrays.training import solver_of
from monge_dist.config.recipe import LightingRecipe


class ColourValidator(Validator):
    """By the distance of the colours. A blown-out sky is an atom, and on atoms the duality gaps mislead."""

    watched_rows = 30_000

    def validate(self, networks: nn.ModuleDict) -> Validation:
        x, y = self.watched
        return Validation.of_error(sliced_wasserstein(networks["map"](x).clamp(0, 1), y, directions=32))


def assemble(recipe: LightingRecipe, problem: Problem) -> tuple[Solver, Validator]:
    return solver_of(problem, recipe), ColourValidator(problem)
