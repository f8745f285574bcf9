"""`shards build`: from the user's files to a shard set."""

import hashlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from monge_dist.config.build import BuildSpec
from monge_dist.config.clip import DEFAULT_CLIP, ClipId
from monge_dist.config.errors import MongeError, printable
from monge_dist.config.specs import FieldNames
from monge_dist.core.gpus import gpu_count, take_gpu
from monge_dist.data.building import Build, Converter
from monge_dist.data.converters import ClipConverter, PixelConverter
from monge_dist.data.manifest import Manifest
from monge_dist.data.shard_folder import ShardFolder
from monge_dist.data.sources.files import TAR_EXTENSIONS
from monge_dist.data.sources.glimpse import Glimpse
from monge_dist.data.sources.sample_units import first_kinds
from monge_dist.data.sources.samples import Reading
from monge_dist.data.storage import Location, expand
from monge_dist.launch.build_inputs import glimpse_of, input_units
from monge_dist.launch.launcher import check_nproc, launch
from monge_dist.pretrained.clip_files import require_clip

if TYPE_CHECKING:
    from monge_dist.core.encoder import Encoder

Show = Callable[[Glimpse], None]
"""Tells the user what was understood, before the long work."""


def plan_build(spec: BuildSpec, out: str, overwrite: bool = False, show: Show | None = None) -> Build:
    """Refuses what can be refused without reading much."""
    ShardFolder(folder := Location.of(out)).check_free(overwrite)
    units = input_units(spec)
    glimpse = glimpse_of(spec, units) if not spec.pixels or spec.fields.model_fields_set else Glimpse()
    converter: Converter = PixelConverter(spec.pixels, spec.grey) if spec.pixels else _clip_converter(spec, glimpse)
    if show and not spec.pixels:
        show(glimpse)
    return Build(units, converter, folder, spec.held_out, spec.seed, spec.pairs)


def build(
    spec: BuildSpec, out: str, overwrite: bool = False, nproc: int | None = None, show: Show | None = None
) -> None:
    """Does whatever is left to do."""
    planned = plan_build(spec, out, overwrite, show)
    check_nproc(nproc, None, gpu_count() if _clip_to_run(planned) else 0)
    check_clip(planned, fetches=True)

    def run(stage: str) -> None:
        if (workers := min(nproc or 1, len(planned.units))) > 1:
            launch(partial(_as_worker, spec, out, overwrite, stage), workers)
        else:
            getattr(planned, stage)()

    try:
        run("scan")
        planned.pair_limit  # noqa: B018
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
    spec = spec.model_copy(update={"fields": FieldNames(**spec.fields.model_dump(exclude_defaults=True))})
    kinds = partial(first_kinds, reading=Reading.of(spec.fields))
    names = {name for order in (tars, tars[::-1]) for name in next(filter(None, map(kinds, order)), ())}
    if not any(f".{name}".endswith((f".{spec.fields.text}", f".{spec.fields.image}")) for name in names):
        raise MongeError(
            f"{' '.join(spec.inputs[:3])} has samples with {', '.join(sorted(names)) or 'nothing'}; "
            "name the embeddings with data.fields.text and data.fields.image, or encode photos with `shards build`"
        )
    # Encoded anew, such tars keep their names and sizes, so some of their content counts too.
    beginnings = [hashlib.sha256(tar.read(0, 2**16)).digest() for tar in tars[:: 1 + len(tars) // 16]]
    identity = repr([spec.fields, [(tar.name, tar.info()["size"]) for tar in tars], beginnings])
    out = str(run_folder / f"shards-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
    return out, partial(_repack, spec, out)


def _repack(spec: BuildSpec, out: str) -> None:
    build(spec, out)
    for cause, count in Manifest.read(Location.of(out)).skipped.items():
        print(printable(f"  skipped {count}: {cause}"), file=sys.stderr)


def _tars_in(folder: Location) -> list[Location]:
    return [folder / name for name in sorted(folder.sizes()) if name.lower().endswith(TAR_EXTENSIONS)]


def _as_worker(spec: BuildSpec, out: str, overwrite: bool, stage: str) -> bool:
    getattr(plan_build(spec, out, overwrite), stage)(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return True


def _clip_converter(spec: BuildSpec, glimpse: Glimpse) -> ClipConverter:
    has_bare_captions = any("caption" in kind and "text" not in kind for kind in glimpse.kinds)
    tokens = spec.tokens or ("encodings" if has_bare_captions or not glimpse.has("text") else "none")
    if spec.tokens in ("encodings", "ids") and not glimpse.has("tokens", "caption"):
        raise MongeError(f"--tokens {spec.tokens} needs captions, and the input has none")
    needs_clip = has_bare_captions or glimpse.has("photo") or spec.tokens in ("encodings", "ids")
    dims = {f"the {field} embeddings": dim for field, dim in glimpse.dims.items()}
    clip = None
    if needs_clip or spec.clip or spec.pretrained:
        from monge_dist.nn.clip import embedding_dim, identify_clip

        clip = identify_clip(spec.clip or DEFAULT_CLIP, spec.pretrained)
        dims[f"the CLIP model {clip} (see --clip)"] = embedding_dim(clip)
    if len(set(dims.values())) > 1:
        files = {"the image embeddings": spec.image_emb, "the text embeddings": spec.text_emb}
        listing = " and ".join(f"{files.get(name) or name} has dimension {dim}" for name, dim in dims.items())
        raise MongeError(f"{listing}; they must be equal")
    runs_clip = needs_clip or (clip is not None and glimpse.has("caption"))  # to check embeddings
    return ClipConverter(clip, tokens, partial(_load_encoder, clip), runs_clip)


def _load_encoder(clip: ClipId | None) -> "Encoder":
    from monge_dist.nn.clip import ClipEncoder

    if clip is None:
        raise MongeError("some of the input needs a CLIP model to encode it; name one with --clip")
    if gpus := gpu_count():
        take_gpu(gpus)
    require_clip(clip)
    return ClipEncoder(clip)
