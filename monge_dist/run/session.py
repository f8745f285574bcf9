"""One rank's part in a run: the one place where a recipe becomes a trainer."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from monge_dist.config.recipe import Recipe, TextToImageRecipe
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.world import World, join_world
from monge_dist.networks.building import MapDescription
from monge_dist.run.export import save_map
from monge_dist.run.folder import RunFolder
from monge_dist.tasks import text_to_image
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor, RunMonitor


@contextmanager
def open_trainer(recipe: Recipe, folder: RunFolder, world: World) -> Iterator[tuple[Trainer, MapDescription]]:
    share = BatchShare(recipe.train.batch, world.rank, world.size, recipe.train.accumulate)
    assert isinstance(recipe, TextToImageRecipe)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        task, description = text_to_image.build_task(recipe, share, world.device)
    with ExitStack() as stack:
        for stream in task.streams.values():
            stack.enter_context(closing(stream))
        monitor = RunMonitor(folder.tensorboard) if world.is_main else Monitor()
        yield (
            Trainer(task, Engine(task.networks, recipe, world), recipe, folder.checkpoints(recipe), monitor),
            description,
        )


def train_rank(recipe: Recipe, folder: RunFolder, stop: threading.Event) -> bool:
    """Returns whether the run is finished."""
    with join_world(recipe.engine) as world, open_trainer(recipe, folder, world) as (trainer, description):
        sizes = (f"{name} {sum(p.numel() for p in net.parameters()):,}" for name, net in trainer.task.networks.items())
        trainer.monitor.say(f"training with {trainer.engine}; parameters: {', '.join(sizes)}")
        finished = trainer.run(stop.is_set)
        if finished and world.is_main:
            save_map(trainer.average.network, description, trainer.step, Location.of(folder.map_file))
        trainer.monitor.say(
            f"finished at step {trainer.step}; the map is in {folder.map_file}"
            if finished
            else f"stopped and saved at step {trainer.step}; the same command resumes"
        )
        return finished
