"""The `shards` commands."""

from typing import Annotated

from typer import Argument, Option, Typer

from monge_dist.config.errors import MongeError

app = Typer(help="Build, describe and check WebDataset shards of CLIP encodings.", no_args_is_help=True)

ShardsUrl = Annotated[str, Argument(metavar="URL", help="A shard set: a folder or an fsspec URL.")]


@app.command()
def build(
    out: Annotated[str, Option(metavar="URL", help="A new or empty folder, or an fsspec URL.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="img2dataset tars: files, folders or patterns.")
    ] = None,
    text_emb: Annotated[str | None, Option(metavar="FILE", help="Pooled text embeddings, one per row.")] = None,
    captions: Annotated[str | None, Option(metavar="FILE", help="Captions, one per line, to be encoded.")] = None,
    image_emb: Annotated[str | None, Option(metavar="FILE", help="Raw image embeddings, one per row.")] = None,
    unpaired: Annotated[bool, Option("--unpaired", help="The two files are independent sets, not pairs.")] = False,
    clip: Annotated[str | None, Option(metavar="NAME", help="An open_clip model.", show_default="ViT-L-14")] = None,
    pretrained: Annotated[str | None, Option(metavar="TAG", help="Its weights.", show_default="openai")] = None,
    held_out: Annotated[
        int | None, Option(min=0, metavar="N", help="Pairs to hold out.", show_default="a tenth, at most 10,000")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Decides the split.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the shard set that is in --out.")] = False,
) -> None:
    """Encode captions and photos, and split them into text, image and held-out parts."""
    from monge_dist.run.build import BuildOptions, build_from_arrays, build_from_photos

    options = BuildOptions(out, clip, pretrained, held_out, seed, overwrite)
    if unpaired and held_out:
        raise MongeError("--held-out needs pairs, and --unpaired says that there are none")
    if inputs and not (text_emb or captions or image_emb or unpaired):
        build_from_photos(inputs, options)
    elif not inputs and image_emb and bool(text_emb) != bool(captions):
        build_from_arrays(text_emb or captions or "", bool(captions), image_emb, unpaired, options)
    else:
        raise MongeError("give either tars as INPUT, or --image-emb with one of --text-emb and --captions")
    inspect(out)


@app.command()
def inspect(url: ShardsUrl, as_json: Annotated[bool, Option("--json", help="Print the manifest.")] = False) -> None:
    """Describe a shard set from its manifest."""
    from monge_dist.data.shard_reader import ShardSet

    shards = ShardSet(url)
    manifest = shards.manifest
    if as_json:
        print(manifest.model_dump_json(indent=1))
        return
    print(f"{shards.folder}: format version {manifest.format_version}, CLIP model {manifest.clip or 'not stated'}")
    for name, part in manifest.parts.items():
        megabytes = sum(shard.size for shard in part.shards) / 1e6
        sizes = f"{part.rows:>9} rows {len(part.shards):>4} shards {megabytes:>9.1f} MB"
        print(f"  {name:<5} {sizes}  {', '.join(part.fields)}".rstrip())
    print("  widths: " + ", ".join(f"{field} {width}" for field, width in manifest.widths.items()))
    print("  mean norms: " + ", ".join(f"{field} {norm:.3g}" for field, norm in manifest.norms.items()))
    for cause, count in manifest.skipped.items():
        print(f"  skipped {count}: {cause}")


@app.command()
def verify(url: ShardsUrl) -> None:
    """Read every shard, and check it against the manifest."""
    from monge_dist.data.shard_reader import ShardSet

    shards = ShardSet(url)
    if faults := shards.verify():
        raise MongeError("\n".join(faults))
    parts = shards.manifest.parts.values()
    print(f"ok: {sum(len(part.shards) for part in parts)} shards, {sum(part.rows for part in parts)} rows")
