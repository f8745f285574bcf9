"""Kills, hangs, full disks and damaged shards."""

import json
import resource
import shutil
import signal
import subprocess
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

import monge_dist
from monge_dist.config.loading import load_recipe
from monge_dist.config.scaling import LR_EXPONENT
from monge_dist.config.signals import STOPPED_EXIT_CODE
from monge_dist.data.stream import BatchShare, Blocks, BlockStream
from monge_dist.engines.world import World
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.plan import RunPlan
from monge_dist.launch.preflight import open_inputs
from monge_dist.launch.session import open_trainer
from scripts.kill_and_resume import survives
from tests.support import ON_CPU, PROGRAM, run_process, tiny, wait_for


@pytest.fixture
def train(cli, shards, tmp_path):
    def run(*overrides, out="run", fails=False):
        return cli("train", "products", "--out", tmp_path / out, *tiny(shards, *overrides), fails=fails)

    return run


@pytest.fixture
def endless(shards, tmp_path):
    """Starts a run that does not end by itself."""
    jobs = []

    def start(*words, program=PROGRAM):
        command = [*program, "train", "products", "--out", tmp_path, *tiny(shards, "train.steps=1000000"), *words]
        jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ON_CPU))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.communicate()


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    is_same, moments = survives(tmp_path, ["engine.kind=deepspeed", "engine.zero_stage=1"], kills=3)
    assert moments.total() == 3
    assert is_same


def test_a_frozen_rank_is_named_and_ends_the_job(endless):
    job = endless("--nproc", "2", "engine.timeout=15")
    assert "2 cpu ranks" in job.stdout.readline()
    ranks = sorted(psutil.Process(job.pid).children(), key=lambda rank: rank.environ()["RANK"])
    ranks[1].suspend()
    errors = job.communicate(timeout=60)[1]
    assert (job.returncode, errors.count("\n")) == (1, 1), errors
    assert "no progress for 15 s (engine.timeout): rank 1 on " in errors


def test_the_watchdog_tells_a_stuck_rank_from_those_that_wait(monkeypatch):
    from monge_dist.engines import watchdog

    monkeypatch.setattr(watchdog, "ANSWER_SECONDS", 3)
    store = torch.distributed.HashStore()
    calls = [watchdog.Watchdog(store, rank, 3, timeout=600) for rank in range(3)]
    calls[0].reached = calls[2].reached = 1
    assert calls[0].find_culprits().startswith("rank 1 on ")
    assert calls[2].find_culprits().endswith(" is stuck")
    for call in calls:
        call.close()


def test_a_warning_during_start_up_is_kept(endless, tmp_path, cli):
    job = endless()
    wait_for((tmp_path / ".lock").exists)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(timeout=60) == STOPPED_EXIT_CODE
    status = json.loads(cli("status", tmp_path, "--json"))
    assert (status["state"], status["step"], status["last_checkpoint"]["step"]) == ("stopped", 1, 1)


