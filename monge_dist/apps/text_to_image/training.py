"""The problem, the solver and the validator of a text-to-image run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monge_dist import (
    Cost,
    Diagnosis,
    Problem,
    SaddleSolver,
    SelectingValidator,
    ShardDistribution,
    ShardTable,
    Solver,
    Validator,
    solver_for,
)
from monge_dist.apps.text_to_image.scores import held_out_scores
from monge_dist.config.errors import describe
from monge_dist.config.recipe import TextToImageRecipe

_BUILT_IN = TextToImageRecipe.MAP_KINDS
_LEAST_ROWS, _ROWS_PER_DIM = 100, 10


class EmbeddingSolver(SaddleSolver):
    """The plain scheme. On the sphere no map can run away, so f needs no fence, and the costs need no unit."""

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        return not self.settings.reply_penalty

    def adapt(self) -> None:
        pass

    def loss_unit(self) -> float:
        return 1

    def blur(self, is_source: bool, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """The same in every direction, since most of CLIP's have little variance of their own."""
        size = self.noise[not is_source] * self.problem.moments[not is_source].spread
        return lambda values, noise: values.add(noise, alpha=size)


class EmbeddingValidator(SelectingValidator):
    """It chooses on training rows, since the held-out pairs are only ever scored.

    On a small set, a tenth of those is kept from the network, which then has to beat the closed forms there.
    """

    watched_rows, chooses_by_mismatch, refuses_mismatch = 2000, True, False
    trusts_potential = False  # the plain scheme leaves f rough, even where T is good

    def __init__(self, problem: Problem, recipe: TextToImageRecipe) -> None:
        self.recipe, self.captions = recipe, problem.source
        candidates = recipe.candidates or (["linear"] if recipe.map.kind in _BUILT_IN else [])
        is_small = _LEAST_ROWS <= problem.effective_rows < _ROWS_PER_DIM * problem.target.dim
        if competes := is_small and problem.quadratic_unit and set(candidates) != {"network"} and candidates:
            problem = problem.on(*map(ShardTable, problem.sides))
        super().__init__(problem, candidates if competes else [], column_rules=False)

    def scores(self) -> dict[str, Any]:
        return held_out_scores(self.recipe, self.captions, self.device)

    def _diagnosis(self, *arguments: Any) -> Diagnosis:
        try:
            return super()._diagnosis(*arguments)
        except Exception as error:  # the trained map is worth more than its estimate
            return Diagnosis({}, [f"The error estimate failed: {describe(error)}"])


def embedding_problem(shards: Any, cost: Any = "cosine", tokens: bool = False, seed: int = 0) -> Problem:
    texts, images = ShardDistribution(shards, "text", tokens=tokens), ShardDistribution(shards, "image")
    return Problem(texts, images, Cost.of(cost).between_directions(), seed=seed)


def assemble(recipe: TextToImageRecipe, shards: Any) -> tuple[Solver, Validator]:
    problem = embedding_problem(shards, recipe.cost, recipe.map.kind == "transformer", recipe.train.seed)
    validator = EmbeddingValidator(problem, recipe)
    shrink = recipe.start.shrink or max(side.embedding_shrink for side in problem.moments)
    settings = recipe.model_copy(update={"start": recipe.start.model_copy(update={"shrink": shrink})})
    solver = EmbeddingSolver if recipe.objective == "saddle" else solver_for(recipe.objective)
    return solver(validator.problem, settings, (recipe.data.noise, recipe.data.target_noise)), validator
