"""`shards build`: from the user's files to a shard set."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monge_dist.config.build import BuildSpec
from monge_dist.config.clip import DEFAULT_CLIP, ClipId
from monge_dist.config.errors import MongeError
from monge_dist.core.gpus import gpu_count, take_gpu
from monge_dist.core.ragged import Rows, row_count
from monge_dist.data.building import Build, Converter
from monge_dist.data.clip_files import require_clip
from monge_dist.data.converters import ClipConverter, PixelConverter
from monge_dist.data.shard_folder import ShardFolder
from monge_dist.data.sources.arrays import Side, array_units
from monge_dist.data.sources.caption_tables import TABLE_EXTENSIONS
from monge_dist.data.sources.discovery import find_units
from monge_dist.data.sources.tars import TAR_EXTENSIONS, first_fields
from monge_dist.data.sources.unit import TEXT_SIDE, Tally, Unit
from monge_dist.data.storage import Location, expand
from monge_dist.run.launcher import check_nproc, launch

if TYPE_CHECKING:
    from monge_dist.core.encoder import Encoder


def plan_build(spec: BuildSpec, out: str, overwrite: bool = False) -> Build:
    """Refuses what can be refused without reading much."""
    ShardFolder(folder := Location.of(out)).check_free(overwrite)
    units = input_units(spec)
    converter: Converter = PixelConverter(spec.pixels, spec.grey) if spec.pixels else _clip_converter(spec, units)
    return Build(units, converter, folder, spec.held_out, spec.seed)


def build(spec: BuildSpec, out: str, overwrite: bool = False, nproc: int | None = None) -> None:
    """Does whatever is left to do."""
    planned = plan_build(spec, out, overwrite)
    check_nproc(nproc, None, gpu_count() if _clip_to_run(planned) else 0)
    check_clip(planned, fetches=True)

    def run(stage: str) -> None:
        if (workers := min(nproc or 1, len(planned.units))) > 1:
            launch(partial(_as_worker, spec, out, overwrite, stage), workers)
        else:
            getattr(planned, stage)()

    try:
        run("scan")
        planned.split  # noqa: B018
    except MongeError:
        if not planned.has_encoded:
            planned.discard()
        raise
    run("encode")
    planned.finish()


def check_clip(planned: Build, fetches: bool) -> None:
    if clip := _clip_to_run(planned):
        require_clip(clip, fetches)


def _clip_to_run(planned: Build) -> ClipId | None:
    converter = planned.converter
    if isinstance(converter, ClipConverter) and converter.runs_clip and not planned.is_encoded:
        return converter.clip
    return None


def repacking(spec: BuildSpec, run_folder: Path) -> tuple[str, Callable[[], None]]:
    """Where these tars of stored encodings go in a run folder, and the work that puts them there."""
    tars = [tar for found in expand(spec.inputs) for tar in ([found] if found.is_file() else _tars_in(found))]
    names = {name for tar in tars[:1] + tars[-1:] for name in first_fields(tar)}
    if not names & {spec.fields.text, spec.fields.image}:
        raise MongeError(
            f"{' '.join(spec.inputs[:3])} has samples with {', '.join(sorted(names)) or 'nothing'}; "
            "name the embeddings with data.fields.text and data.fields.image, or encode photos with `shards build`"
        )
    # Encoded anew, such tars keep their names and sizes, so some of their content counts too.
    beginnings = [hashlib.sha256(tar.read(0, 2**16)).digest() for tar in tars[:: 1 + len(tars) // 16]]
    identity = repr([spec.fields, [(tar.name, tar.info()["size"]) for tar in tars], beginnings])
    out = str(run_folder / f"shards-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
    return out, partial(build, spec, out)


def _tars_in(folder: Location) -> list[Location]:
    return [folder / name for name in sorted(folder.sizes()) if name.lower().endswith(TAR_EXTENSIONS)]


def _as_worker(spec: BuildSpec, out: str, overwrite: bool, stage: str) -> bool:
    getattr(plan_build(spec, out, overwrite), stage)(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return True


def input_units(spec: BuildSpec) -> list[Unit]:
    has_table = bool(spec.inputs and spec.captions and not spec.unpaired)
    if has_table and Location.of(spec.captions or "").suffix not in TABLE_EXTENSIONS:
        raise MongeError(
            f"with INPUT, --captions is a table that names the images ({', '.join(TABLE_EXTENSIONS)}), "
            "or a list that is --unpaired"
        )
    texts = [Side.of_captions(spec.captions)] if spec.captions and not has_table else []
    texts += [Side.of_embeddings(spec.text_emb, "text")] if spec.text_emb else []
    images = [Side.of_embeddings(spec.image_emb, "image")] if spec.image_emb else []
    units = find_units(spec.inputs, spec.fields, spec.captions if has_table else None)
    if spec.unpaired:
        units = [replace(unit, chunks=partial(_images_alone, unit)) for unit in units]
        units += [*(array_units(images) if images else ()), *array_units(texts)]
    elif images:
        units += array_units(texts + images)
    return units + [replace(unit, is_test=True) for unit in find_units(spec.test, spec.fields)]


def _images_alone(unit: Unit, skipped: Tally) -> Iterator[Rows]:
    for rows in unit.chunks(skipped):
        if "photo" in rows or "image" in rows:
            yield {name: column for name, column in rows.items() if name not in TEXT_SIDE}
        else:
            skipped["no image"] += row_count(rows)


def _clip_converter(spec: BuildSpec, units: Sequence[Unit]) -> ClipConverter:
    training, given = ([unit for unit in units if unit.is_test == is_test] for is_test in (False, True))
    samples = [_first_rows(some) for some in (training, training[::-1][: len(training) - 1], given)]
    has_bare_captions = any("caption" in rows and "text" not in rows for rows in samples)
    tokens = spec.tokens or (
        "encodings" if has_bare_captions or not any("text" in rows for rows in samples) else "none"
    )
    if spec.tokens in ("encodings", "ids") and not any(
        "tokens" in r or any(np.asarray(r.get("caption", []))) for r in samples
    ):
        raise MongeError(f"--tokens {spec.tokens} needs captions, and the input has none")
    needs_clip = has_bare_captions or any("photo" in rows for rows in samples) or spec.tokens in ("encodings", "ids")
    widths = {
        f"the {field} embeddings": np.asarray(rows[field]).shape[1]
        for rows in samples
        for field in ("image", "text")
        if field in rows
    }
    clip = None
    if needs_clip or spec.clip or spec.pretrained:
        from monge_dist.networks.clip import embedding_width, identify_clip

        clip = identify_clip(spec.clip or DEFAULT_CLIP, spec.pretrained)
        widths[f"the CLIP model {clip} (see --clip)"] = embedding_width(clip)
    if len(set(widths.values())) > 1:
        files = {"the image embeddings": spec.image_emb, "the text embeddings": spec.text_emb}
        listing = " and ".join(f"{files.get(name) or name} has width {width}" for name, width in widths.items())
        raise MongeError(f"{listing}; they must be equal")
    runs_clip = needs_clip or (clip is not None and any("caption" in rows for rows in samples))  # to check embeddings
    return ClipConverter(clip, tokens, partial(_load_encoder, clip), runs_clip)


def _first_rows(units: Sequence[Unit]) -> Rows:
    return next((rows for unit in units for rows in unit.chunks(Counter()) if row_count(rows)), {})


def _load_encoder(clip: ClipId | None) -> "Encoder":
    from monge_dist.networks.clip import ClipEncoder

    if clip is None:
        raise MongeError("some of the input needs a CLIP model to encode it; name one with --clip")
    if gpus := gpu_count():
        take_gpu(gpus)
    require_clip(clip)
    return ClipEncoder(clip)
