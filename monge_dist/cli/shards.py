"""The `shards` commands."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from monge_dist.cli.options import DryRun, Workers
from monge_dist.config.errors import MongeError, printable

if TYPE_CHECKING:
    from monge_dist.config.build import BuildSpec
    from monge_dist.config.site import Site
    from monge_dist.data.sources.glimpse import Glimpse

app = Typer(help="Build, describe and check WebDataset shards.", no_args_is_help=True)

ShardsUrl = Annotated[str, Argument(metavar="URL", help="A shard set: a folder or an fsspec URL.")]
_SLURM_OPTIONS = re.compile(r"--(site|tasks|logs)(=.*)?", re.DOTALL | re.IGNORECASE)


@app.command()
def build(
    out: Annotated[
        str, Option(metavar="URL", help="A new or empty folder, or an fsspec URL. The same command resumes.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="Tars, zips, Parquet files, image or embedding folders, or patterns."),
    ] = None,
    text_emb: Annotated[list[str] | None, Option(metavar="FILE", help="Pooled text embeddings, one per row.")] = None,
    captions: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A table or JSON file of INPUT's names and captions; or one caption per line."),
    ] = None,
    image_emb: Annotated[list[str] | None, Option(metavar="FILE", help="Image embeddings, one per row.")] = None,
    unpaired: Annotated[bool, Option("--unpaired", help="The texts and the images are independent sets.")] = False,
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="A TOML file of these options, or one in shards/.")
    ] = None,
    clip: Annotated[str | None, Option(metavar="NAME", help="An open_clip model.", show_default="ViT-L-14")] = None,
    pretrained: Annotated[str | None, Option(metavar="TAG", help="Its weights.", show_default="openai")] = None,
    tokens: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="Keep the captions' token `encodings`, their `ids`, or `none`.",
            show_default="encodings; none where text embeddings are given",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="KIND=NAME", help="The file ending, JSON key or column for caption, image, text or tokens."),
    ] = None,
    pixels: Annotated[int | None, Option(metavar="SIDE", help="Store squares of this size, for inpainting.")] = None,
    grey: Annotated[bool, Option("--grey", help="With --pixels: one channel.")] = False,
    held_out: Annotated[
        int | None, Option(min=0, metavar="N", help="Pairs to hold out.", show_default="a tenth, at most 10,000")
    ] = None,
    test: Annotated[list[str] | None, Option(metavar="INPUT", help="Hold out these pairs instead.")] = None,
    pairs: Annotated[
        int | None, Option(min=0, metavar="N", help="Also keep up to N training rows as pairs.", show_default="0")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Decides the split.", show_default="0")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the shard set that is in --out.")] = False,
    nproc: Workers = None,
    site: Annotated[str | None, Option(metavar="PROFILE", help="Queue the build on Slurm, as a job array.")] = None,
    tasks: Annotated[
        int | None, Option(min=1, metavar="N", help="With --site: the array's size.", show_default="16")
    ] = None,
    logs: Annotated[
        Path | None, Option(metavar="DIR", help="With --site: for scripts and logs.", show_default="build-logs")
    ] = None,
    dry_run: DryRun = False,
    stage: Annotated[str | None, Option(metavar="NAME", help="Do only `scan` or `encode`, for --task.")] = None,
    task: Annotated[
        str, Option(metavar="I/N", envvar="MONGE_DIST_BUILD_TASK", help="With --stage: share I of N, counted from 0.")
    ] = "0/1",
) -> None:
    """Encode captions and photos, and split them into two training sides and held-out pairs."""
    from monge_dist.cluster.inherited import as_in_a_job
    from monge_dist.config.build import BuildSpec
    from monge_dist.config.loading import find_file, override, parse, parse_overrides
    from monge_dist.config.paths import read_toml
    from monge_dist.config.site import load_site

    stated = {
        "inputs": inputs or None,
        "test": test or None,
        "text_emb": _only(text_emb, "--text-emb"),
        "captions": _only(captions, "--captions"),
        "image_emb": _only(image_emb, "--image-emb"),
        "unpaired": unpaired or None,
        "fields": parse_overrides(field or []),
        "clip": clip,
        "pretrained": pretrained,
        "tokens": tokens,
        "pixels": pixels,
        "grey": grey or None,
        "held_out": held_out,
        "pairs": pairs,
        "seed": seed,
    }
    tables = read_toml(find_file(recipe, "shards")) if recipe else {}
    spec = parse(BuildSpec, override(tables, {key: value for key, value in stated.items() if value is not None}))
    stage = stage and stage.lower()
    share = re.fullmatch(r"(\d+)/(\d+)", task)
    if stage not in (None, "scan", "encode") or not share or int(share[1]) >= int(share[2]):
        raise MongeError("--stage is scan or encode, and --task is I/N with I from 0 to N - 1")
    if ((dry_run or tasks or logs) and not site) or (task != "0/1" and not stage):
        raise MongeError("--dry-run, --tasks and --logs need --site, and --task needs --stage")
    if sum(map(bool, (site, nproc, stage))) > 1:
        raise MongeError("--site, --nproc and --stage each share out the work; give only one")

    if site:
        with as_in_a_job(profile := load_site(site)):
            from monge_dist.launch.build import check_clip, plan_build

            planned = plan_build(spec, out, overwrite, None if dry_run else _show)
            if not dry_run:
                check_clip(planned, fetches=False)
        _queue(profile, spec, min(tasks or 16, len(planned.units)), (logs or Path("build-logs")).absolute(), dry_run)
        return

    from monge_dist.launch import build

    if stage:
        getattr(build.plan_build(spec, out, overwrite), stage)(int(share[1]), int(share[2]))
    else:
        build.build(spec, out, overwrite, nproc, _show)
        inspect(out)


def _only(values: list[str] | None, option: str) -> str | None:
    if values and len(values) > 1:
        raise MongeError(f"{option} is given {len(values)} times, and takes one file; join them first")
    return values[0] if values else None


def _show(glimpse: "Glimpse") -> None:
    if glimpse.examples:
        print("first captions:")
    elif not glimpse.has("text"):
        print("the input starts with no captions; see --captions and --field caption=NAME")
    for name, caption in glimpse.examples.items():
        print(printable(f"  {name[-80:]}: {caption[:200]}{'…' * (len(caption) > 200)}"), flush=True)


def _queue(profile: "Site", spec: "BuildSpec", tasks: int, logs: Path, dry_run: bool) -> None:
    from monge_dist.launch.submit import build_jobs, submit_chain

    words, kept = iter(sys.argv[1:]), []
    for word in words:
        if option := _SLURM_OPTIONS.fullmatch(word):
            option[2] or next(words)
        elif word.lower() != "--dry-run":
            kept.append(word)
    jobs = build_jobs(kept, spec, tasks, logs)
    if dry_run:
        print("\n".join(job.script(profile) for job in jobs), end="")
    else:
        submit_chain(jobs, profile)


@app.command()
def inspect(url: ShardsUrl, as_json: Annotated[bool, Option("--json", help="Print the manifest.")] = False) -> None:
    """Describe a shard set from its manifest."""
    from monge_dist.data.shard_reader import ShardSet

    shards = ShardSet(url)
    manifest = shards.manifest
    if as_json:
        print(manifest.model_dump_json(indent=1))
        return
    pixels = manifest.pixels and "pixels " + " × ".join(map(str, manifest.pixels))
    content = pixels or f"CLIP model {manifest.clip or 'not stated'}"
    print(f"{shards.folder}: format version {manifest.format_version}, {content}")
    for name, part in manifest.parts.items():
        megabytes = sum(shard.size for shard in part.shards) / 1e6
        sizes = f"{part.rows:>9} rows {len(part.shards):>4} shards {megabytes:>9.1f} MB"
        print(f"  {name:<6} {sizes}  {', '.join(part.fields)}".rstrip())
    if not pixels:
        print("  dimensions: " + ", ".join(f"{field} {dim}" for field, dim in manifest.dims.items()))
        print("  mean norms: " + ", ".join(f"{field} {norm:.3g}" for field, norm in manifest.norms.items()))
    for verb, counts in (("skipped", manifest.skipped), ("changed", manifest.changed)):
        for cause, count in counts.items():
            print(printable(f"  {verb} {count}: {cause}"))


@app.command()
def verify(url: ShardsUrl) -> None:
    """Read every shard, and check it against the manifest."""
    from monge_dist.data.shard_reader import ShardSet

    shards = ShardSet(url)
    if faults := shards.verify():
        raise MongeError("\n".join(faults))
    print(f"ok: {len(shards.manifest.shards)} shards, {sum(shard.rows for shard in shards.manifest.shards)} rows")
