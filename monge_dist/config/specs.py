"""The tables of a recipe. `docs/recipe-keys.md` is generated from these types."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from monge_dist.config.paths import absolute

Url = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class NetworkSpec(Spec):
    kind: Literal["mlp", "skip", "gated", "transformer"] = "mlp"
    """`mlp`; `skip`, whose every layer also sees the input; `gated` residual blocks; or a `transformer` on tokens."""
    width: int = Field(256, gt=0)
    """Width of the hidden layers."""
    layers: int = Field(2, gt=0)
    """Hidden layers, or blocks."""
    feed_forward: float = Field(2, gt=0)
    """Inner width of a block's gated feed-forward layer, as a multiple of `width`."""
    heads: int = Field(4, gt=0)
    """Attention heads. They share one key and one value."""
    head_width: int = Field(64, gt=0, le=256, multiple_of=8)
    """Width of each head."""
    lr: float = Field(1e-3, gt=0)
    """Peak learning rate."""
    updates: int = Field(1, gt=0)
    """Updates in each round: K1 for the map, K2 for the potential."""
    batches: int = Field(1, gt=0)
    """Batches in each update."""


class StartSpec(Spec):
    kind: Literal["gaussian", "none"] = "gaussian"
    """`gaussian` starts the map and the potential from the closed form between Gaussians; `none` does not."""
    shrink: float | None = Field(None, gt=0, le=1)
    """Each covariance C becomes (1 − shrink) C + shrink · tr(C)/d · I. Unset, it is estimated from the data."""


class TrainSpec(Spec):
    steps: int = Field(1000, gt=0)
    """Rounds of the saddle scheme."""
    max_seconds: float | None = Field(None, gt=0)
    """Plans the schedule to end within this time, or after `steps` if that is sooner. Such a run is not repeatable."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the order of the samples and the noise."""
    batch: int = Field(256, gt=0)
    """Rows in a batch, over all ranks."""
    accumulate: int = Field(1, gt=0)
    """Pieces into which each rank cuts its share of an update, to save memory."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine` or `linear` decay of the learning rates to 0, or `constant`."""
    warmup: Share = 0.02
    """Share of the run over which the learning rates rise from 0."""
    ema: Share = 0.99
    """Decay, per round, of the average of the weights. The map's average is what is exported."""


class OptimizerSpec(Spec):
    kind: Literal["adamw", "soap"] = "adamw"
    """`adamw`, or `soap`: Adam in Shampoo's eigenbasis. It needs whole matrices, so ZeRO stage 0."""
    betas: tuple[Share, Share] = (0.5, 0.99)
    """Decay of the gradient's first and second moments."""
    weight_decay: float = Field(0, ge=0)
    """Decoupled weight decay."""
    clip: float = Field(0, ge=0)
    """Largest norm of a network's gradient; 0 for no clipping."""


class EngineSpec(Spec):
    kind: Literal["auto", "single", "ddp", "deepspeed"] = "auto"
    """`single`, `ddp` or `deepspeed`. `auto` is `single` for one rank and `ddp` for more."""
    zero_stage: Literal[0, 1, 2] = 0
    """DeepSpeed's ZeRO stage: 1 splits the optimiser's state among the ranks, 2 also the gradients."""
    precision: Precision = "fp32"
    """Of the matrix products: `fp32`, `bf16`, `fp16` on a GPU, or `auto`: bf16 where the hardware has it."""
    timeout: float = Field(600, gt=0)
    """Seconds that a rank waits for the others before it ends the job."""


class CheckpointSpec(Spec):
    every: int = Field(500, gt=0)
    """Rounds between checkpoints."""
    keep: int = Field(2, gt=0)
    """How many of the newest checkpoints stay."""


class LogSpec(Spec):
    every: int = Field(10, gt=0)
    """Rounds between points of the training curves."""
    score_every: int = Field(100, gt=0)
    """Rounds between held-out scores."""


class ShardDataSpec(Spec):
    shards: Url
    """The shard set: a folder or an fsspec URL."""
    noise: float = Field(0.2, ge=0)
    """Gaussian noise on the pooled text embeddings, as a multiple of their spread. It gives the source a density."""
    target_noise: float = Field(0, ge=0)
    """The same on the image embeddings. It keeps the potential from learning them by heart."""
    mix_blocks: int = Field(64, gt=0)
    """Least number of blocks, from all over the set, that each batch mixes."""


class DecoderSpec(Spec):
    name: Url | None = None
    """The frozen decoder's folder. Without one, pictures are the nearest real held-out images."""


class ArrayDataSpec(Spec):
    source: Url
    """A table of source samples, one per row, or `example:NAME`."""
    target: Url
    """A table of target samples."""
    source_weights: str | None = None
    """Weights of the source's rows: the name of one of its columns, or a table with one column."""
    target_weights: str | None = None
    """The same for the target."""
    noise: float = Field(0, ge=0)
    """Gaussian noise on both sides, as a multiple of each coordinate's spread. Means and variances are kept."""
    held_out: float = Field(0.1, gt=0, lt=1)
    """Share of each side, up to 20,000 rows, that chooses the weights to keep and estimates the error."""


class CostSpec(Spec):
    name: str = "quadratic"
    """`quadratic`, `cosine`, `geodesic`, `pnorm`, `inverse_square`, `masked`, or `module:callable`."""
    p: float = Field(2, ge=1)
    """`pnorm` is Σ ∣xᵢ − yᵢ∣ᵖ / p."""
    damping: float = Field(1, gt=0, le=1)
    """`geodesic` is arccos(damping · cosine). Below 1 the gradient is finite where the points meet."""
    known: list[int] = []
    """`masked` is the mean square difference over these columns, counted from 0."""
