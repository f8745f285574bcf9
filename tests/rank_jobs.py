"""Runs several short jobs in one process group, so that the ranks start once. Started by a launcher."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

from benchmarks.overhead import syncs_per_round
from monge_dist.config.loading import load_recipe
from monge_dist.config.specs import EngineSpec
from monge_dist.engines.world import join_world
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.plan import RunPlan
from monge_dist.launch.preflight import open_inputs
from monge_dist.launch.session import open_trainer


def poison_one_update(trainer, world):
    """Make one batch of the last rank non-finite."""
    stream, calls = trainer.task.streams["target"], []
    prepare = stream.prepare

    def poisoned(rows):
        calls.append(None)
        is_spoiled = len(calls) == 2 and world.rank == world.size - 1
        return prepare(rows | {"image": rows["image"] * (torch.nan if is_spoiled else 1)})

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
            trainer.feed.phases = [replace(phase, rows=phase.rows / gain) for phase in trainer.task.phases]
        if job.get("poison"):
            poison_one_update(trainer, world)
        with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce:
            trainer.run(lambda: world.rank == world.size - 1 and trainer.step + 1 == job.get("stop_at"))
        wrapped = trainer.engine.learners["map"].wrapped
        facts = {
            "ranks": world.size,
            "wrapper": type(wrapped).__name__,
            "zero_stage": wrapped.zero_optimization_stage() if hasattr(wrapped, "zero_optimization_stage") else None,
        }
        if job.get("watch"):
            exchanges = [call for call in all_reduce.call_args_list if "group" in call.kwargs]  # DeepSpeed's
            facts = {
                "dtypes": sorted({str((call.args or [call.kwargs.get("tensor")])[0].dtype) for call in exchanges}),
                "in_our_group": all(call.kwargs["group"] is distributed.group.WORLD for call in exchanges),
                "syncs": syncs_per_round(trainer),
            }
    if world.is_main:
        (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    jobs_file = Path(sys.argv[1])
    with join_world(EngineSpec()) as world:
        for name, job in json.loads(jobs_file.read_text()).items():
            run_job(job, jobs_file.parent / name, world)
