"""A baseline trained on the one loop, in this process, with nothing saved."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch
from torch import nn

from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.core.protocols import Task
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.world import World
from monge_dist.training.loop import Trainer


@torch.enable_grad()
def train_aside(build: Callable[[BatchShare], Task], recipe: Recipe, device: torch.device) -> nn.Module:
    recipe = recipe.model_copy(update={"engine": EngineSpec(kind="single", precision="fp32", compile=False)})
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        torch.default_generator.manual_seed(recipe.train.seed)
        task = build(BatchShare(recipe.train.batch))
        for stream in task.streams.values():
            stack.enter_context(closing(stream))
        trainer = Trainer(task, Engine(task.networks, recipe, World(device)), recipe)
        stack.enter_context(closing(trainer.feed))
        trainer.run()
        return trainer.result()[0]["map"]
