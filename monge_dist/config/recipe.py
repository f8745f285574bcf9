"""A recipe for each task."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from monge_dist.config import specs

_STORAGE_KEYS = (
    "data.shards",
    "data.skip_budget",
    "data.cache",
    "data.cache_gb",
)  # shards may move: their content is compared


class Recipe(specs.Networks):
    """What every task's recipe holds."""

    SAFE_CHANGES: ClassVar[tuple[str, ...]] = (
        "train.steps",
        "train.accumulate",
        "train.patience",
        "candidates",
        "checkpoint.",
        "log.",
        "engine.",
        "evaluate.",
    )
    """Keys that may differ when a run resumes."""

    MAP_KINDS: ClassVar[tuple[str, ...]] = specs.VECTOR_KINDS
    POTENTIAL_KINDS: ClassVar[tuple[str, ...]] = specs.VECTOR_KINDS

    task: str
    """`text_to_image`, `arrays`, `gradient_field`, `lighting`, `inpainting` or `population`."""
    train: specs.TrainSpec = specs.TrainSpec()
    optimizer: specs.OptimizerSpec = specs.OptimizerSpec()
    engine: specs.EngineSpec = specs.EngineSpec()
    checkpoint: specs.CheckpointSpec = specs.CheckpointSpec()
    log: specs.LogSpec = specs.LogSpec()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for name, kinds in (("map", self.MAP_KINDS), ("potential", self.POTENTIAL_KINDS)):
            if (kind := getattr(self, name).kind) not in kinds and ":" not in kind:
                raise ValueError(
                    f"{name}.kind={kind} does not suit the task {self.task}; choose from {', '.join(kinds)}"
                )
        if self.engine.zero_stage and self.engine.kind != "deepspeed":
            raise ValueError(f"engine.zero_stage={self.engine.zero_stage} needs engine.kind=deepspeed; or set it to 0")
        if self.engine.zero_stage and self.optimizer.kind == "soap":
            raise ValueError("optimizer.kind=soap needs engine.zero_stage=0, or choose optimizer.kind=adamw")
        return self

    def check_ranks(self, ranks: int, on_gpus: bool) -> str | None:
        """What keeps this recipe from running on so many ranks, if anything does."""
        if self.engine.precision == "fp16" and not on_gpus:
            return "engine.precision=fp16 needs a GPU; choose auto, bf16 or fp32"
        if ranks > 1 and self.engine.kind == "single":
            return f"engine.kind=single cannot run on {ranks} ranks; choose ddp or deepspeed"
        if self.train.batch < ranks * self.train.accumulate:
            return (
                f"train.batch={self.train.batch} is less than {ranks} ranks × train.accumulate={self.train.accumulate}"
            )
        return None


class TransportRecipe(Recipe, specs.SolverSettings):
    """For tasks that come down to two distributions of vectors and a cost."""

    objective: Annotated[Literal["saddle", "two_way", "entropic", "likelihood", "wasserstein_gan"], specs.OR_CODE] = (
        "saddle"
    )
    """The solver. `two_way` learns the map and its inverse as gradients, from the `map` table alone. `entropic` learns
    a map that [draws](stochastic.md). `likelihood` fits a density to the target, and a monotone network to that.
    The GAN ignores the cost. Or yours, as `module:class`."""
    cost: specs.CostSpec = specs.CostSpec()
    epsilon: float | None = Field(None, gt=0)
    """For `entropic`: the weight of the plan's entropy, in the cost's units. For text to image it may stay unset, and
    then follows the CLIP model's temperature."""

    @model_validator(mode="after")
    def _objective_fits(self) -> Self:
        is_monotone = self.map.kind in specs.MONOTONE_KINDS
        if self.epsilon and self.objective != "entropic" and ":" not in self.objective:
            raise ValueError(f"epsilon needs objective=entropic, not {self.objective}; see the recipe `prior`")
        if self.objective == "entropic" and (self.task == "lighting" or (self.task == "arrays" and not self.epsilon)):
            raise ValueError("objective=entropic is for text to image, and for arrays with an epsilon")
        if self.objective == "entropic" and hasattr(type(getattr(self.map.kind, "value", None)), "parameters"):
            raise ValueError(
                "a stochastic map's network has further outputs, for its mixture; "
                "give map= a function that makes it from (inputs, outputs)"
            )
        if self.objective == "two_way" and self.cost.name not in ("quadratic", "cosine") and ":" not in self.cost.name:
            raise ValueError(
                f"objective=two_way needs the quadratic or the cosine cost, not {self.cost.name}; set objective=saddle"
            )
        if is_monotone and (self.cost.name != "quadratic" or self.objective not in ("saddle", "likelihood")):
            raise ValueError(
                f"map.kind={self.map.kind} needs the quadratic cost, and objective saddle or likelihood; "
                "or set map.kind=skip objective=saddle"
            )
        if self.map.kind == "transformer" and self.objective == "two_way":
            raise ValueError("objective=two_way reads pooled embeddings; set map.kind=skip, or objective=saddle")
        if self.objective == "likelihood" and not is_monotone:
            raise ValueError(
                f"objective=likelihood needs the quadratic cost and a map.kind of {', '.join(specs.MONOTONE_KINDS)}"
            )
        return self


