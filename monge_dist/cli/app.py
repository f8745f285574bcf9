"""The `monge-dist` program."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from monge_dist.cli import shards
from monge_dist.config.errors import MongeError, errors_as_messages
from monge_dist.config.signals import STOPPED_EXIT_CODE

if TYPE_CHECKING:
    from monge_dist.run.plan import RunPlan

app = Typer(
    help="Learn the cheapest map between two distributions from unpaired samples.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(shards.app, name="shards")

Run = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
NewRun = Annotated[str, Option("--out", metavar="RUN", help="The run folder. The same command again resumes.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to override.")]
Nproc = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Ranks to start.", show_default="1, or under DDP and DeepSpeed one per GPU"),
]
Weights = Annotated[str | None, Option(metavar="W", help="Row weights: a column's name, or a one-column table.")]
Decoder = Annotated[str | None, Option(metavar="FOLDER", help="The decoder.", show_default="the recipe's")]


@app.command()
def demo(out: NewRun = "runs/demo", overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Run the whole text-to-image pipeline in miniature, with no network."""
    from monge_dist.run.train import gpu_count

    train("launch/demo", out, overrides, nproc or min(2, gpu_count() or 2))
    evaluate(out)

    from monge_dist.run.demo import draw_held_out_captions
    from monge_dist.run.folder import RunFolder

    paths, right = draw_held_out_captions(RunFolder(out))
    print(f"{right} of {len(paths)} pictures have their caption's colour and shape, by a pixel rule")
    print(f"pictures: {paths[0].parent}")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A TOML file, or the name of a shipped recipe.")],
    out: NewRun,
    overrides: Overrides = None,
    nproc: Nproc = None,
) -> None:
    """Train a map from a recipe."""
    started = time.time()
    from monge_dist.config.loading import load_recipe

    resolved = load_recipe(recipe, overrides or [])

    from monge_dist.run.folder import RunFolder
    from monge_dist.run.plan import RunPlan
    from monge_dist.run.preflight import open_inputs

    _run(RunPlan(resolved, RunFolder(out), open_inputs(resolved), started), nproc)


@app.command()
def fit(
    source: Annotated[str, Argument(help="Samples, one per row: .npy, .safetensors, .parquet, .csv or .tsv.")],
    target: Annotated[str, Argument(help="Samples of the other distribution. They are not paired with the source's.")],
    out: NewRun,
    overrides: Overrides = None,
    cost: Annotated[
        str, Option(metavar="NAME", help="quadratic, cosine, geodesic, pnorm, inverse_square, masked or module:fn.")
    ] = "quadratic",
    max_seconds: Annotated[float | None, Option(metavar="S", help="Plan the run to end within this time.")] = None,
    source_weights: Weights = None,
    target_weights: Weights = None,
    nproc: Nproc = None,
) -> None:
    """Learn the cheapest map from SOURCE to TARGET. No recipe is needed."""
    started = time.time()
    from monge_dist.config.loading import parse_overrides
    from monge_dist.run.fit import plan_fit

    settings = parse_overrides(overrides or [])
    _run(plan_fit((source, source_weights), (target, target_weights), cost, max_seconds, settings, out, started), nproc)


def _run(plan: "RunPlan", nproc: int | None) -> None:
    from monge_dist.run import train

    if not train.train(plan, nproc):
        sys.exit(STOPPED_EXIT_CODE)


@app.command()
def evaluate(
    run: Run,
    decoder: Decoder = None,
    text_emb: Annotated[str | None, Option(metavar="FILE", help="Score these pairs, with --image-emb.")] = None,
    image_emb: Annotated[str | None, Option(metavar="FILE", help="The true images of --text-emb's rows.")] = None,
) -> None:
    """Score a run on held-out rows, and write RUN/report.json and RUN/report.html."""
    if bool(text_emb) != bool(image_emb):
        raise MongeError("--text-emb and --image-emb go together")
    from monge_dist.run.folder import RunFolder

    folder = RunFolder(run)
    folder.read_recipe()  # a wrong path is refused before the slow imports

    from monge_dist.run import evaluate

    print(evaluate.evaluate(folder, decoder, (text_emb, image_emb) if text_emb and image_emb else None))
    print(f"report: {folder.path / 'report.html'}")


@app.command()
def generate(
    run: Run,
    captions: Annotated[list[str], Argument(metavar="CAPTION...")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the PNG files go.")],
    decoder: Decoder = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="Of the decoder's noise.")] = 0,
) -> None:
    """Turn captions into pictures. The first use downloads the run's CLIP model."""
    from monge_dist.run import generate
    from monge_dist.run.folder import RunFolder

    for path in generate.generate(RunFolder(run), captions, out, decoder, seed):
        print(path)


@app.command()
def apply(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, or an exported map.")],
    source: Annotated[str, Argument(metavar="INPUT", help="A table; for text to image, also shards or captions.txt.")],
    out: Annotated[str, Option(metavar="FILE", help="Ends in .npy, .safetensors, .parquet, .csv or .tsv.")],
) -> None:
    """Map stored rows: the same rows in the same order, in the target's units."""
    from monge_dist.run import apply

    print(f"wrote {apply.apply(run, source, out)} rows to {out}")


def main() -> None:
    with errors_as_messages():
        app(prog_name="monge-dist")
