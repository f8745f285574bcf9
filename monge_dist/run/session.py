"""One rank's part in a run: the one place where a recipe becomes a trainer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.world import World, join_world
from monge_dist.evaluation.report import Report
from monge_dist.evaluation.two_sample import BROKEN_MISMATCH
from monge_dist.run.export import save_map
from monge_dist.run.plan import RunPlan
from monge_dist.tasks import arrays, text_to_image
from monge_dist.tasks.job import Job
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor, RunMonitor

_JOB_BUILDERS: dict[str, Callable[..., Job]] = {"text_to_image": text_to_image.build_job, "arrays": arrays.build_job}


@contextmanager
def open_trainer(plan: RunPlan, world: World) -> Iterator[tuple[Trainer, Job]]:
    recipe = plan.recipe
    share = BatchShare(recipe.train.batch, world.rank, world.size, recipe.train.accumulate)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        job = _JOB_BUILDERS[recipe.task](recipe, plan.inputs, share, world.device)
    with ExitStack() as stack:
        for stream in job.task.streams.values():
            stack.enter_context(closing(stream))
        monitor = RunMonitor(plan.folder.tensorboard) if world.is_main and plan.is_kept else Monitor()
        engine = Engine(job.task.networks, recipe, world)
        yield Trainer(job.task, engine, recipe, plan.folder.checkpoints(recipe), monitor), job


@torch.enable_grad()
def train_rank(plan: RunPlan, stop: threading.Event) -> bool:
    """Returns whether the run is finished."""
    with join_world(plan.recipe.engine, plan.joins_launcher) as world, open_trainer(plan, world) as (trainer, job):
        sizes = (f"{name} {sum(p.numel() for p in net.parameters()):,}" for name, net in job.task.networks.items())
        trainer.monitor.say(f"training with {trainer.engine}; parameters: {', '.join(sizes)}")
        if not trainer.run(stop.is_set, plan.deadline):
            trainer.monitor.say(f"stopped and saved at step {trainer.step}; the same command resumes")
            return False
        if world.is_main:
            _finish(plan, trainer, job)
        return True


def _finish(plan: RunPlan, trainer: Trainer, job: Job) -> None:
    networks, step = trainer.result()
    diagnosis = job.diagnose(networks)  # a task may refuse its map here, so it comes before the export
    save_map(networks["map"], job.description, step, diagnosis, Location.of(plan.folder.map_file))
    if job.draw and plan.is_kept:
        report = Report.of_diagnosis(plan.folder.path.name, step, diagnosis, job.draw(networks))
        report.write(plan.folder.path)
        trainer.monitor.say(f"{report}\nreport: {plan.folder.path / 'report.html'}")
    elif diagnosis.values["mismatch"] > BROKEN_MISMATCH:
        trainer.monitor.say(
            f"warning: the map is still far from the target (mismatch {diagnosis.values['mismatch']:.2g})"
        )
    kept = f", keeping the weights of step {step}" if step != trainer.step else ""
    trainer.monitor.say(f"finished at step {trainer.step}{kept}; the map is in {plan.folder.map_file}")
