"""Ranks that other launchers start must form one job, with the engine that the recipe names, and end in order."""

import atexit
import io
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from monge_dist import MongeError
from monge_dist.config.ranks import loopback_environment
from monge_dist.data.storage import Location
from monge_dist.data.tables import csv_files, open_table
from monge_dist.launch.launcher import launch
from tests.support import ON_CPU, PROGRAM, last_checkpoint, relative_error, run_process, tiny


def test_torchrun_on_the_cpu_gives_real_deepspeed_on_two_ranks(shards, tmp_path):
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


def report_threads_at_exit(*words):
    """The program, which at last names its threads that are left."""
    script = """
import atexit, contextlib, glob

@atexit.register
def report():
    print("left:")
    for file in glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            print(open(file).read())

import monge_dist.__main__
"""
    return [sys.executable, "-c", script, *map(str, words)]


def on_two_ranks(command, folder):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, env=ON_CPU | loopback_environment(r, 2, folder), **options) for r in range(2)]
    try:
        return [(rank.communicate(timeout=120)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("engine", ["ddp", "deepspeed", "deepspeed engine.zero_stage=2"])
def test_no_thread_of_gloo_is_left_when_python_shuts_down(shards, tmp_path, engine):
    """One that frees a tensor then would abort the process."""
    words = ["train", "products", "--out", tmp_path / "run", *tiny(shards, *f"engine.kind={engine}".split())]
    for output, code in on_two_ranks(report_threads_at_exit(*words), tmp_path):
        assert code == 0, output
        assert "left:" in output, output
        assert "gloo" not in output.split("left:")[1]


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("threading.Thread(target=abort, args=['stalled']).start(); held.acquire()", "error: stalled\n"),
        ("threading.Thread(target=held.acquire).start(); sys.exit('error: failed')", "error: failed\n"),
    ],
)
def test_a_failing_rank_ends_though_one_of_its_threads_never_does(tmp_path, ending, said):
    script = (
        "import sys, threading\nfrom monge_dist.config.ranks import abort, run_and_exit\n"
        f"(held := threading.Lock()).acquire()\ndef program(): {ending}\nrun_and_exit(program)"
    )
    assert on_two_ranks([sys.executable, "-c", script], tmp_path) == [(said, 1)] * 2


def test_a_rank_ends_in_order(tmp_path):
    def work():
        return bool(atexit.register((tmp_path / os.environ["RANK"]).touch))

    assert launch(work, 2)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize(("words", "code"), [(["--help"], 0), (["status", "nowhere"], 1), (["nothing"], 2)])
def test_the_program_ends_in_order_with_its_exit_code(words, code):
    ended = subprocess.run(report_threads_at_exit(*words), capture_output=True, text=True)
    assert ended.returncode == code
    assert "left:" in ended.stdout
    assert ended.stderr.count("error: ") == (code == 1)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_arrows_threads_never_touch_a_python_file(monkeypatch, tmp_path, suffix):
    """They outlive the reader, and one that frees a Python object during the shutdown aborts the process."""
    values, readers = np.random.default_rng(0).normal(size=(500, 4)), set()
    write = arrow_csv.write_csv if suffix == ".csv" else parquet.write_table
    write(pa.table(dict(zip("abcd", values.T, strict=True))), file := tmp_path / f"table{suffix}")

    class Watched(io.BytesIO):
        def read(self, *size):
            readers.add(threading.get_ident())
            return super().read(*size)

    monkeypatch.setattr(Location, "open", lambda _: Watched(file.read_bytes()))
    monkeypatch.setattr(csv_files, "_BLOCK_BYTES", 1000)
    np.testing.assert_allclose(np.concatenate(list(open_table(str(file)).chunks())), values, rtol=1e-6)
    assert readers == {threading.get_ident()}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("fault", ["1,x", "1,2,3"])
def test_a_csv_read_in_blocks_names_the_same_row(monkeypatch, tmp_path, ending, fault):
    lines = ["A title", "a,b", *["1.5,2", " ", "3,4", ""] * 20_000, fault, "5,6"]
    (file := tmp_path / "table.csv").write_bytes(ending.join(lines).encode())
    messages = set()
    for size in (2**22, 1001):
        monkeypatch.setattr(csv_files, "_BLOCK_BYTES", size)
        with pytest.raises(MongeError, match=r"row 80003\b") as refusal:
            list(open_table(str(file)).chunks())
        messages.add(str(refusal.value))
    assert len(messages) == 1
