"""One rank's part in a run: the one place where a recipe becomes a trainer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import public_values
from monge_dist.config.recipe import Recipe
from monge_dist.core.hardware import plain_kernels
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.precision import deterministic_kernels
from monge_dist.engines.world import World, join_world
from monge_dist.launch.export import read_map
from monge_dist.launch.kinds import KINDS
from monge_dist.launch.plan import RunPlan
from monge_dist.maps.saved import SavedMap
from monge_dist.metrics.two_sample import BROKEN_MISMATCH
from monge_dist.solvers.base import Solver
from monge_dist.solvers.validator import Validator
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor, RunMonitor
from monge_dist.training.trackers import Trackers

_MOST_TINY_PRODUCTS = 4_000_000
_GOT_WORSE = "training only made the map worse"


def assemble(recipe: Recipe, inputs: object, init: str | Path | None) -> tuple[Solver, Validator]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        solver, validator = KINDS[recipe.task].assemble(recipe, inputs)
        if init:
            saved = read_map(init)
            solver.start_from(saved.description, saved.weights)
    solver.description = solver.description.model_copy(update={"task": recipe.task})
    return solver, validator


@contextmanager
def open_trainer(plan: RunPlan, world: World) -> Iterator[tuple[Trainer, Validator]]:
    """The validator has the solver, on the main rank."""
    recipe, folder = plan.recipe, plan.folder
    solver, validator = assemble(recipe, plan.inputs, recipe.train.init and folder.init_file)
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
        open_trainer(plan, world) as (trainer, validator),
    ):
        sizes = (f"{name} {sum(p.numel() for p in net.parameters()):,}" for name, net in trainer.task.networks.items())
        trainer.monitor.say(f"training with {trainer.engine}; parameters: {', '.join(sizes)}")
        if not trainer.run(should_stop, plan.deadline):
            trainer.monitor.note(state="stopped")
            trainer.monitor.say(f"stopped and saved at step {trainer.step}; the same command resumes")
            return False
        if world.is_main:
            _finish(plan, trainer, validator)
        return True


def _finish(plan: RunPlan, trainer: Trainer, validator: Validator) -> None:
    (networks, step), solver = trainer.result(), validator.solver
    diagnosis = validator.diagnose(networks)  # it may refuse the map, so it comes before the export
    if not step:
        if not solver.start:
            raise MongeError(f"{_GOT_WORSE}; train into another --out, with a lower map.lr and potential.lr")
        warning = f"{_GOT_WORSE}, so this is {solver.start}. A lower map.lr and potential.lr may do better."
        diagnosis = replace(diagnosis, notes=[warning[0].upper() + warning[1:], *diagnosis.notes])
        trainer.monitor.say(f"warning: {warning}")
    exported = ["map", "potential"] if solver.description.potential else ["map"]
    weights = {name: networks[name].state_dict() for name in exported}
    saved = SavedMap(solver.description, weights, diagnosis, step, plan.recipe.train.steps)
    Location.of(plan.folder.map_file).write(saved.content())
    if plan.recipe.task == "arrays" and plan.is_kept:
        from monge_dist.apps.arrays.report import with_figure

        report = with_figure(networks["map"], validator).of_run(plan.folder.path.name, step, diagnosis)
        plan.folder.write(report.files())
        trainer.monitor.say(f"{report}\nreport: {plan.folder.path / 'report.html'}")
    elif not validator.refuses_mismatch and diagnosis.values.get("mismatch", 0) > BROKEN_MISMATCH:
        trainer.monitor.say(
            f"warning: the map is still far from the target (mismatch {diagnosis.values['mismatch']:.2g})"
        )
    trainer.monitor.note(state="finished", seconds_left=0)
    kept = f", keeping the weights of step {step}" if step != trainer.step else ""
    trainer.monitor.say(f"finished at step {trainer.step}{kept}; the map is in {plan.folder.map_file}")
