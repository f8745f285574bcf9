"""The networks, streams and judge of a population run."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.recipe import PopulationRecipe
from monge_dist.config.specs import CostSpec
from monge_dist.core.costs import geodesic, resolve_cost
from monge_dist.core.globe import Land
from monge_dist.core.protocols import Cost, Task, Verdict
from monge_dist.core.ragged import Rows
from monge_dist.data.batches import to_tensor
from monge_dist.data.noise import PositionNoise
from monge_dist.data.stream import BatchShare, BlockStream, RowBlocks
from monge_dist.evaluation.diagnosis import Diagnosis, diagnose
from monge_dist.evaluation.two_sample import mismatch_verdict, two_sample_test
from monge_dist.networks.building import MapDescription, build_globe_map, vector_network
from monge_dist.networks.standard import StandardPotential
from monge_dist.objectives.best_reply import BestReplies, best_reply_phases
from monge_dist.objectives.saddle import saddle_phases
from monge_dist.tasks.job import Job
from monge_dist.tasks.population.inputs import Globe

_HELD_OUT_SHARE = 0.1
_JUDGED_ROWS = 2000
_LAND_PULL = 0.5  # at 1 it would cancel the reply's pull, and no point could cross a sea
_CLOSE_ENOUGH = 0.005  # radians; nearer than this to its reply, the map's loss is quadratic


def _miss(land: Land) -> Cost:
    """The distance to the reply, and to the land. Without the second, a map between two coasts ends in the sea."""
    distance, inland = partial(geodesic, damping=float(np.cos(_CLOSE_ENOUGH))), land.inland().inland()
    shore = inland if inland.mask.mean() > 0.9 * land.mask.mean() else land  # a coarse grid has no cells to spare

    def miss(mapped: Tensor, replies: Tensor) -> Tensor:
        landed = torch.from_numpy(shore.nearest(mapped.detach().nan_to_num().cpu().numpy())).to(mapped)
        return distance(mapped, replies) + _LAND_PULL * distance(mapped, landed)

    return miss


def build_job(recipe: PopulationRecipe, globe: Globe, share: BatchShare, device: torch.device) -> Job:
    seed, damping = recipe.train.seed, recipe.damping
    description = MapDescription(
        task="population",
        network=recipe.map,
        source_width=3,
        target_width=3,
        on_sphere=True,
        shape=globe.land.mask.shape,
    )
    transport = build_globe_map(description)
    transport.land_bits.copy_(torch.from_numpy(np.packbits(globe.land.mask)))
    potential = StandardPotential(vector_network(recipe.potential, 3, 1), 3, on_sphere=True)

    people, land = (
        globe.people.values.astype(np.float32),
        globe.land.even_points(recipe.data.land_points).astype(np.float32),
    )
    training, held_out = globe.people.split(_HELD_OUT_SHARE, np.random.default_rng(seed))
    noise, blur = PositionNoise(3, (seed, 2), device), float(np.radians(recipe.data.blur))

    def with_noise(rows: Rows) -> Rows:
        return {"x": rows["x"], "noise": noise.offsets(np.asarray(rows["position"]))}

    def blurred(tensors: dict[str, Tensor]) -> Tensor:
        return functional.normalize(tensors["x"] + blur * noise(tensors["noise"]))

    streams = (
        BlockStream(RowBlocks({"x": people}, training), share, (seed, 0), 32, with_noise, blurred),
        BlockStream(RowBlocks({"y": land}), share, (seed, 1), 32, dict, lambda tensors: tensors["y"]),
    )
    cost = resolve_cost(CostSpec(name="geodesic", damping=damping))
    if recipe.objective == "saddle":
        phases = saddle_phases(transport, potential, cost.function, streams, recipe)
    else:
        replies = BestReplies(lambda x, y: (damping * x @ y.T).clamp_(-1, 1).acos_(), to_tensor(land, device))
        phases = best_reply_phases(transport, potential, replies, _miss(globe.land), streams, recipe)

    x, y = to_tensor(people[held_out[:_JUDGED_ROWS]], device), to_tensor(land[:_JUDGED_ROWS], device)

    def score(network: nn.Module) -> dict[str, float]:
        return {"in_sea_percent": 100 * float(1 - globe.land.contains(network(x).cpu().numpy()).mean())}

    def judge(networks: nn.ModuleDict) -> Verdict:
        return mismatch_verdict(networks["map"](x), y)

    def summary(networks: nn.ModuleDict) -> Diagnosis:
        mapped = networks["map"](x)
        found = diagnose(
            cost, float(cost.function(x, mapped).mean()), two_sample_test(mapped, y), None, same_width=True
        )
        return Diagnosis(found.values | score(networks["map"]), found.notes[:-1])  # `evaluate` has the exact optimum

    networks: dict[str, nn.Module] = {"map": transport, "potential": potential}
    task = Task(networks, phases, {"source": streams[0], "target": streams[1]}, {"scores": score}, judge)
    return Job(task, description, summary)
