"""One rank's part in a run: the one place where a recipe becomes a trainer."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from monge_dist.config.loading import public_values
from monge_dist.config.recipe import Recipe
from monge_dist.config.signals import on_stop_signal
from monge_dist.core.hardware import plain_kernels
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.precision import deterministic_kernels
from monge_dist.engines.world import World, join_world
from monge_dist.launch.finishing import finish
from monge_dist.launch.kinds import KINDS
from monge_dist.launch.map_files import read_map
from monge_dist.launch.plan import RunPlan
from monge_dist.maps.transport_map import TransportMap
from monge_dist.solvers.base import Solver
from monge_dist.solvers.validator import Validator
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor, RunMonitor
from monge_dist.training.trackers import Trackers

_MOST_TINY_PRODUCTS = 4_000_000


def assemble(recipe: Recipe, inputs: object, init: str | Path | None) -> tuple[Solver, Validator]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        saved = read_map(init) if init else None
        if saved and not saved.description.closed_form and getattr(recipe, "candidates", ()) is None:
            recipe = recipe.model_copy(update={"candidates": ["network"]})
        solver, validator = KINDS[recipe.task].assemble(recipe, inputs)
        if saved and saved.description.closed_form:
            solver.check_suits(saved.description)
            validator.enter(TransportMap(saved).network)
        elif saved:
            solver.start_from(saved.description, saved.weights)
    solver.description = solver.description.model_copy(update={"task": recipe.task})
    return solver, validator


def _assembled(plan: RunPlan) -> tuple[Solver, Validator]:
    return assemble(plan.recipe, plan.inputs, plan.recipe.train.init and plan.folder.init_file)


@contextmanager
def open_trainer(
    plan: RunPlan, world: World, parts: tuple[Solver, Validator] | None = None
) -> Iterator[tuple[Trainer, Validator]]:
    """The validator has the solver, on the main rank."""
    recipe, folder, (solver, validator) = plan.recipe, plan.folder, parts or _assembled(plan)
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        share = BatchShare(recipe.train.batch, world.rank, world.size, recipe.train.accumulate)
        task = solver.task(validator, share, world.device)
        torch.default_generator.manual_seed(recipe.train.seed + world.rank)  # for dropout in a user's network
        for stream in task.streams.values():
            stack.enter_context(closing(stream))
        engine = Engine(task.networks, recipe, world)
        label = {"description": solver.description.model_dump(mode="json")}
        checkpoints = folder.checkpoints(recipe.checkpoint.url, recipe.checkpoint.keep)
        if _is_tiny(recipe, engine):
            stack.enter_context(plain_kernels())
        trainer = Trainer(task, engine, recipe, checkpoints, _monitor(plan) if world.is_main else Monitor(), label)
        stack.enter_context(closing(trainer.feed))
        yield trainer, validator
        engine.close()


def _is_tiny(recipe: Recipe, engine: Engine) -> bool:
    products = recipe.train.batch * sum(learner.weights.size for learner in engine.learners.values())
    is_plain = engine.world.device.type == "cpu" and engine.dtype == torch.float32 and recipe.task != "inpainting"
    return is_plain and products < _MOST_TINY_PRODUCTS


def _monitor(plan: RunPlan) -> Monitor:
    names = [name for name in plan.recipe.log.trackers if plan.is_kept or name != "tensorboard"]
    project = plan.folder.path.name if plan.is_kept else "monge-dist"
    trackers = Trackers(names, plan.folder.tensorboard, project, public_values(plan.recipe))
    return RunMonitor(trackers, plan.folder.progress_file if plan.is_kept else None)


@torch.enable_grad()
def train_rank(plan: RunPlan, should_stop: Callable[[], bool]) -> bool:
    """Returns whether the run is finished."""
    with (
        deterministic_kernels() if plan.recipe.engine.deterministic else nullcontext(),
        join_world(plan.recipe.engine, plan.joins_launcher) as world,
    ):
        solver, validator = parts = _assembled(plan)
        if not solver.networks:
            return not world.is_main or _compete(plan, solver, validator, world.device, should_stop)
        with open_trainer(plan, world, parts) as (trainer, _):
            return _train(plan, trainer, validator, should_stop)


def _compete(
    plan: RunPlan, solver: Solver, validator: Validator, device: torch.device, should_stop: Callable[[], bool]
) -> bool:
    """A run of closed forms alone has nothing to save, so a signal ends it at once."""
    monitor = _monitor(plan)
    with suppress(KeyboardInterrupt), on_stop_signal(lambda number: signal.default_int_handler(number, None)):
        if not should_stop():
            validator.begin(solver, device)
            finish(plan, monitor, validator, None)
            return True
    monitor.note(state="stopped", step=0)
    monitor.say("stopped; the same command starts again")
    return False


def _train(plan: RunPlan, trainer: Trainer, validator: Validator, should_stop: Callable[[], bool]) -> bool:
    sizes = (f"{name} {sum(p.numel() for p in net.parameters()):,}" for name, net in trainer.task.networks.items())
    trainer.monitor.say(f"training with {trainer.engine}; parameters: {', '.join(sizes)}")
    if not trainer.run(should_stop, plan.deadline):
        trainer.monitor.note(state="stopped")
        trainer.monitor.say(f"stopped and saved at step {trainer.step}; the same command resumes")
        return False
    if trainer.world.is_main:
        finish(plan, trainer.monitor, validator, trainer)
    return True
