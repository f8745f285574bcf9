"""What a run will need later, checked before it is queued or starts."""

import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.specifiers import SpecifierSet

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import ArraysRecipe, InpaintingRecipe, Recipe, TextToImageRecipe
from monge_dist.config.specs import EvaluateSpec
from monge_dist.data.manifest import Manifest
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.preflight import is_still_to_repack, open_inputs
from monge_dist.launch.room import check_room
from monge_dist.pretrained.clip_files import clip_weights
from monge_dist.pretrained.decoder_files import DecoderFiles
from monge_dist.pretrained.metric_files import dinov2_weights, inception_weights
from monge_dist.pretrained.weights import DOWNLOAD_HINT, NotDownloaded, Weights

DEEPSPEED_VERSIONS = ">=0.20.4,<0.21"  # as in pyproject.toml: the engine leans on DeepSpeed's internals


@dataclass(frozen=True)
class Need:
    weights: Weights
    metrics: str | None = None  # if set, the run can do without these weights, and loses only these


def check_needs(recipe: Recipe, folder: RunFolder, evaluates: bool, inputs: Any = None, fetches: bool = False) -> None:
    """`inputs` are the recipe's, if they are open already. With `fetches`, what the hub has is downloaded now."""
    if recipe.engine.kind == "deepspeed":
        _check_deepspeed()
    if missing := [name for name in recipe.log.trackers if not find_spec(name)]:
        raise MongeError(f"log.trackers names {missing[0]}, which is not installed; run `pip install {missing[0]}`")
    inputs = inputs or open_if_ready(recipe, folder)
    if is_main_process():
        check_room(recipe, folder, _dims(recipe, inputs))
    for note in meet(needs(recipe, getattr(inputs, "manifest", None), True, evaluates), fetches):
        if is_main_process():
            print(f"note: {note}", file=sys.stderr)


def meet(found: list[Need], fetches: bool) -> list[str]:
    """Refuses if weights that the work depends on are missing. Returns which metrics lack theirs, and why."""
    notes = []
    for need in found:
        try:
            need.weights.provide() if fetches else need.weights.check()
        except MongeError as error:
            fault = f"{error}; {DOWNLOAD_HINT}" if isinstance(error, NotDownloaded) else str(error)
            if not need.metrics:
                raise MongeError(fault) from error
            notes.append(f"{need.metrics} may not be computed: {fault}")
    return notes


def needs(recipe: Recipe, manifest: Manifest | None, trains: bool, evaluates: bool) -> list[Need]:
    """Those that the work depends on come first. Tars that are still to be repacked have no `manifest`."""
    if not isinstance(recipe, TextToImageRecipe | InpaintingRecipe):
        return []
    is_scored = evaluates and recipe.evaluate.images not in (0, 1)
    if isinstance(recipe, InpaintingRecipe):
        return _distance_needs(recipe.evaluate) if is_scored else []
    clip, found = manifest.clip if manifest else None, []
    if manifest and clip and "token_ids" in manifest.dims and recipe.map.kind == "transformer":
        found.append(Need(clip_weights(clip)))
    draws = trains and recipe.log.pictures and (manifest is None or manifest.parts["test"].rows > 1)
    if recipe.decoder.name and (draws or evaluates):
        decoder = DecoderFiles.find(recipe.decoder, clip, manifest.dims["image"] if manifest else None)
        found.append(Need(decoder.weights))
        is_scored |= draws and recipe.log.images > 1
        if decoder.clip and (decoder.runs_clip or is_scored):
            found.append(Need(clip_weights(decoder.clip), None if decoder.runs_clip else "clip_score"))
        found += _distance_needs(recipe.evaluate) if is_scored else []
    return found


def open_if_ready(recipe: Recipe, folder: RunFolder) -> Any:
    """The inputs that tell a run's needs. A login node is no place for repacking tars."""
    if isinstance(recipe, TextToImageRecipe):
        return None if is_still_to_repack(recipe.data, folder) else open_inputs(recipe, folder)
    return open_inputs(recipe, folder) if isinstance(recipe, ArraysRecipe) else None


def _distance_needs(spec: EvaluateSpec) -> list[Need]:
    return [Need(dinov2_weights(spec.dinov2), "frechet_dinov2"), Need(inception_weights(spec.inception), "fid and kid")]


def _dims(recipe: Recipe, inputs: Any) -> tuple[int, int]:
    """The other tasks have points of two or three numbers, or images, whose size the networks hardly feel."""
    if isinstance(recipe, ArraysRecipe):
        return inputs.source.dim, inputs.target.dim
    if isinstance(recipe, TextToImageRecipe) and inputs:
        return inputs.manifest.dims["text"], inputs.manifest.dims["image"]
    return 3, 3


def _check_deepspeed() -> None:
    try:
        version = metadata.version("deepspeed")
    except metadata.PackageNotFoundError:
        version = None
    if not (version and SpecifierSet(DEEPSPEED_VERSIONS).contains(version, prereleases=True)):
        raise MongeError(
            f"engine.kind=deepspeed needs DeepSpeed {DEEPSPEED_VERSIONS}, and {version or 'none'} is installed; "
            f"run `pip install 'deepspeed{DEEPSPEED_VERSIONS}'`, or choose engine.kind=ddp engine.zero_stage=0"
        )
