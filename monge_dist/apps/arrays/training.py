"""A recipe's problem, solver and validator."""

from typing import Any

from monge_dist import Distribution, Problem, Solver, Validator, solver_for
from monge_dist.config.recipe import ArraysRecipe, VectorRecipe


def open_problem(recipe: ArraysRecipe, *sides: tuple[Any, Any]) -> Problem:
    """`sides` are each one's data and weights, where they are not the recipe's."""
    data, opened = recipe.data, []
    for role, (given, weights) in zip(("source", "target"), sides or [(None, None)] * 2, strict=True):
        distribution = Distribution.of(
            getattr(data, role) if given is None or isinstance(given, str) else given,
            role,
            getattr(data, f"{role}_weights") if weights is None else weights,
            columns=getattr(data, f"{role}_columns"),
            most_rows=data.most_rows,
            tokens=role == "source" and recipe.map.kind == "transformer",
        )
        opened.append(distribution)
    return Problem(opened[0], opened[1], recipe.cost, held_out=data.held_out, seed=recipe.train.seed)


def solver_of(recipe: VectorRecipe, problem: Problem) -> Solver:
    return solver_for(recipe.objective, recipe.map.kind)(problem, recipe, noise=(recipe.data.noise,) * 2)


def assemble(recipe: ArraysRecipe, problem: Problem) -> tuple[Solver, Validator]:
    return solver_of(recipe, problem), Validator(problem)
