"""A recipe for each task."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from monge_dist.config.specs import (
    ArrayDataSpec,
    CheckpointSpec,
    CostSpec,
    DecoderSpec,
    EngineSpec,
    LogSpec,
    NetworkSpec,
    OptimizerSpec,
    ShardDataSpec,
    Spec,
    StartSpec,
    TrainSpec,
)


class Recipe(Spec):
    """What every task's recipe holds."""

    SAFE_CHANGES: ClassVar[tuple[str, ...]] = ("train.steps", "train.accumulate", "checkpoint.", "log.", "engine.")
    """Keys that may differ when a run resumes."""

    task: str
    """`text_to_image` or `arrays`."""
    map: NetworkSpec = NetworkSpec()
    potential: NetworkSpec = NetworkSpec()
    start: StartSpec = StartSpec()
    train: TrainSpec = TrainSpec()
    optimizer: OptimizerSpec = OptimizerSpec()
    engine: EngineSpec = EngineSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    log: LogSpec = LogSpec()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.potential.kind == "transformer":
            raise ValueError("potential.kind cannot be transformer: the potential reads one vector")
        if self.engine.zero_stage and self.engine.kind != "deepspeed":
            raise ValueError(f"engine.zero_stage={self.engine.zero_stage} needs engine.kind=deepspeed")
        if self.engine.zero_stage and self.optimizer.kind == "soap":
            raise ValueError("optimizer.kind=soap needs engine.zero_stage=0, or choose optimizer.kind=adamw")
        return self

    def check_ranks(self, ranks: int) -> str | None:
        """What keeps this recipe from running on so many ranks, if anything does."""
        if ranks > 1 and self.engine.kind == "single":
            return f"engine.kind=single cannot run on {ranks} ranks; choose ddp or deepspeed"
        if self.train.batch < ranks * self.train.accumulate:
            return (
                f"train.batch={self.train.batch} is less than {ranks} ranks × train.accumulate={self.train.accumulate}"
            )
        return None


class TextToImageRecipe(Recipe):
    # The shards may move: their content is compared instead.
    SAFE_CHANGES = (*Recipe.SAFE_CHANGES, "data.shards", "decoder.")

    task: Literal["text_to_image"]
    data: ShardDataSpec
    decoder: DecoderSpec = DecoderSpec()


class ArraysRecipe(Recipe):
    SAFE_CHANGES = (*Recipe.SAFE_CHANGES, "data.source", "data.target")

    task: Literal["arrays"]
    objective: Literal["saddle", "two_way", "wasserstein_gan"] = "saddle"
    """`two_way` learns the map and its inverse as gradients, from the `map` table alone. The GAN ignores the cost."""
    reply_penalty: float = Field(3, ge=0)
    """For `saddle`: weight of a term in the potential's loss that makes up for the map's lag. 0 is the plain scheme."""
    data: ArrayDataSpec
    cost: CostSpec = CostSpec()

    @model_validator(mode="after")
    def _objective_fits(self) -> Self:
        if self.map.kind == "transformer":
            raise ValueError("map.kind=transformer reads token encodings; use a text-to-image recipe")
        if self.objective == "two_way" and self.cost.name not in ("quadratic", "cosine"):
            raise ValueError(f"objective=two_way needs the quadratic or the cosine cost, not {self.cost.name}")
        return self


RECIPE_TYPES: dict[str, type[Recipe]] = {"text_to_image": TextToImageRecipe, "arrays": ArraysRecipe}
