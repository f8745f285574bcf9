"""The problem, the solver and the validator of a text-to-image run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monge_dist import (
    Cost,
    Diagnosis,
    EntropicSolver,
    Pairs,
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

_USUAL_TEMPERATURE = 0.01  # of OpenAI's and open_clip's published models
_FEW_ROWS = 100
_MANY_CAPTIONS, _MOST_NOISE = 10_000, 0.8
_BUILT_IN = TextToImageRecipe.MAP_KINDS
_LEAST_ROWS, _ROWS_PER_DIM = 100, 10


class _OnEmbeddings(Solver):
    def blur(self, is_source: bool, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """The same in every direction, since most of CLIP's have little variance of their own."""
        size = self.noise[not is_source] * self.problem.moments[not is_source].spread
        return lambda values, noise: values.add(noise, alpha=size)


class PriorSolver(_OnEmbeddings, EntropicSolver):
    def adapt(self) -> None:
        """The fewer the captions, the further a new one lies from them all, and the more noise they need."""
        super().adapt()
        growth = max(1, _MANY_CAPTIONS / self.problem.source.stored_rows()) ** 0.6
        stated = self.settings.data.noise
        self.noise = max(stated, min(stated * growth, _MOST_NOISE)), self.noise[1]


class EmbeddingSolver(_OnEmbeddings, SaddleSolver):
    """The plain scheme. On the sphere no map can run away, so f needs no fence, and the costs need no unit."""

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        return not self.settings.reply_penalty

    def adapt(self) -> None:
        pass

    def loss_unit(self) -> float:
        return 1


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
        has_rivals = candidates and set(candidates) != {"network"} and not problem.epsilon
        if competes := is_small and has_rivals and problem.quadratic_unit:
            problem = problem.on(*map(ShardTable, problem.sides))
        super().__init__(problem, candidates if competes else [], column_rules=False)

    def scores(self) -> dict[str, Any]:
        return held_out_scores(self.recipe, self.captions, self.device)

    def _diagnosis(self, *arguments: Any) -> Diagnosis:
        try:
            return super()._diagnosis(*arguments)
        except Exception as error:  # the trained map is worth more than its estimate
            return Diagnosis({}, [f"The error estimate failed: {describe(error)}"])


def embedding_problem(shards: Any, cost: Any = "cosine", tokens: bool = False, **options: Any) -> Problem:
    texts, images = ShardDistribution(shards, "text", tokens=tokens), ShardDistribution(shards, "image")
    return Problem(texts, images, Cost.of(cost).between_directions(), **options)


def problem_of(recipe: TextToImageRecipe, shards: Any) -> Problem:
    options: dict[str, Any] = {"seed": recipe.train.seed, "epsilon": recipe.epsilon}
    tokens = recipe.map.kind == "transformer"
    if recipe.objective == "entropic":
        options["epsilon"] = recipe.epsilon or _epsilon_for(shards.manifest)
        options["pairs"] = Pairs.of_shards(ShardDistribution(shards, "text", tokens=tokens), recipe.data.pairs)
    return embedding_problem(shards, recipe.cost, tokens, **options)


def _epsilon_for(manifest: Any) -> float:
    """CLIP's temperature; and more for a small set, which has few images near any caption."""
    rows = manifest.parts["image"].rows or 1
    return float(f"{(manifest.temperature or _USUAL_TEMPERATURE) * (1 + (_FEW_ROWS / rows) ** 0.5):.2g}")


def embedding_solver(recipe: TextToImageRecipe, problem: Problem, trained_on: Problem | None = None) -> Solver:
    """`trained_on` is the `problem` less the rows that a contest holds out."""
    shrink = recipe.start.shrink or max(side.embedding_shrink for side in problem.moments)
    settings = recipe.model_copy(update={"start": recipe.start.model_copy(update={"shrink": shrink})})
    solver = {"saddle": EmbeddingSolver, "entropic": PriorSolver}.get(recipe.objective) or solver_for(recipe.objective)
    return solver(trained_on or problem, settings, (recipe.data.noise, recipe.data.target_noise))


def assemble(recipe: TextToImageRecipe, shards: Any) -> tuple[Solver, Validator]:
    validator = EmbeddingValidator(problem := problem_of(recipe, shards), recipe)
    return embedding_solver(recipe, problem, validator.problem), validator
