"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A TOML file, or the name of a shipped recipe.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
NewRun = Annotated[str, Option("--out", metavar="RUN", help="The run folder. The same command again resumes.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to override.")]
Nproc = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Ranks to start.", show_default="1, or under DDP and DeepSpeed one per GPU"),
]
Workers = Annotated[int | None, Option("--nproc", min=1, metavar="N", help="Processes to start, one for each GPU.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the batch script, and submit nothing.")]
