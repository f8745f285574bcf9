"""The `monge-dist` program."""

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from monge_dist.cli import cluster, shards
from monge_dist.cli.options import NewRun, Nproc, Overrides, RecipeName, Run, Workers
from monge_dist.config.errors import MongeError, errors_as_messages, redact
from monge_dist.config.ranks import run_and_exit
from monge_dist.config.signals import STOPPED_EXIT_CODE, warnings_held_back

if TYPE_CHECKING:
    from monge_dist.launch.plan import RunPlan

app = Typer(
    help="Learn the cheapest map between two distributions from unpaired samples.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)
app.add_typer(shards.app, name="shards")

Weights = Annotated[str | None, Option(metavar="W", help="Row weights: a column's name, or a one-column table.")]
Condition = Annotated[str | None, Option(metavar="U", help="Each row's condition: columns, as drug,dose, or a table.")]
Where = Annotated[str | None, Option(metavar="COLUMN=VALUES", help="Take only these rows: day=2, day=3,7 or day!=4.")]
Decoder = Annotated[
    str | None, Option(metavar="NAME", help="The decoder's folder or hub name.", show_default="the recipe's")
]
Variety = Annotated[
    float | None,
    Option(
        metavar="V", help="For a stochastic map: from 0, the most faithful, to 1, the most varied.", show_default="1"
    ),
]


@app.command()
def demo(out: NewRun = "runs/demo", overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Run the whole text-to-image pipeline in miniature, with no network."""
    from monge_dist.config.loading import load_recipe
    from monge_dist.core.gpus import gpu_count

    gpus = gpu_count(load_recipe("launch/demo", overrides or []).engine.device)
    train("launch/demo", out, overrides, nproc or min(2, gpus or 2))
    evaluate([out])

    from monge_dist.launch.demo import draw_held_out_captions
    from monge_dist.launch.folder import RunFolder

    paths, right = draw_held_out_captions(RunFolder(out))
    print(f"{right} of {len(paths)} pictures have their caption's colour and shape, by a pixel rule")
    print(f"pictures: {paths[0].parent}")


@app.command()
@warnings_held_back()
def train(
    recipe: RecipeName,
    out: NewRun,
    overrides: Overrides = None,
    nproc: Nproc = None,
) -> None:
    """Train a map from a recipe."""
    started = time.time()
    from monge_dist.config.loading import load_recipe, stated_values

    resolved = load_recipe(recipe, overrides or [])

    from monge_dist.core.gpus import usable_gpus
    from monge_dist.launch.folder import RunFolder
    from monge_dist.launch.plan import RunPlan
    from monge_dist.launch.preflight import open_inputs

    folder = RunFolder(out)
    with usable_gpus(resolved.engine.device):  # before the data, which can take minutes to read or repack
        inputs = open_inputs(resolved, folder)
    _run(RunPlan(resolved, folder, inputs, started, stated=tuple(stated_values(overrides or []))), nproc)


@app.command()
@warnings_held_back()
def fit(
    source: Annotated[
        str, Argument(help="Samples, one per row: .npy, .npz, .safetensors, .parquet, .csv, .txt or .h5ad.")
    ],
    target: Annotated[str, Argument(help="Samples of the other distribution. They are not paired with the source's.")],
    out: NewRun,
    overrides: Overrides = None,
    cost: Annotated[
        str, Option(metavar="NAME", help="quadratic, cosine, geodesic, pnorm, inverse_square, masked or module:fn.")
    ] = "quadratic",
    epsilon: Annotated[
        float | None, Option(metavar="E", help="Learn a map that draws from the entropic plan. In the cost's units.")
    ] = None,
    max_seconds: Annotated[float | None, Option(metavar="S", help="Plan the run to end within this time.")] = None,
    source_condition: Condition = None,
    target_condition: Condition = None,
    unbalanced: Annotated[
        bool, Option("--unbalanced", help="Let mass grow and shrink. The key unbalanced=T sets τ.")
    ] = False,
    source_where: Where = None,
    target_where: Where = None,
    representation: Annotated[
        str | None, Option(metavar="KEY", help="Of .h5ad files: a layer or an obsm key.", show_default="X")
    ] = None,
    source_weights: Weights = None,
    target_weights: Weights = None,
    nproc: Nproc = None,
) -> None:
    """Learn the cheapest map from SOURCE to TARGET. No recipe is needed."""
    started = time.time()
    from monge_dist.config.loading import parse_overrides
    from monge_dist.launch.fit import plan_fit

    keys = {"epsilon": epsilon, "unbalanced": unbalanced or None, "train.max_seconds": max_seconds}
    rows = {"data.source_where": source_where, "data.target_where": target_where, "data.representation": representation}
    data: dict[str, str | None] = {
        "source": source,
        "source_weights": source_weights,
        "source_condition": source_condition,
    }
    data |= {"target": target, "target_weights": target_weights, "target_condition": target_condition}
    _run(plan_fit(data, cost, _stated({**keys, **rows}) | parse_overrides(overrides or []), out, started)[0], nproc)


def _run(plan: "RunPlan", nproc: int | None) -> None:
    from monge_dist.launch import train

    if not train.train(plan, nproc):
        sys.exit(STOPPED_EXIT_CODE)


@app.command()
def evaluate(
    words: Annotated[
        list[str],
        Argument(
            metavar="RUN... [KEY=VALUE]...",
            help="Run folders or their checkpoints; and evaluate.*, decoder.* and engine.device.",
        ),
    ],
    out: Annotated[str | None, Option(metavar="DIR", help="Where the report goes.", show_default="RUN")] = None,
    shards: Annotated[str | None, Option(metavar="URL", help="Score on this set's held-out rows.")] = None,
    decoder: Decoder = None,
    text_emb: Annotated[str | None, Option(metavar="FILE", help="Score these pairs, with --image-emb.")] = None,
    image_emb: Annotated[str | None, Option(metavar="FILE", help="The true images of --text-emb's rows.")] = None,
    cost: Annotated[
        str | None, Option(metavar="NAME", help="The run's own module:fn, which lets it be imported.")
    ] = None,
    nproc: Workers = None,
) -> None:
    """Score runs on held-out rows, in one table, and write report.json and report.html."""
    from monge_dist.config.loading import stated_values
    from monge_dist.launch import evaluate

    runs = [word for number, word in enumerate(words) if not number or "=" not in word or os.path.exists(word)]
    files = {"evaluate.text_emb": text_emb, "evaluate.image_emb": image_emb, "data.shards": shards}
    options = _stated({"decoder.name": decoder, "cost.name": cost, **files})
    evaluate.evaluate(runs, stated_values([word for word in words if word not in runs]) | options, out, nproc)


@app.command()
def generate(
    run: Run,
    captions: Annotated[
        list[str], Argument(metavar="CAPTION...", help="And any decoder.KEY=VALUE or data.shards=URL.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where the PNG files go.")],
    decoder: Decoder = None,
    seed: Annotated[int | None, Option(help="Of the map's draws and the decoder's noise.", show_default="0")] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Pictures for each caption.", show_default="1")] = None,
    variety: Variety = None,
    guidance: Annotated[float | None, Option(metavar="SCALE", help="Classifier-free guidance.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Denoising steps.")] = None,
    size: Annotated[int | None, Option(metavar="PIXELS", help="The pictures' side.")] = None,
) -> None:
    """Turn captions into pictures. The first use downloads the run's CLIP model."""
    from monge_dist.config.loading import parse_overrides
    from monge_dist.launch.folder import RunFolder

    (folder := RunFolder(run)).read_recipe()  # a wrong path is refused before the slow imports

    from monge_dist.launch import generate

    options = {
        "name": decoder,
        "seed": seed,
        "samples": samples,
        "variety": variety,
        "guidance": guidance,
        "steps": steps,
        "size": size,
    }
    words = [word for word in captions if re.match(r"((decoder|data)\.\w+|map\.kind)=", word, re.IGNORECASE)]
    overrides = parse_overrides(words) | _stated({f"decoder.{name}": value for name, value in options.items()})
    for path in generate.generate(folder, [word for word in captions if word not in words], out, overrides):
        print(path)


def _stated(options: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if value is not None}


@app.command()
def apply(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, an exported map or a checkpoint.")],
    source: Annotated[
        str, Argument(metavar="INPUT", help="A table, shards or captions.txt; for lighting and inpainting, images.")
    ],
    out: Annotated[
        str, Option(metavar="FILE", help="A .npy, .safetensors, .parquet, .csv, .tsv or .h5ad; for images, a folder.")
    ],
    masks: Annotated[
        str | None, Option(metavar="PATH", help="For inpainting: one mask, or a folder of them. White is the hole.")
    ] = None,
    inverse: Annotated[bool, Option("--inverse", help="Map from the target back to the source.")] = False,
    at: Annotated[float | None, Option(metavar="T", help="Stop at T, from 0 to 1, along the cost's geodesic.")] = None,
    condition: Annotated[
        str | None, Option(metavar="U", help="For a conditional map: 0.3, or drug=A,dose=3; or columns of INPUT.")
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, metavar="N", help="For a stochastic map: draws for each row, one after the other.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Of those draws.", show_default="0")] = None,
    variety: Variety = None,
    mean: Annotated[bool, Option("--mean", help="The mean of each row's draws instead.")] = False,
    network: Annotated[
        str | None, Option("--map", metavar="NAME", help="The map's own module:callable, which lets it be imported.")
    ] = None,
) -> None:
    """Map your own files: the same rows in the same order, in the target's units."""
    from monge_dist.launch import apply

    draws = _stated({"n": samples, "seed": seed, "variety": variety})
    print(
        f"wrote {apply.apply(run, source, out, masks, network, at, inverse, draws, mean, condition)} to {redact(out)}"
    )


@app.command()
def download(
    recipe: Annotated[
        str | None, Argument(metavar="[RECIPE]", help="A TOML file, a shipped recipe's name, or a run folder.")
    ] = None,
    overrides: Overrides = None,
    clip: Annotated[str | None, Option(metavar="NAME", help="An open_clip model, for `shards build`.")] = None,
    pretrained: Annotated[str | None, Option(metavar="TAG", help="Its weights.", show_default="openai")] = None,
    site: Annotated[str | None, Option(metavar="PROFILE", help="Download into the cache that its jobs use.")] = None,
) -> None:
    """Download the decoder, the CLIP model and the metrics' weights, for nodes that have no network."""
    from monge_dist.cluster.inherited import as_in_a_job
    from monge_dist.config.site import load_site, split_site_words

    if not (recipe or clip) or (pretrained and not clip):
        raise MongeError("name a recipe, a run folder or --clip; --pretrained goes with --clip")
    words, site_words = split_site_words(overrides or [])
    profile = load_site(site or "generic", site_words)
    with as_in_a_job(profile):
        if "HF_HUB_OFFLINE" in profile.environment:  # it is meant for the nodes
            os.environ["HF_HUB_OFFLINE"] = "0"

        from monge_dist.launch import download

        wanted = download.weights_of(recipe, words) if recipe else []
        download.download(wanted + ([download.weights_of_clip(clip, pretrained)] if clip else []))


for command in (cluster.submit, cluster.status, cluster.check):
    app.command()(command)


def run_command() -> None:
    with errors_as_messages():
        app(prog_name="monge-dist")


def main() -> None:
    run_and_exit(run_command)
