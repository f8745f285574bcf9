"""Runs whole jobs on the stand-in device, and writes down what each did there."""

import gc
import json
import sys
import traceback
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch

from monge_dist.config.loading import load_recipe
from monge_dist.engines.world import World
from monge_dist.launch import session
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.plan import RunPlan
from monge_dist.launch.preflight import open_inputs
from tests import stand_in


def bytes_on_device():
    gc.collect()
    storages = [found.untyped_storage() for found in gc.get_objects() if type(found) is stand_in.OnDevice]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def run_job(job, path):
    recipe, folder, rounds = load_recipe(job["recipe"], job["overrides"]), RunFolder(path), []
    plan = RunPlan(recipe, folder, open_inputs(recipe, folder))
    stand_in.Recorder.graphs, before = 0, bytes_on_device()

    def should_stop():  # asked once a round
        rounds.append(stand_in.counts.copy())
        return trainer.step + 1 == job.get("stop_at")

    with (
        session.open_trainer(plan, World(stand_in.DEVICE)) as (trainer, validator),
        redirect_stdout(StringIO()) as output,
    ):
        if trainer.run(should_stop):
            session.finish(plan, trainer.monitor, validator, trainer)
        held = bytes_on_device() - before
    spent = [later - earlier for earlier, later in pairwise(rounds)]
    return {
        "output": output.getvalue(),
        "waits": [count["waits"] for count in spent],
        "transfers": [count["transfers"] for count in spent],
        "graphs": stand_in.Recorder.graphs,
        "bytes": held,
        "weight_bytes": sum(p.nbytes for network in trainer.task.networks.values() for p in network.parameters()),
    }


if __name__ == "__main__":
    jobs_file, facts = Path(sys.argv[1]), {}
    with (
        mock.patch.object(torch, "compile", lambda function, **_: function),  # it has no code for this device
        mock.patch("monge_dist.engines.engine.graph_recorder", return_value=stand_in.Recorder()),
    ):
        for name, job in json.loads(jobs_file.read_text()).items():
            try:
                facts[name] = run_job(job, jobs_file.parent / job.get("folder", name))
            except Exception:
                facts[name] = {"error": traceback.format_exc()}
    (jobs_file.parent / "facts.json").write_text(json.dumps(facts))
