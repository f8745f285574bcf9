"""Runs several short jobs in one process group, so that the ranks start once. Started by a launcher."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import torch

from monge_dist.config.loading import load_recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.engines.world import join_world
from monge_dist.run.folder import RunFolder
from monge_dist.run.plan import RunPlan
from monge_dist.run.preflight import open_inputs
from monge_dist.run.session import open_trainer


def poison_one_update(trainer, world):
    """Make one batch of the last rank non-finite."""
    stream, calls = trainer.task.streams["target"], []
    prepare = stream.prepare

    def poisoned(rows):
        calls.append(None)
        return prepare(rows) * (torch.nan if len(calls) == 2 and world.rank == world.size - 1 else 1)

    stream.prepare = poisoned


def run_job(job, folder, world):
    if "resume" in job:
        if world.is_main:
            shutil.copytree(folder.parent / job["resume"], folder)
        world.share(b"copied")
    recipe = load_recipe(job.get("recipe", "products"), job["overrides"])
    with open_trainer(RunPlan(recipe, RunFolder(folder), open_inputs(recipe, RunFolder(folder))), world) as (
        trainer,
        _,
    ):
        if gain := job.get("gradient_gain"):  # far past the norm at which DeepSpeed clips by default
            trainer.task = replace(trainer.task, phases=[replace(p, rows=p.rows / gain) for p in trainer.task.phases])
        if job.get("poison"):
            poison_one_update(trainer, world)
        trainer.run(lambda: world.rank == world.size - 1 and trainer.step == job.get("stop_at"))
        wrapped = trainer.engine.learners["map"].wrapped
        facts = {
            "ranks": world.size,
            "wrapper": type(wrapped).__name__,
            "zero_stage": wrapped.zero_optimization_stage() if hasattr(wrapped, "zero_optimization_stage") else None,
        }
    if world.is_main:
        (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    jobs_file = Path(sys.argv[1])
    with join_world(EngineSpec()) as world:
        for name, job in json.loads(jobs_file.read_text()).items():
            run_job(job, jobs_file.parent / name, world)
