"""The photos' pixels as two sets of colours, which are then fitted like any two arrays."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from monge_dist.config.recipe import LightingRecipe
from monge_dist.core.costs import resolve_cost
from monge_dist.core.protocols import Verdict
from monge_dist.data.photo_sets import find_photos, read_photo
from monge_dist.data.photos import on_white
from monge_dist.data.samples import Samples
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from monge_dist.evaluation.metrics import sliced_wasserstein
from monge_dist.tasks import arrays
from monge_dist.tasks.array_inputs import ArrayInputs
from monge_dist.tasks.job import Job

_TRAINING_PIXELS = 1_000_000  # a side
_HELD_OUT_SHARE = 0.1
_MOST_PHOTOS = 500
_JUDGED_PIXELS = 30_000


class PhotoColours:
    """One side. Colours lie between 0 and 1, and the `held_out` pixels are kept from training altogether."""

    def __init__(self, patterns: str | Sequence[str], role: str) -> None:
        files = list(find_photos([patterns] if isinstance(patterns, str) else patterns).values())
        self.files = files[:: -(-len(files) // _MOST_PHOTOS)]
        each = round(_TRAINING_PIXELS / (1 - _HELD_OUT_SHARE) / len(self.files))
        with ThreadPoolExecutor(4) as pool:
            levels = np.concatenate(list(pool.map(lambda file: _some_pixels(file, each), self.files)))
        random = np.random.default_rng(0)
        # Each level is spread over its step, since a density cannot be fitted to atoms.
        colours = (random.permutation(levels) + random.random(levels.shape, np.float32) - 0.5) / 255
        self.held_out, training = np.split(colours, [round(_HELD_OUT_SHARE * len(colours))])
        self.samples = replace(Samples.read(training, None, role), origin=f"the {role} photos")


def _some_pixels(file: Location, count: int) -> np.ndarray:
    pixels = np.asarray(on_white(read_photo(file))).reshape(-1, 3)
    return pixels[np.random.default_rng(0).choice(len(pixels), min(count, len(pixels)), replace=False)]


class LightingInputs(ArrayInputs):
    def __init__(self, recipe: LightingRecipe) -> None:
        self.sides = PhotoColours(recipe.data.source, "source"), PhotoColours(recipe.data.target, "target")
        super().__init__(self.sides[0].samples, self.sides[1].samples, resolve_cost(recipe.cost))


def open_inputs(recipe: LightingRecipe, _: object) -> LightingInputs:
    return LightingInputs(recipe)


def build_job(recipe: LightingRecipe, inputs: LightingInputs, share: BatchShare, device: torch.device) -> Job:
    job = arrays.build_job(recipe, inputs, share, device)
    x, y = (torch.from_numpy(side.values[:_JUDGED_PIXELS]).to(device) for side in (inputs.source, inputs.target))

    def judge(networks: nn.ModuleDict) -> Verdict:
        """By the distance of the colours. A blown-out sky is an atom, and on atoms the duality gaps mislead."""
        distance = sliced_wasserstein(networks["map"](x).clamp(0, 1), y, directions=32)
        return Verdict.of_error(distance)

    description = job.description.model_copy(update={"task": "lighting"})
    return replace(job, task=replace(job.task, judge=judge), description=description, draw=None)
