"""The colour map beside the linear colour transfer, on held-out pixels."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.apps.lighting.apply import ColourTable
from monge_dist.apps.lighting.inputs import LightingProblem
from monge_dist.config.recipe import LightingRecipe
from monge_dist.core.gaussian import Gaussian
from monge_dist.data.photo_sets import read_photo
from monge_dist.data.photos import on_white
from monge_dist.engines.world import World
from monge_dist.metrics.baselines import gaussian_map
from monge_dist.metrics.estimates import Estimate
from monge_dist.metrics.paired import sliced_wasserstein
from monge_dist.metrics.pictures import picture_grid
from monge_dist.metrics.report import Report

_SHOWN_PHOTOS = 4
_CELL = (256, 144)


@torch.no_grad()
def report(_: LightingRecipe, inputs: LightingProblem, transport: TransportMap, world: World) -> Report:
    a, b = (Gaussian.fit([torch.from_numpy(side.training)]) for side in inputs.photos)
    maps: dict[str, Callable[[Tensor], Tensor]] = {
        "identity": lambda colours: colours,
        "linear": lambda colours: gaussian_map(a, b, 1e-6, colours),
        "ours": transport,
    }
    x, y = (torch.from_numpy(side.held_out).to(world.device) for side in inputs.photos)
    note = "The distance to the target's colours is in 8-bit levels, on pixels that training did not see."
    found = Report("Lighting", notes=[note], facts={"held_out_pixels": min(len(x), len(y))})
    for name, move in maps.items():
        with found.attempt(name):
            distance = sliced_wasserstein(move(x).clamp(0, 1), y.clamp(0, 1))
            found.scores[name] = {"sliced_wasserstein": Estimate(255 * distance)}
    tables = {name: ColourTable(maps[name], world.device) for name in found.scores}
    found.draw("grid", "Source photos under each colour map.", lambda: _grid(inputs, tables))
    return found


def _grid(inputs: LightingProblem, tables: dict[str, ColourTable]) -> Image.Image:
    sources, targets = (side.files[:: -(-len(side.files) // _SHOWN_PHOTOS)] for side in inputs.photos)
    photos = [on_white(read_photo(file)) for file in sources]
    columns = {name: [table.relit(photo) for photo in photos] for name, table in tables.items()}
    columns["target lighting"] = [on_white(read_photo(file)) for file in targets[: len(photos)]]
    return picture_grid([file.name for file in sources], columns, "", _CELL)
