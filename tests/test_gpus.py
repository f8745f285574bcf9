"""A job that has GPUs uses them, or stops. Where a test needs a GPU's answers, `torch.cuda` is patched to give them."""

import os
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributed

import monge_dist
from monge_dist import MongeError
from monge_dist.config import gpus as grants
from monge_dist.config.ranks import loopback_environment
from monge_dist.config.specs import EngineSpec
from monge_dist.core import gpus
from monge_dist.engines import world as worlds
from tests.support import PROGRAM, encoded, photo, tiny, write_tar

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "CUDA_VISIBLE", "MONGE_DIST_GPUS")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(grants, "_DEVICE_FILES", str(tmp_path / "nvidia[0-9]*"))


def failing(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", failing(TOO_OLD))


@pytest.fixture
def sound_gpus(monkeypatch):
    """`kernels` lists the GPUs on which one was run, and `current` those that were chosen."""
    node = SimpleNamespace(count=1, kernels=[], current=[])
    monkeypatch.setenv("MONGE_DIST_GPUS", "4")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: node.count)
    monkeypatch.setattr(torch.cuda, "set_device", node.current.append)
    monkeypatch.setattr(gpus, "_run_a_kernel", node.kernels.append)
    return node


@pytest.mark.usefixtures("old_driver")
@pytest.mark.parametrize(
    ("variables", "is_given"),
    [
        ("", False),
        ("MONGE_DIST_GPUS=8", True),
        ("SLURM_JOB_GPUS=0", True),
        ("SLURM_STEP_GPUS=0,1", True),
        ("SLURM_GPUS_ON_NODE=2", True),
        ("SLURM_GPUS_PER_NODE=h100:10", True),
        ("SLURM_GPUS=h100:0", False),
        ("CUDA_VISIBLE_DEVICES=0", True),
        ("CUDA_VISIBLE_DEVICES=", False),
        ("CUDA_VISIBLE_DEVICES=-1", False),
        ("CUDA_VISIBLE_DEVICES= SLURM_JOB_GPUS=3", True),
        ("CUDA_VISIBLE_DEVICES= MONGE_DIST_GPUS=1", True),
        ("CUDA_VISIBLE_DEVICES=0 MONGE_DIST_GPUS=0", False),
    ],
)
def test_what_gives_a_job_gpus(monkeypatch, variables, is_given):
    for word in variables.split():
        monkeypatch.setenv(*word.split("="))
    assert gpus.gpu_count("cpu") == 0
    with pytest.raises(MongeError, match=r"engine\.device=cuda needs a GPU"):
        gpus.gpu_count("cuda")
    if is_given:
        with pytest.raises(MongeError, match=rf"was given GPUs \({variables.split()[-1]}\).*too old"):
            gpus.gpu_count("auto")
    else:
        assert gpus.gpu_count("auto") == 0


