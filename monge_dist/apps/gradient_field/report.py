"""The run's network, and all four kinds at its size and budget."""

from itertools import count, takewhile

import torch
from matplotlib.colors import LogNorm
from PIL import Image
from torch import nn
from tqdm import tqdm

from monge_dist import TransportMap
from monge_dist.apps.gradient_field.training import assemble, decibels, grid_errors
from monge_dist.config.recipe import GradientFieldRecipe
from monge_dist.config.specs import MONOTONE_KINDS, NetworkSpec
from monge_dist.core.protocols import Task
from monge_dist.data.stream import BatchShare
from monge_dist.engines.world import World
from monge_dist.metrics.canvas import new_figure, rendered
from monge_dist.metrics.estimates import Estimate
from monge_dist.metrics.report import Report
from monge_dist.nn.building import vector_network
from monge_dist.training.aside import train_aside


def report(recipe: GradientFieldRecipe, _: object, transport: TransportMap, world: World) -> Report:
    found, spec = Report("Gradient field"), recipe.evaluate
    shown: dict[str, nn.Module] = {"ours": transport}
    found.scores["ours"] = {"error_db": Estimate(decibels(transport)), "parameters": Estimate(_size(transport))}
    for kind in tqdm(MONOTONE_KINDS, "comparing", disable=None) if spec.seeds else ():
        with found.attempt(kind):
            network = _largest_within(recipe.map.model_copy(update={"kind": kind}), max(_size(transport), 30))
            trained = [_train(recipe, network, seed, world.device) for seed in range(spec.seeds)]
            errors = torch.tensor(list(map(decibels, trained)))
            shown[kind] = trained[0]
            found.scores[kind] = {
                "error_db": Estimate(float(errors.mean())),
                "parameters": Estimate(_size(trained[0])),
                "best_db": Estimate(float(errors.min())),
                "worst_db": Estimate(float(errors.max())),
            }
    found.facts.update(compared_seeds=spec.seeds, compared_steps=spec.steps)
    found.notes.append(
        f"Each kind is the mean of {spec.seeds} seeds of {spec.steps} steps, with the run's other settings."
    )
    found.draw("errors", "The squared error over the unit square, for seed 0.", lambda: _error_maps(shown))
    return found


def _size(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _largest_within(spec: NetworkSpec, parameters: int) -> NetworkSpec:
    wider = (spec.model_copy(update={"width": width}) for width in count(2))
    fitting = takewhile(lambda tried: _size(vector_network(tried, 2, 2)) <= parameters, wider)
    return [spec.model_copy(update={"width": 1}), *fitting][-1]


def _train(recipe: GradientFieldRecipe, network: NetworkSpec, seed: int, device: torch.device) -> nn.Module:
    train = recipe.train.model_copy(update={"seed": seed, "steps": recipe.evaluate.steps, "max_seconds": None})
    own = recipe.model_copy(update={"map": network, "train": train})

    def build(share: BatchShare) -> Task:
        solver, validator = assemble(own, None)
        return solver.task(validator, share, device)

    return train_aside(build, own, device)


def _error_maps(networks: dict[str, nn.Module]) -> Image.Image:
    figure = new_figure(2.2 * len(networks) + 1, 2.6)
    panels = figure.subplots(1, len(networks), sharey=True, squeeze=False)[0]
    for panel, (name, network) in zip(panels, networks.items(), strict=True):
        image = panel.imshow(
            grid_errors(network).T.numpy(), origin="lower", extent=(0, 1, 0, 1), norm=LogNorm(1e-9, 1e-2)
        )
        panel.set(title=f"{name}: {decibels(network):.1f} dB", xlabel="$x_1$")
    panels[0].set_ylabel("$x_2$")
    figure.colorbar(image, ax=panels)
    return rendered(figure)
