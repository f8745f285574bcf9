"""A recipe's problem, solver and validator."""

import os
from collections.abc import Mapping
from typing import Any, get_args

from monge_dist import (
    ConditionalSolver,
    ConditionalValidator,
    Distribution,
    MongeError,
    NoSolver,
    Problem,
    SelectingValidator,
    Solver,
    Validator,
    solver_for,
)
from monge_dist.config.recipe import ArraysRecipe, VectorRecipe
from monge_dist.config.row_choice import RowChoice
from monge_dist.config.specs import MONOTONE_KINDS, VECTOR_KINDS, Candidate


def open_problem(recipe: ArraysRecipe, given: Mapping[str, Any] | None = None) -> Problem:
    """`given` are Python objects in the place of the recipe's `data` keys, such as `source_weights`; and `pairs`."""
    data, opened, pairs = recipe.data, [], (given or {}).get("pairs")
    objects = {
        key: value
        for key, value in (given or {}).items()
        if not (value is None or isinstance(value, str | os.PathLike))
    }
    values = dict(data) | objects
    is_one_table = values["source"] is values["target"] or (data.source == data.target and "source" not in objects)
    if is_one_table and data.source_where and not data.target_where:
        values["target_where"] = str(RowChoice.of(data.source_where).opposite())
    for role, other in (("source", "target"), ("target", "source")):
        own = {key: values[f"{role}_{key}"] for key in ("weights", "columns", "condition", "where")}
        their_choice = values[f"{other}_where"]
        own["aside"] = [values[f"{other}_condition"], their_choice and RowChoice.of(their_choice).column]
        own |= {"most_rows": data.most_rows, "representation": data.representation}
        opened.append(
            Distribution.of(values[role], role, **own, tokens=role == "source" and recipe.map.kind == "transformer")
        )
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
        held_out_conditions=data.held_out_conditions,
        unbalanced=recipe.unbalanced,
        held_out=data.held_out,
        seed=recipe.train.seed,
    )


def solver_of(problem: Problem, recipe: VectorRecipe) -> Solver:
    return solver_for(recipe.objective, recipe.map.kind)(problem, recipe, noise=(recipe.data.noise,) * 2)


def assemble(recipe: ArraysRecipe, problem: Problem) -> tuple[Solver, Validator]:
    is_usual = recipe.objective in ("saddle", "two_way", "entropic")
    candidates = recipe.candidates or (
        get_args(Candidate) if is_usual and recipe.map.kind in VECTOR_KINDS else ["network"]
    )
    # Rules would spoil a monotone network's guarantee, and have no part in another objective.
    has_rules = recipe.column_rules and is_usual and recipe.map.kind not in (*MONOTONE_KINDS, "transformer")
    validator = (ConditionalValidator if problem.grouping else SelectingValidator)(problem, candidates, has_rules)
    # Where only a shift and one scale compete, the network's start is the one linear map.
    is_wanted = recipe.train.patience or validator.problem.quadratic_unit is None
    make: Any = NoSolver if validator.has_fallback and not ("network" in candidates and is_wanted) else solver_of
    if make is solver_of and "network" not in candidates:
        raise MongeError(f"none of candidates={','.join(candidates)} suits this cost and these data; add network")
    if isinstance(validator, ConditionalValidator):
        return ConditionalSolver(problem, [part.problem for part in validator.parts], make, recipe), validator
    return make(validator.problem, recipe), validator