def test_status_follows_a_live_run_and_sees_it_killed(endless, tmp_path, cli):
    job = endless("checkpoint.every=5")
    wait_for(lambda: (tmp_path / "progress.json").exists() and "speed" in cli("status", tmp_path))
    assert all(word in cli("status", tmp_path) for word in ("running", "of 1000000", "time left", ".safetensors"))
    job.kill()
    job.wait()
    assert "interrupted" in cli("status", tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint(train, tmp_path):
    train()
    before = {file: file.read_bytes() for file in (tmp_path / "run/checkpoints").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(max(before.values())) // 2, limits[1]))
    try:
        message = train("train.steps=8", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "earlier checkpoints are intact" in message
    assert {file: file.read_bytes() for file in (tmp_path / "run/checkpoints").iterdir()} == before


def test_the_best_checkpoint_outlives_the_pruning_and_loads_as_a_map(shards, tmp_path):
    recipe, folder = load_recipe("products", tiny(shards, "train.steps=6", "checkpoint.every=1")), RunFolder(tmp_path)
    with open_trainer(RunPlan(recipe, folder, open_inputs(recipe, folder)), World(torch.device("cpu"))) as (trainer, _):
        validate = trainer.task.validate
        trainer.task = replace(trainer.task, validate=lambda nets: replace(validate(nets), error=abs(trainer.step - 2)))
        trainer.run()
    kept = folder.checkpoints(None).newest_first()
    assert [step for step, _ in kept] == [6, 5, 2]
    torch.testing.assert_close(
        monge_dist.load(kept[0][1].path).network.state_dict(), trainer.average.network["map"].state_dict()
    )


def test_moved_checkpoints_are_not_silently_forgotten(train, tmp_path):
    train()
    assert "another run's" in train(f"checkpoint.url={tmp_path / 'run/checkpoints'}", out="other", fails=True)
    assert "copy them" in train(f"checkpoint.url={tmp_path / 'elsewhere'}", fails=True)
    shutil.move(tmp_path / "run/checkpoints", tmp_path / "elsewhere")
    assert "resumed from step 4" in train(f"checkpoint.url={tmp_path / 'elsewhere'}")


def test_damaged_shards_stop_the_run_unless_a_budget_allows_them(train, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    for shard in (next(copy.glob("text-*.tar")), next(copy.glob("image-*.tar"))):
        content = shard.read_bytes()
        shard.write_bytes(content[:5000] + b"\xff" * 8 + content[5008:])
    assert "text-" in train(f"data.shards={copy}", fails=True)
    assert "data.skip_budget=1" in train(f"data.shards={copy}", "data.skip_budget=1", fails=True)
    assert "skipped 2 of 2 allowed" in train(f"data.shards={copy}", "data.skip_budget=2")


def test_a_resume_reads_nothing_before_its_position():
    class Counted(Blocks):
        def __init__(self):
            self.block_sizes, self.read = np.full(400, 8), []

        def read_block(self, block):
            self.read.append(block)
            return {"block": np.full(8, block)}

    whole = BlockStream(Counted(), BatchShare(32), [0], 4, lambda rows: rows["block"])
    earlier, state, expected = whole.draw(50)[0], whole.state_dict(), whole.draw()[0]
    whole.close()
    blocks = Counted()
    resumed = BlockStream(blocks, BatchShare(32), [0], 4, lambda rows: rows["block"])
    resumed.load_state_dict(state)
    assert (resumed.draw()[0] == expected).all()
    assert not set(blocks.read) & set(earlier)


@pytest.mark.gpu
def test_a_deterministic_run_on_a_gpu_resumes_bit_for_bit(shards, tmp_path):
    settings = tiny(
        shards, "engine.deterministic=true", "engine.precision=bf16", "train.schedule=constant", "train.warmup=0"
    )
    for out, steps in (("whole", 8), ("broken", 3), ("broken", 8)):
        command = [*PROGRAM, "train", "products", "--out", tmp_path / out, *settings, f"train.steps={steps}"]
        run_process(*command, timeout=900)
    assert (tmp_path / "whole/map.safetensors").read_bytes() == (tmp_path / "broken/map.safetensors").read_bytes()


def test_deterministic_mode_is_for_the_run_alone(train, tmp_path):
    for out in ("a", "b"):
        train("engine.deterministic=true", out=out)
    assert (tmp_path / "a/map.safetensors").read_bytes() == (tmp_path / "b/map.safetensors").read_bytes()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_larger_batch_scales_the_rates_that_are_not_overridden():
    base, large = (
        load_recipe("embeddings", ["data.shards=x", *more]) for more in ([], ["train.batch=4096", "potential.lr=0.5"])
    )
    assert (large.map.lr, large.potential.lr) == (pytest.approx(16**LR_EXPONENT * base.map.lr, rel=0.01), 0.5)
