"""Ranks that other launchers start must form one job, with the engine that the recipe names."""

import atexit
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from monge_dist.run.launcher import launch
from tests.support import ON_CPU, PROGRAM, last_checkpoint, relative_error, run_process, tiny


def test_torchrun_on_the_cpu_gives_real_deepspeed_on_two_ranks(shards, tmp_path):
    """accelerate's own defaults would make two separate jobs of this, or drop DeepSpeed, and say nothing."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", port]
    train = ["train", "products", *tiny(shards)]
    engine = ["engine.kind=deepspeed", "engine.zero_stage=1"]
    output = run_process(*torchrun, *PROGRAM[1:], *train, *engine, "--out", tmp_path / "two", env=ON_CPU)
    assert output.count("training with") == 1
    assert "DeepSpeed ZeRO 1, fp32, 2 cpu ranks" in output

    # With no launcher at all, DeepSpeed would ask for MPI.
    assert "DeepSpeed ZeRO 1, fp32, 1 cpu rank" in run_process(
        *PROGRAM, *train, *engine, "--out", tmp_path / "one", env=ON_CPU
    )
    assert relative_error(last_checkpoint(tmp_path / "two"), last_checkpoint(tmp_path / "one"), "exp_avg") < 1e-4


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_own_ranks_listen_on_loopback_and_end_together(shards, tmp_path, victim):
    command = [*PROGRAM, "train", "products", "--out", tmp_path, "--nproc", "2", *tiny(shards, "train.steps=1000000")]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ON_CPU)
    try:
        assert "2 cpu ranks" in job.stdout.readline()
        ranks = sorted(psutil.Process(job.pid).children(), key=lambda rank: rank.environ()["RANK"])
        listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::1"}
        (ranks[1] if victim == "rank" else job).send_signal(signal.SIGKILL)
        errors = job.communicate(timeout=60)[1]  # the pipes close only when every rank has ended
    finally:
        job.kill()
    assert "Traceback" not in errors
    assert victim == "launcher" or "rank 1 was killed by SIGKILL" in errors


def test_a_finished_rank_skips_the_shutdown_in_which_gloo_can_abort():
    def work():
        return bool(atexit.register(os.abort))

    assert launch(work, 2)


@pytest.mark.parametrize(("words", "code"), [(["--help"], 0), (["status", "nowhere"], 1), (["nothing"], 2)])
def test_the_program_skips_that_shutdown_and_keeps_its_exit_code(words, code):
    script = "import atexit, os; atexit.register(os.abort); from monge_dist.cli.app import main; main()"
    ended = subprocess.run([sys.executable, "-c", script, *words], capture_output=True)
    assert ended.returncode == code
    assert ended.stdout or ended.stderr
