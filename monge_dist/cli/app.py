"""The `monge-dist` program."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from monge_dist.cli import shards
from monge_dist.config.errors import MongeError, errors_as_messages
from monge_dist.config.signals import STOPPED_EXIT_CODE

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
Nproc = Annotated[int | None, Option(min=1, metavar="N", help="Ranks to start.", show_default="one per GPU, or 1")]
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
    from monge_dist.config.loading import load_recipe

    resolved = load_recipe(recipe, overrides or [])

    from monge_dist.run import train
    from monge_dist.run.folder import RunFolder

    if not train.train(resolved, RunFolder(out), nproc):
        sys.exit(STOPPED_EXIT_CODE)


@app.command()
def evaluate(
    run: Run,
    decoder: Decoder = None,
    text_emb: Annotated[str | None, Option(metavar="FILE", help="Score these pairs, with --image-emb.")] = None,
    image_emb: Annotated[str | None, Option(metavar="FILE", help="The true images of --text-emb's rows.")] = None,
) -> None:
    """Score a run on held-out pairs, and write RUN/report.json and RUN/report.html."""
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