@pytest.mark.usefixtures("old_driver")
def test_a_machines_own_gpu_counts_too(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(MongeError, match=r"this machine has a GPU.*a build for CPUs alone.*engine\.device=cpu"):
        gpus.gpu_count("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.gpu_count("auto") == 0


def test_a_gpu_that_torch_doubts_is_tried(monkeypatch, sound_gpus):
    assert (gpus.gpu_count(), sound_gpus.kernels) == (1, [])  # a launcher takes none of a sound GPU's memory
    monkeypatch.setattr(torch.cuda, "init", lambda: warnings.warn("sm_61 is not\ncompatible", stacklevel=1))
    assert (gpus.gpu_count(), sound_gpus.kernels) == (1, [0])
    monkeypatch.setattr(gpus, "_run_a_kernel", failing("CUDA error: no kernel image is available\nFor debugging"))
    with pytest.raises(MongeError, match=r"no kernel image is available\. sm_61 is not compatible\. To run"):
        gpus.gpu_count()


@pytest.mark.usefixtures("old_driver")
@pytest.mark.parametrize("start", ["alone", "nproc", "launcher"])
def test_every_command_stops_before_it_reads_or_writes(cli, monkeypatch, shards, tiny_clip, tmp_path, start):
    run, new, absent = tmp_path / "run", tmp_path / "new", tmp_path / "absent.npy"
    cli("train", "products", "--out", run, *tiny(shards, "train.steps=1"))
    tar = write_tar(tmp_path / "a.tar", {"0.jpg": encoded(photo(0)), "0.txt": b"a photo"})
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    for name, value in loopback_environment(1, 2, str(tmp_path)).items() if start == "launcher" else ():
        monkeypatch.setenv(name, value)
    for words in (
        ["train", "products", "--out", new, f"data.shards={absent}"],
        ["fit", absent, absent, "--out", new],
        ["demo", "--out", new],
        ["evaluate", run],
        ["check"],
        ["shards", "build", tar, "--clip", tiny_clip, "--out", new],
    ):
        assert TOO_OLD in cli(*words, *["--nproc", 2] * (start == "nproc"), fails=True)
    with pytest.raises(MongeError, match="too old"):
        monge_dist.fit(absent, absent, out=new, nproc=2 if start == "nproc" else None)
    assert not new.exists()


@pytest.mark.usefixtures("old_driver")
def test_of_a_builds_stages_only_the_encoding_needs_its_gpu(cli, monkeypatch, tiny_clip, tmp_path):
    members = {f"{n}.jpg": encoded(photo(n)) for n in range(4)}
    build = ["shards", "build", write_tar(tmp_path / "a.tar", members), "--out"]
    monkeypatch.setenv("MONGE_DIST_GPUS", "1")
    cli(*build, tmp_path / "pixels", "--pixels", 8)
    cli(*build, tmp_path / "clip", "--clip", tiny_clip, "--stage", "scan")
    assert TOO_OLD in cli(*build, tmp_path / "clip", "--clip", tiny_clip, "--stage", "encode", fails=True)


@pytest.mark.usefixtures("old_driver")
def test_the_cpu_can_be_asked_for_beside_a_gpu(cli, monkeypatch, shards, tmp_path):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert "1 cpu rank" in cli("train", "products", "--out", tmp_path / "run", *tiny(shards, "engine.device=cpu"))
    assert "cosine" in cli("evaluate", tmp_path / "run")
    assert TOO_OLD in cli("evaluate", tmp_path / "run", "engine.device=auto", fails=True)

    asked = set()

    def cost(x, y):
        asked.add(grants.is_cpu_asked_for())
        return (x - y).square().sum(dim=1)

    x = np.random.default_rng(0).normal(size=(200, 2))
    monge_dist.fit(x, x + 1, cost, settings={"engine.device": "cpu", "train.steps": 2})
    assert asked == {True}
    assert "MONGE_DIST_GPUS" not in os.environ


def test_torchs_own_reason_reaches_the_user(shards, tmp_path):
    command = [*PROGRAM, "train", "products", "--out", tmp_path / "run", *tiny(shards)]
    hidden = os.environ | {"SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(command, capture_output=True, text=True, env=hidden)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert any(cause in ended.stderr for cause in ("NVIDIA driver", "No CUDA GPUs", "No HIP GPUs", "for CPUs alone"))
    assert "CUDA_VISIBLE_DEVICES is empty" in ended.stderr


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (8, 3)])
def test_a_rank_finds_its_gpu_and_deepspeed_is_told_the_same(monkeypatch, sound_gpus, tmp_path, visible, index):
    sound_gpus.count = visible
    local = {"LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}
    for name, value in (loopback_environment(0, 1, str(tmp_path)) | local).items():
        monkeypatch.setenv(name, value)
    form = distributed.init_process_group
    monkeypatch.setattr(distributed, "init_process_group", lambda _, **options: form("gloo", **options))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    with worlds.join_world(EngineSpec()) as world:
        assert (world.device, sound_gpus.current) == (torch.device("cuda", index), [index])
        assert {os.environ[name] for name in local} == {str(index)}
    assert os.environ["LOCAL_RANK"] == "3"


@pytest.mark.parametrize(
    ("uuids", "fault"),
    [("abc", None), ("aba", "ranks 0 and 2 share one GPU"), (["a", "", "b"], "rank 1 on .* has no GPU")],
)
def test_every_rank_refuses_a_shared_or_missing_gpu(uuids, fault):
    store = distributed.HashStore()
    with ThreadPoolExecutor(3) as pool:
        ranks = [pool.submit(worlds._check_devices, store, rank, 3, uuid) for rank, uuid in enumerate(uuids)]
    for rank in ranks:
        if fault:
            with pytest.raises(MongeError, match=fault):
                rank.result()
        else:
            assert rank.exception() is None


def test_nproc_cannot_exceed_the_gpus(cli, sound_gpus):
    assert "--nproc 2 is more than the 1 GPUs" in cli("check", "--nproc", 2, fails=True)
