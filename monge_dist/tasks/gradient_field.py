"""A network fitted to the gradient of F = x₁⁴ + x₁²/2 + x₁x₂/2 + 3x₂²/2 − x₂³/3 on the unit square."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.protocols import Task, Verdict
from monge_dist.data.stream import BatchShare, BlockStream, RowBlocks
from monge_dist.evaluation.diagnosis import Diagnosis
from monge_dist.networks.building import MapDescription, build_standard_map
from monge_dist.objectives.regression import regression_phases
from monge_dist.tasks.job import Job

GRID_SIDE = 100
_TRAINING_POINTS = 2**17
_JUDGED_POINTS = 4096
_LEEWAY_DECIBELS = 1


def true_gradient(x: Tensor) -> Tensor:
    a, b = x.unbind(-1)
    return torch.stack([4 * a**3 + a + b / 2, a / 2 + 3 * b - b**2], dim=-1)


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().sum(dim=-1)


@torch.no_grad()
def grid_errors(network: nn.Module) -> Tensor:
    """Squared, [x₁, x₂], on a grid that takes in the square's edges."""
    axis = torch.linspace(0, 1, GRID_SIDE, device=next(network.parameters()).device)
    grid = torch.cartesian_prod(axis, axis)
    return squared_error(network(grid), true_gradient(grid)).view(GRID_SIDE, GRID_SIDE).cpu()


def decibels(network: nn.Module) -> float:
    return 10 * float(grid_errors(network).mean().log10())


def open_inputs(*_: object) -> SimpleNamespace:
    return SimpleNamespace(fingerprint="gradient field")


def build_job(recipe: Recipe, _: object, share: BatchShare, device: torch.device) -> Job:
    points = np.random.default_rng(recipe.train.seed).random((_TRAINING_POINTS, 2), np.float32)
    description = MapDescription(
        task="gradient_field", network=recipe.map, source_width=2, target_width=2, on_sphere=False
    )
    transport = build_standard_map(description)
    for units, values in (
        (transport.source, torch.from_numpy(points)),
        (transport.target, true_gradient(torch.from_numpy(points))),
    ):
        units.match(moments := Gaussian.fit([values]))
        units.spread.fill_(moments.spread)  # one scale for both columns, or the map would be no gradient

    def with_answers(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["x"], true_gradient(tensors["x"])

    def score(network: nn.Module) -> dict[str, float]:
        return {"error_db": decibels(network)}

    judged = torch.from_numpy(points[:_JUDGED_POINTS]).to(device)

    def judge(networks: nn.ModuleDict) -> Verdict:
        error = squared_error(networks["map"](judged), true_gradient(judged)).mean()
        return Verdict.of_error(10 * float(error.log10()), _LEEWAY_DECIBELS)

    stream = BlockStream(RowBlocks({"x": points}), share, (recipe.train.seed,), 128, dict, with_answers)
    phases = regression_phases(transport, squared_error, stream, recipe)
    task = Task({"map": transport}, phases, {"points": stream}, {"scores": score}, judge)
    return Job(task, description, lambda networks: Diagnosis(score(networks["map"]), []))
