"""A recipe's problem, solver and validator."""

from typing import Any, get_args

from monge_dist import Distribution, MongeError, NoSolver, Problem, SelectingValidator, Solver, Validator, solver_for
from monge_dist.config.recipe import ArraysRecipe, VectorRecipe
from monge_dist.config.specs import MONOTONE_KINDS, VECTOR_KINDS, Candidate


def open_problem(recipe: ArraysRecipe, *sides: tuple[Any, Any], pairs: Any = None) -> Problem:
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
    if pairs is None and (data.source_pairs or data.target_pairs):
        if not (data.source_pairs and data.target_pairs):
            raise MongeError("data.source_pairs and data.target_pairs go together")
        pairs = data.source_pairs, data.target_pairs
    return Problem(
        opened[0],
        opened[1],
        recipe.cost,
        epsilon=recipe.epsilon,
        pairs=pairs,
        held_out=data.held_out,
        seed=recipe.train.seed,
    )


def solver_of(recipe: VectorRecipe, problem: Problem) -> Solver:
    return solver_for(recipe.objective, recipe.map.kind)(problem, recipe, noise=(recipe.data.noise,) * 2)


def assemble(recipe: ArraysRecipe, problem: Problem) -> tuple[Solver, Validator]:
    is_usual = recipe.objective in ("saddle", "two_way", "entropic")
    candidates = recipe.candidates or (
        get_args(Candidate) if is_usual and recipe.map.kind in VECTOR_KINDS else ["network"]
    )
    # Rules would spoil a monotone network's guarantee, and have no part in another objective.
    has_rules = recipe.column_rules and is_usual and recipe.map.kind not in (*MONOTONE_KINDS, "transformer")
    validator = SelectingValidator(problem, candidates, has_rules)
    # Where only a shift and one scale compete, the network's start is the one linear map.
    is_wanted = recipe.train.patience or validator.problem.quadratic_unit is None
    if validator.has_fallback and not ("network" in candidates and is_wanted):
        return NoSolver(validator.problem, recipe), validator
    if "network" not in candidates:
        raise MongeError(f"none of candidates={','.join(candidates)} suits this cost and these data; add network")
    return solver_of(recipe, validator.problem), validator
