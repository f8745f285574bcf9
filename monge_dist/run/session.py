"""One rank's part in a run: the one place where a recipe becomes a trainer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

import torch

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from monge_dist.engines.engine import Engine
from monge_dist.engines.precision import deterministic_kernels
from monge_dist.engines.world import World, join_world
from monge_dist.evaluation.report import Report
from monge_dist.evaluation.two_sample import BROKEN_MISMATCH
from monge_dist.run.export import save_map
from monge_dist.run.kinds import KINDS
from monge_dist.run.plan import RunPlan
from monge_dist.tasks.job import Job
from monge_dist.training.loop import Trainer
from monge_dist.training.monitor import Monitor, RunMonitor

_GOT_WORSE = "training only made the map worse"


@contextmanager
def open_trainer(plan: RunPlan, world: World) -> Iterator[tuple[Trainer, Job]]:
    recipe = plan.recipe
    share = BatchShare(recipe.train.batch, world.rank, world.size, recipe.train.accumulate)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.train.seed)
        job = KINDS[recipe.task].build_job(recipe, plan.inputs, share, world.device)
    with ExitStack() as stack:
        for stream in job.task.streams.values():
            stack.enter_context(closing(stream))
        folder = plan.folder
        monitor = RunMonitor(folder.tensorboard, folder.progress_file) if world.is_main and plan.is_kept else Monitor()
        engine = Engine(job.task.networks, recipe, world)
        label = {"description": job.description.model_dump(mode="json")}
        checkpoints = folder.checkpoints(recipe.checkpoint.url, recipe.checkpoint.keep)
        trainer = Trainer(job.task, engine, recipe, checkpoints, monitor, label)
        stack.enter_context(closing(trainer.feed))
        yield trainer, job
        engine.close()


@torch.enable_grad()
def train_rank(plan: RunPlan, should_stop: Callable[[], bool]) -> bool:
    """Returns whether the run is finished."""
    with (
        deterministic_kernels() if plan.recipe.engine.deterministic else nullcontext(),
        join_world(plan.recipe.engine, plan.joins_launcher) as world,
        open_trainer(plan, world) as (trainer, job),
    ):
        sizes = (f"{name} {sum(p.numel() for p in net.parameters()):,}" for name, net in job.task.networks.items())
        trainer.monitor.say(f"training with {trainer.engine}; parameters: {', '.join(sizes)}")
        if not trainer.run(should_stop, plan.deadline):
            trainer.monitor.note(state="stopped")
            trainer.monitor.say(f"stopped and saved at step {trainer.step}; the same command resumes")
            return False
        if world.is_main:
            _finish(plan, trainer, job)
        return True


def _finish(plan: RunPlan, trainer: Trainer, job: Job) -> None:
    networks, step = trainer.result()
    diagnosis = job.diagnose(networks)  # a task may refuse its map here, so it comes before the export
    if not step:
        if not job.has_closed_form_start:
            raise MongeError(f"{_GOT_WORSE}; train into another --out, with a lower map.lr and potential.lr")
        warning = f"{_GOT_WORSE}, so this is its closed-form start. A lower map.lr and potential.lr may do better."
        diagnosis = replace(diagnosis, notes=[warning[0].upper() + warning[1:], *diagnosis.notes])
        trainer.monitor.say(f"warning: {warning}")
    save_map(
        networks["map"], job.description, step, diagnosis, Location.of(plan.folder.map_file), plan.recipe.train.steps
    )
    if job.draw and plan.is_kept:
        report = Report("Monge map").of_run(plan.folder.path.name, step, diagnosis)
        with report.attempt("the figure"):
            report.figures += job.draw(networks)
        plan.folder.write(report.files())
        trainer.monitor.say(f"{report}\nreport: {plan.folder.path / 'report.html'}")
    elif diagnosis.values.get("mismatch", 0) > BROKEN_MISMATCH:
        trainer.monitor.say(
            f"warning: the map is still far from the target (mismatch {diagnosis.values['mismatch']:.2g})"
        )
    trainer.monitor.note(state="finished", seconds_left=0)
    kept = f", keeping the weights of step {step}" if step != trainer.step else ""
    trainer.monitor.say(f"finished at step {trainer.step}{kept}; the map is in {plan.folder.map_file}")
