"""The photos' pixels as two sets of colours, which are then fitted like any two arrays."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from monge_dist import ArrayDistribution, Problem
from monge_dist.config.recipe import LightingRecipe
from monge_dist.data.photo_sets import find_photos, read_photo
from monge_dist.data.photos import on_white
from monge_dist.data.storage import Location

_TRAINING_PIXELS = 1_000_000  # a side
_HELD_OUT_SHARE = 0.1
_MOST_PHOTOS = 500


class PhotoColours:
    """One side. Colours lie between 0 and 1, and the `held_out` pixels are kept from training altogether."""

    def __init__(self, patterns: str | Sequence[str]) -> None:
        files = list(find_photos([patterns] if isinstance(patterns, str) else patterns).values())
        self.files = files[:: -(-len(files) // _MOST_PHOTOS)]
        each = round(_TRAINING_PIXELS / (1 - _HELD_OUT_SHARE) / len(self.files))
        with ThreadPoolExecutor(4) as pool:
            levels = np.concatenate(list(pool.map(lambda file: _some_pixels(file, each), self.files)))
        random = np.random.default_rng(0)
        # Each level is spread over its step, since a density cannot be fitted to atoms.
        colours = (random.permutation(levels) + random.random(levels.shape, np.float32) - 0.5) / 255
        self.held_out, self.training = np.split(colours, [round(_HELD_OUT_SHARE * len(colours))])


def _some_pixels(file: Location, count: int) -> np.ndarray:
    pixels = np.asarray(on_white(read_photo(file))).reshape(-1, 3)
    return pixels[np.random.default_rng(0).choice(len(pixels), min(count, len(pixels)), replace=False)]


class LightingProblem(Problem):
    def __init__(self, recipe: LightingRecipe, _: object = None) -> None:
        self.photos = PhotoColours(recipe.data.source), PhotoColours(recipe.data.target)
        source = ArrayDistribution(self.photos[0].training, role="source photos")
        target = ArrayDistribution(self.photos[1].training, role="target photos")
        super().__init__(source, target, recipe.cost, held_out=recipe.data.held_out, seed=recipe.train.seed)
