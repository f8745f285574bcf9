"""The tables of a recipe. `docs/recipe-keys.md` is generated from these types."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from monge_dist.config.choices import as_listed, choices_of
from monge_dist.config.errors import suggestion
from monge_dist.config.paths import absolute, absolute_unless_on_hub
from monge_dist.config.trust import Given, names_code


def _or_code(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """A `module:callable` stays as it came, since its type says whether it may be imported."""
    return value if isinstance(value, str) and ":" in value else validate(value)


def _or_given(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, Given) else validate(value)


def _or_maker(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) and names_code(value) else validate(value)


OR_CODE = WrapValidator(_or_code)
Url = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
Urls = Url | Annotated[list[Url], Field(min_length=1)]
ModelName = Annotated[str, Field(min_length=1), AfterValidator(absolute_unless_on_hub)]
MemberName = Annotated[str, AfterValidator(lambda name: name.lstrip(".").lower())]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
NetworkKind = Literal["mlp", "skip", "gated", "transformer", "cmgn", "mmgn", "icnn", "icgn", "conv"]
Tracker = Literal["tensorboard", "wandb", "mlflow", "comet_ml", "aim", "clearml", "dvclive", "swanlab", "trackio"]
VECTOR_KINDS = ("mlp", "skip", "gated")
MONOTONE_KINDS = ("cmgn", "mmgn", "icnn", "icgn")
COSTS = ("quadratic", "cosine", "geodesic", "pnorm", "inverse_square", "masked")


def _as_words(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else [w.strip() for w in str(value).split(",")]


def _as_names(value: object) -> list[str]:
    return [word.lower() for word in _as_words(value) if word]


def _as_conditions(value: object) -> list[str]:
    def spelled(one: object) -> str:
        if isinstance(one, dict):
            return ",".join(f"{name}={own}" for name, own in one.items())
        return ",".join(map(str, one)) if isinstance(one, list | tuple) else str(one)

    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(spelled, value if isinstance(value, list) else [value]))


Candidate = Literal["linear", "sorting", "entropic", "network"]
Candidates = Annotated[list[Candidate], BeforeValidator(_as_names), Field(min_length=1)]
Columns = Annotated[list[str], BeforeValidator(_as_words), Field(min_length=1)]


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _spelled_as_listed(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if value is True and bool not in (kind, *get_args(kind)):  # pydantic would take it for 1
            raise ValueError("it is not a switch")
        return as_listed(value, list(choices_of(kind))) if isinstance(value, str) else value


class NetworkSpec(Spec):
    kind: Annotated[NetworkKind, OR_CODE] = "mlp"
    """`mlp`; `skip`, whose every layer also sees the input; `gated` residual blocks; a `transformer` on tokens; the
    gradients of convex functions `cmgn`, `mmgn`, `icnn` and `icgn`; `conv` for images, a U-Net as the map; or
    [your own](python.md#your-own-networks) as `module:callable`."""
    width: int = Field(256, gt=0)
    """Width of the hidden layers."""
    layers: int = Field(2, gt=0)
    """Hidden layers, blocks, modules, or levels of resolution."""
    feed_forward: float = Field(2, gt=0)
    """Inner width of a block's gated feed-forward layer, as a multiple of `width`."""
    heads: int = Field(4, gt=0)
    """Attention heads. They share one key and one value."""
    head_width: int = Field(64, gt=0, le=256, multiple_of=8)
    """Width of each head."""
    frequency: float = Field(0, ge=0)
    """If set, a network on vectors also sees waves of up to this many radians per unit."""
    sharpness: float = Field(1, gt=0, le=100)
    """`skip` starts with its features so many times narrower. It helps a long run on many rows of few dimensions."""
    patch: Literal[1, 2, 4] = 1
    """`conv` works on squares of this side, which saves most of its arithmetic."""
    symmetric: bool = False
    """`conv`'s finished fill takes its fine detail from the image's other side, where that looks alike."""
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


class Networks(Spec):
    map: NetworkSpec = NetworkSpec()
    potential: NetworkSpec = NetworkSpec()
    start: StartSpec = StartSpec()


class SolverSettings(Networks):
    """The [recipe keys](recipe-keys.md) that a solver reads: `SolverSettings(map={"width": 64}, reply_penalty=0)`."""

    reply_penalty: float = Field(3, ge=0)
    """For `saddle`: weight of a term in the potential's loss that makes up for the map's lag. 0 is the plain scheme."""
    components: int = Field(1, gt=0)
    """For `likelihood`: Gaussians in the target's density."""
    mixture: int = Field(16, gt=0, le=1024)
    """With `epsilon` and a bank: Gaussians in each row's conditional."""
    pair_share: float | None = Field(None, gt=0, le=1)
    """With [pairs](stochastic.md#pairs): their share of the map's loss. Unset, it follows from their number."""
    bank: int | None = Field(None, ge=0, le=2**17)
    """With `epsilon`: target rows that each update weighs, or 0 for [none](stochastic.md#two-schemes). Unset, 2,048 if
    so many resolve the plan."""


class TrainSpec(Spec):
    steps: int = Field(1000, gt=0)
    """Rounds of the saddle scheme."""
    max_seconds: float | None = Field(None, gt=0)
    """Plans the schedule to end within this time, or after `steps` if that is sooner. Such a run is not repeatable."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the order of the samples and the noise."""
    batch: int = Field(256, gt=0, le=2**24)
    """Rows in a batch, over all ranks."""
    base_batch: int | None = Field(None, gt=0, exclude=True)
    """The batch that the recipe's rates and steps suit. While `batch` equals it, a new run on several GPUs
    [scales all three](slurm.md#batch-size). A larger `batch` raises the rates that you do not override."""
    accumulate: int = Field(1, gt=0)
    """Pieces into which each rank cuts its share of an update, to save memory."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine` or `linear` decay of the learning rates to 0, or `constant`."""
    warmup: Share = 0.02
    """Share of the run over which the learning rates rise from 0."""
    ema: Share = 0.99
    """Decay, per round, of the average of the weights. The map's average is what is exported."""
    patience: float = Field(1, ge=0, le=1)
    """Share of the run after which a network that is not catching up with [the closed forms](accuracy.md) is stopped.
    With 0, it is trained only where there are none."""
    init: Annotated[Url | None, WrapValidator(_or_given)] = None
    """A run folder, a map or a checkpoint to [fine-tune](python.md#fine-tuning)."""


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
    """DeepSpeed's ZeRO stage: 1 splits the optimiser's state among the ranks. 2 saves no more memory than 1."""
    precision: Precision = "fp32"
    """Of the matrix products: `fp32`, `bf16`, `fp16` on a GPU, or `auto`: bf16 where the hardware has it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is the GPUs if the job was given any or has any, and it stops if it cannot use them."""
    compile: bool | Literal["auto"] = "auto"
    """Take [the fast path](training.md#the-fast-path), if the solver has one. `auto` does so on a GPU."""
    timeout: float = Field(600, gt=0, le=10**7)
    """Seconds without progress after which a job of several ranks ends, and names the rank that is to blame."""
    deterministic: bool = False
    """Use only kernels that give the same bits every time. It matters on GPUs, where it costs speed."""


class CheckpointSpec(Spec):
    every: int = Field(500, gt=0)
    """Rounds between checkpoints."""
    keep: int = Field(2, gt=0)
    """How many of the newest checkpoints stay. The best one stays too."""
    url: Url | None = None
    """A folder or fsspec URL for this run's checkpoints alone. Unset, `checkpoints` in the run folder."""


class LogSpec(Spec):
    every: int = Field(10, gt=0)
    """Rounds between points of the training curves."""
    score_every: int = Field(100, gt=0)
    """Rounds between held-out scores."""
    trackers: Annotated[list[Tracker], BeforeValidator(_as_names)] = ["tensorboard"]
    """Where the curves go: `tensorboard`, or [accelerate's trackers](training.md#trackers) such as `wandb`."""


class PictureLogSpec(LogSpec):
    pictures: bool = True
    """Log a small grid with the scores. It loads the decoder on the first rank."""
    images: int = Field(0, ge=0)
    """Held-out captions to decode for the image metrics, each time."""


class FieldNames(Spec):
    text: MemberName = "text.npy"
    """In tars with one row for each sample: the member that holds the pooled text embedding."""
    tokens: MemberName = "tokens.npy"
    """The token encodings, if there are any."""
    image: MemberName = "image.npy"
    """The image embedding."""
    caption: MemberName = "txt"
    """The caption, if there is one."""


class StreamedDataSpec(Spec):
    mix_blocks: int = Field(64, gt=0)
    """Least number of blocks, from all over the set, that each batch mixes."""
    skip_budget: int = Field(0, ge=0)
    """How many missing, cut or corrupt shards may be passed over. Other rows stand in for their damaged blocks."""
    cache: str | None = None
    """A folder on each node's own disk for copies of the shards. Variables such as `$TMPDIR` are read on the node."""
    cache_gb: float = Field(100, gt=0)
    """The most that `cache` holds."""


class ShardDataSpec(StreamedDataSpec):
    shards: Urls
    """A shard set's folder or fsspec URL, or a list of sets to mix. Or tars with one row for each sample: a folder, a
    pattern or a list."""
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    """Each listed set's share of the training samples. Unset, its share of the rows."""
    fields: FieldNames = FieldNames()
    pairs: int | None = Field(None, ge=0)
    """How many of the [pairs that the shards keep](stochastic.md#pairs) a stochastic map learns from. Unset, all."""
    noise: float = Field(0.2, ge=0)
    """Gaussian noise on the pooled text embeddings, as a multiple of their spread. It gives the source a density."""
    target_noise: float = Field(0, ge=0)
    """The same on the image embeddings. It keeps the potential from learning them by heart."""


class DecoderSpec(Spec):
    name: ModelName | None = None
    """The frozen decoder's folder or hub name. Without one, pictures are the nearest real held-out images."""
    same_clip: bool = False
    """Vouches that the shards' CLIP model, named by a file or a folder, is the decoder's own."""
    steps: int | None = Field(None, gt=0)
    """Denoising steps. Unset, the decoder's own default, as for the next two."""
    guidance: float | None = Field(None, ge=0)
    """The scale of classifier-free guidance. The small decoder has none."""
    size: int | None = Field(None, gt=0, multiple_of=8)
    """The pictures' side. The small decoder's is fixed."""
    samples: int = Field(1, gt=0)
    """Pictures for each caption."""
    seed: int = Field(0, ge=0, le=2**32)
    """Of a stochastic map's draws, and of the first picture's noise. Each later picture takes the next."""
    variety: float = Field(1, ge=0, le=1)
    """For a stochastic map: from 0, the most faithful to the caption, to 1, as varied as real images are."""
    half: bool = True
    """Run in fp16 on a GPU."""
    batch: int | None = Field(None, gt=0)
    """Pictures decoded at once. Unset, 4, or 32 for the small decoder."""


class EvaluateSpec(Spec):
    images: int | None = Field(None, ge=0)
    """Held-out rows on which the image metrics are computed. Unset, 2,000 on a GPU and 64 on a CPU."""
    inception: Url | None = None
    """The file of torch-fidelity's Inception weights, for FID and KID. Unset, the one in torch's hub cache, if any."""
    dinov2: ModelName = "facebook/dinov2-small"
    """The DINOv2 model's folder or hub name."""


class PairedEvaluateSpec(EvaluateSpec):
    prior_steps: int = Field(400, gt=0)
    """Updates of the paired prior, if the shards keep pairs."""
    sweep: bool = False
    """Score each unpaired baseline over a range of its setting too."""
    text_emb: Url | None = None
    """Pooled text embeddings to score in place of the held-out pairs."""
    image_emb: Url | None = None
    """Their true images, row by row."""

    @model_validator(mode="after")
    def _files_are_paired(self) -> Self:
        if bool(self.text_emb) != bool(self.image_emb):
            raise ValueError("--text-emb and --image-emb go together")
        return self


class ComparisonSpec(Spec):
    seeds: int = Field(5, ge=0)
    """Runs of each of the four kinds of network."""
    steps: int = Field(2000, gt=0)
    """Of each such run."""


class ExactTransportSpec(Spec):
    exact_points: int = Field(5000, ge=100, le=20_000)
    """On each side of the exact discrete transport."""


class PixelDataSpec(StreamedDataSpec):
    shards: Url
    """A shard set that was built with `--pixels`."""
    masks: Literal["random", "central"] = "random"
    """Where the square hole lies."""
    hole: float = Field(0.5, gt=0, lt=1)
    """Its side, as a share of the image's."""
    mask_files: Url | None = None
    """Your own masks instead: one image or a folder, white in the hole. Each sample draws one."""
    mirror: bool = True
    """Mirror half of the training images."""
    shift: int = Field(0, ge=0)
    """Shift them by up to this many pixels."""


class GlobeDataSpec(Spec):
    source: Url | None = None
    """A table with columns `lat` and `lon`, or `latitude` and `longitude`. Unset, GeoNames' settlements."""
    weight: str = "population|weight|pop"
    """Its column of weights. With `""`, all rows weigh the same."""
    land: Url | None = None
    """A .npy grid, or a .npz with one named `land`: north to south, and east from 180° W. Unset, GLOBE's."""
    blur: float = Field(0.5, ge=0)
    """Gaussian noise on the source, in degrees. It gives the source a density."""
    land_points: int = Field(8000, ge=100)
    """Evenly spread points that stand for the land."""


class VectorDataSpec(Spec):
    noise: float = Field(0, ge=0)
    """Gaussian noise on both sides, as a multiple of each coordinate's spread. Means and variances are kept."""
    held_out: float = Field(0.1, gt=0, lt=1)
    """Share of each side, up to 20,000 rows, that chooses the weights to keep and estimates the error."""


class PhotoDataSpec(VectorDataSpec):
    source: Urls
    """Photos in the lighting to change: a folder, a file, a pattern or a list."""
    target: Urls
    """Photos in the lighting to reach."""


class ArrayDataSpec(VectorDataSpec):
    source: Annotated[Url, WrapValidator(_or_maker)]
    """A table of source samples, one per row; a shard set, for its captions; a dataset or a sampler as
    `module:callable`; or `example:NAME`."""
    target: Annotated[Url, WrapValidator(_or_maker)]
    """A table of target samples; or a shard set, for its images."""
    source_weights: str | None = None
    """Weights of the source's rows: the name of one of its columns, or a table with one column."""
    target_weights: str | None = None
    """The same for the target."""
    source_columns: Columns | None = None
    """The source's coordinates, by name or by place: `lat,lon` or `1,3-5`. By default, its numbers other than ids."""
    target_columns: Columns | None = None
    """The same for the target, in the order that matches the source's."""
    source_condition: str | None = None
    """Each source row's [condition](conditions.md): names of its columns, such as `drug,dose`, or a table. Unset, the
    source serves every condition."""
    target_condition: str | None = None
    """The same for the target."""
    held_out_conditions: Annotated[list[str], BeforeValidator(_as_conditions)] = []
    """Conditions that are left out of training, and scored in the report: `4`, or `["drug=A,dose=3"]`."""
    source_where: str | None = None
    """Takes the source's rows by one column: `day=2`, `day=3,7` or `day!=4`."""
    target_where: str | None = None
    """The same for the target. Unset, where both sides are one table, the rows that the source leaves."""
    representation: str | None = None
    """Of an AnnData: `X`, a layer or a key of `obsm`. Unset, `X`."""
    source_pairs: Annotated[Url | None, WrapValidator(_or_given)] = None
    """With `epsilon`: a table of source rows whose true partners are known."""
    target_pairs: Annotated[Url | None, WrapValidator(_or_given)] = None
    """Those partners, row by row."""
    most_rows: int | None = Field(None, ge=100)
    """For a Python iterable: where to stop reading it. Unset, one without a length is taken for endless at 2²¹ rows."""


class CostSpec(Spec):
    name: Annotated[str, OR_CODE] = "quadratic"
    """`quadratic`, `cosine`, `geodesic`, `pnorm`, `inverse_square`, `masked`, or `module:callable`."""
    p: float = Field(2, ge=1)
    """`pnorm` is Σ ∣xᵢ − yᵢ∣ᵖ / p."""
    damping: float = Field(1, gt=0, le=1)
    """`geodesic` is arccos(damping · cosine). Below 1 the gradient is finite where the points meet."""
    known: list[int] = []
    """`masked` is the mean square difference over these columns, counted from 0."""

    @field_validator("name")
    @classmethod
    def _is_listed(cls, value: str) -> str:
        if ":" not in value and (value := as_listed(value, COSTS)) not in COSTS:
            raise ValueError(f"unknown cost; {suggestion(value, [*COSTS, 'module:callable'])}")
        return value


class EmbeddingCostSpec(CostSpec):
    name: Annotated[str, OR_CODE] = "cosine"
    """Any cost of `fit`. It is given the pooled embeddings as unit vectors."""