class TextToImageRecipe(TransportRecipe):
    SAFE_CHANGES = (*Recipe.SAFE_CHANGES, *_STORAGE_KEYS, "decoder.")
    MAP_KINDS = (*specs.VECTOR_KINDS, "transformer")

    task: Literal["text_to_image"]
    cost: specs.EmbeddingCostSpec = specs.EmbeddingCostSpec()
    reply_penalty: float = Field(0, ge=0)
    """As for `arrays`. Above 0, the run takes the plain path."""
    candidates: specs.Candidates | None = None
    """What the network [competes with](accuracy.md#text-to-image) on a small set: unset, `linear`. Or `network`."""
    data: specs.ShardDataSpec
    decoder: specs.DecoderSpec = specs.DecoderSpec()
    log: specs.PictureLogSpec = specs.PictureLogSpec()
    evaluate: specs.PairedEvaluateSpec = specs.PairedEvaluateSpec()


class VectorRecipe(TransportRecipe):
    SAFE_CHANGES = (
        *Recipe.SAFE_CHANGES,
        *(
            f"data.{side}{part}"
            for side in ("source", "target")
            for part in ("", "_weights", "_columns", "_pairs", "_condition")
        ),
    )
    MAP_KINDS: ClassVar[tuple[str, ...]] = (*specs.VECTOR_KINDS, *specs.MONOTONE_KINDS)

    data: specs.VectorDataSpec


class ArraysRecipe(VectorRecipe):
    MAP_KINDS = (*VectorRecipe.MAP_KINDS, "transformer")

    task: Literal["arrays"]
    candidates: specs.Candidates | None = None
    """What [competes](accuracy.md): some of `linear`, `sorting`, `entropic` and `network`. Unset, all of them; but a
    network that you chose, by `map.kind`, `train.init` or an unusual `objective`, stands alone."""
    column_rules: bool = True
    """Redraw wild cells, and keep the outputs to the target's [bounds, atoms and levels](accuracy.md#columns)."""
    unbalanced: bool | Annotated[float, Field(gt=0)] = False
    """Lets [mass grow and shrink](unbalanced.md). A number is τ, in the cost's units; `true` takes τ from the data."""
    data: specs.ArrayDataSpec


class LightingRecipe(VectorRecipe):
    task: Literal["lighting"]
    data: specs.PhotoDataSpec


class GradientFieldRecipe(Recipe):
    MAP_KINDS = specs.MONOTONE_KINDS

    task: Literal["gradient_field"]
    data: specs.Spec = specs.Spec()
    evaluate: specs.ComparisonSpec = specs.ComparisonSpec()


class InpaintingRecipe(Recipe):
    SAFE_CHANGES = (*Recipe.SAFE_CHANGES, *_STORAGE_KEYS)
    MAP_KINDS = POTENTIAL_KINDS = ("conv",)

    task: Literal["inpainting"]
    alpha: float = Field(1e4, ge=0)
    """The weight of the masked cost."""
    reconstruction: float = Field(0, ge=0)
    """Weight of the map's error in holes cut into the intact images, which needs no pairs. 0 is the plain scheme."""
    detail: float = Field(0, ge=0)
    """Weight of its error there in fine detail, where a shift of two pixels is forgiven. It keeps fills sharp."""
    smoothness: float = Field(0, ge=0)
    """Weight of the potential's squared slope in its loss. 0 is the plain scheme."""
    data: specs.PixelDataSpec
    evaluate: specs.EvaluateSpec = specs.EvaluateSpec()


class PopulationRecipe(Recipe):
    SAFE_CHANGES = (*Recipe.SAFE_CHANGES, "data.source", "data.land")

    task: Literal["population"]
    objective: Literal["best_reply", "saddle"] = "best_reply"
    """`best_reply` searches the land for the potential's c-transform at each point. `saddle` is the plain scheme."""
    damping: float = Field(0.99, gt=0, le=1)
    """λ in the cost arccos(λ · cosine)."""
    data: specs.GlobeDataSpec = specs.GlobeDataSpec()
    evaluate: specs.ExactTransportSpec = specs.ExactTransportSpec()


RECIPE_TYPES: dict[str, type[Recipe]] = {
    "text_to_image": TextToImageRecipe,
    "arrays": ArraysRecipe,
    "gradient_field": GradientFieldRecipe,
    "lighting": LightingRecipe,
    "inpainting": InpaintingRecipe,
    "population": PopulationRecipe,
}
