"""What true pairs would give: the stochastic solver, trained from its closed-form start on the kept pairs alone."""

from typing import Any

import torch

from monge_dist import Validator
from monge_dist.apps.text_to_image.training import embedding_solver, problem_of
from monge_dist.config.loading import load_recipe
from monge_dist.config.paths import shipped_folder
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.config.specs import TrainSpec
from monge_dist.core.protocols import Task
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import BatchShare
from monge_dist.training.aside import train_aside

_BATCH = 256
_MOST_EPOCHS = 12  # beyond them it learns the pairs by heart


def train_paired_prior(recipe: TextToImageRecipe, shards: ShardSet, device: torch.device) -> Any:
    """A stochastic run lends it its own networks, and any other those of the recipe `prior`."""
    shipped = str(shipped_folder("launch") / "prior.toml")  # by its bare name, a file in the working folder would win
    own: Any = recipe if recipe.objective == "entropic" else load_recipe(shipped, ["data.shards=unused"])
    steps = min(recipe.evaluate.prior_steps, 20 + _MOST_EPOCHS * shards.manifest.kept_pairs // _BATCH)
    changes = {"pair_share": 1, "bank": 16, "data": own.data.model_copy(update={"pairs": None})}
    own = own.model_copy(update=changes | {"train": TrainSpec(steps=steps, batch=_BATCH, schedule="linear")})

    def build(share: BatchShare) -> Task:
        problem = problem_of(own, shards)
        return embedding_solver(own, problem).task(_KeepsTheLast(problem), share, device)

    return train_aside(build, own, device)


class _KeepsTheLast(Validator):
    validate = None  # type: ignore[assignment]
