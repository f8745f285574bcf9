"""Room on the disk for a run's checkpoints. It counts weights without torch, so that `submit` stays quick."""

import math
import shutil
from itertools import pairwise
from pathlib import Path

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import MONOTONE_KINDS, NetworkSpec
from monge_dist.launch.folder import RunFolder


def check_room(recipe: Recipe, folder: RunFolder, dims: tuple[int, int]) -> None:
    """`dims` are the source's and the target's. A remote store does not tell its room."""
    checkpoints = folder.checkpoints(recipe.checkpoint.url)
    if not checkpoints.folder.is_local:
        return
    place = Path(checkpoints.folder.path)
    disk = shutil.disk_usage(next(there for there in (place, *place.parents) if there.exists()))
    size = checkpoint_bytes(recipe, dims)
    # The newest, the best, and one that is being written. One that a stop asks for holds the last good state too.
    count = min(recipe.checkpoint.keep + 2, math.ceil(recipe.train.steps / recipe.checkpoint.every))
    needed = (count + 1) * size - sum(saved.info()["size"] for _, saved in checkpoints.newest_first())
    if disk.total and disk.free < needed:  # some network file systems give 0 for everything
        raise MongeError(
            f"{place} has {_spelled(disk.free)} free, and the checkpoints need {_spelled(needed)} more, at about "
            f"{_spelled(size)} each; make room, lower checkpoint.keep, or set checkpoint.url"
        )


def checkpoint_bytes(recipe: Recipe, dims: tuple[int, int]) -> int:
    """Each weight is there in fp32 with two moments and its average, and as it was kept.

    It leaves out small things, such as biases and SOAP's preconditioners.
    """
    source, target = dims
    objective = getattr(recipe, "objective", "saddle")
    if objective == "two_way":
        weights = 2 * _weights(recipe.map, source, 1)
    else:
        has_potential = objective != "likelihood" and recipe.task != "gradient_field"
        heads = 130 * getattr(recipe, "mixture", 0) * (objective == "entropic")  # of each Gaussian, at the most
        weights = _weights(recipe.map, source, target + heads) + has_potential * _weights(recipe.potential, target, 1)
    closed_form = 0 if recipe.map.kind == "conv" else (source + target) * target
    return 4 * (5 * weights + 3 * closed_form)


def _weights(spec: NetworkSpec, inputs: int, outputs: int) -> int:
    width, layers = spec.width, spec.layers
    if spec.kind == "conv":
        levels = pairwise(width * min(2**level, 8) for level in range(layers))
        return sum(9 * a * b if outputs == 1 else 10 * a * b + 9 * (a * a + b * b) for a, b in levels)
    if spec.kind in ("gated", "transformer"):
        attention = 2 * (spec.heads + 1) * spec.head_width * (spec.kind == "transformer")
        return width * (layers * (round(3 * spec.feed_forward * width) + attention) + inputs + outputs)
    if spec.kind in MONOTONE_KINDS:
        return layers * width * inputs
    return width * ((layers - 1) * width + inputs + outputs)


def _spelled(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
