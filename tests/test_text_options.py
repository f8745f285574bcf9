"""The text job on the one core: costs, solvers, own networks, mixed sets, trackers, and what `evaluate` takes."""

import json
import shutil
import sys
from collections import Counter
from contextlib import closing
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import monge_dist
from benchmarks.synthetic import write_synthetic_shards
from monge_dist.data.shard_mix import open_shards
from monge_dist.data.stream import BatchShare, BlockStream
from tests.support import ON_CPU, PROGRAM, last_checkpoint, read, relative_error, run_process, tiny

OWN = """
from torch import nn

def negative_product(x, y):
    assert (x.norm(dim=1) - 1).abs().max() < 1e-4 and (y.norm(dim=1) - 1).abs().max() < 1e-4
    return -(x * y).sum(dim=1)

def reversed_product(x, y):
    return -(x.flip(1) * y).sum(dim=1)

def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.GELU(), nn.Linear(8, outputs))
"""


@pytest.fixture
def train(cli, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_parts.py").write_text(OWN)
    yield lambda out, *words, **options: cli("train", "products", "--out", out, *tiny(shards, *words), **options)
    sys.modules.pop("own_parts", None)


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory):
    write_synthetic_shards(folder := tmp_path_factory.mktemp("other"), rows=300, width=16, pairs=50)
    return folder


def test_the_users_cost_decides_the_map(train, shards):
    x, agreement = torch.tensor(read(shards, "test")["text"]).float(), {}
    for cost in ("negative_product", "reversed_product"):
        train(cost, "map.kind=mlp", f"cost.name=own_parts:{cost}")
        mapped = monge_dist.load(cost)(x)
        centred = mapped - mapped.mean(dim=0)
        agreement[cost] = [float(torch.cosine_similarity(centred, x - 1).mean()) for x in (x, x.flip(1))]
    assert agreement["negative_product"][0] > 0.8 > 0.3 > agreement["negative_product"][1]
    assert agreement["reversed_product"][1] > 0.8 > 0.3 > agreement["reversed_product"][0]


def test_the_text_job_runs_fits_solver(train, cli, shards):
    train("run", "map.kind=skip", "objective=two_way")
    assert "recall_at_1" in cli("evaluate", "run")
    transport, x = monge_dist.load("run"), torch.tensor(read(shards, "test")["text"]).float()
    assert torch.cosine_similarity(transport.inverse(transport(x)), x).mean() > 0.97
    assert "objective=two_way reads pooled" in train("other", "objective=two_way", fails=True)


def test_own_networks_in_a_recipe_are_imported_only_when_named(train, cli, shards):
    train("run", "map.kind=own_parts:network", "potential.kind=own_parts:network", "train.steps=40")
    for command in (["evaluate", "run"], ["apply", "run", shards, "--out", "y.npy"]):
        sys.modules.pop("own_parts", None)
        assert "never imports code" in cli(*command, fails=True)
        assert "own_parts" not in sys.modules
    assert "recall_at_1" in cli("evaluate", "run", "map.kind=own_parts:network")
    assert "40 rows" in cli("apply", "run", shards, "--out", "y.npy", "--map", "own_parts:network")


def test_a_token_run_is_fine_tuned(train, tmp_path):
    train("first", "map.lr=0.01")
    train("second", "train.init=first", "train.seed=1", "map.lr=1e-7", "potential.lr=1e-7")
    first, second = (last_checkpoint(tmp_path / run) for run in ("first", "second"))
    assert relative_error(second, first, "average.") < 1e-4
    assert "set map.width=24" in train("third", "train.init=first", "map.width=32", fails=True)


@pytest.mark.parametrize(("weights", "share"), [(None, 0.3), ([1, 3], 0.75), ([99, 1], 0.01)])
def test_sets_are_mixed_by_weight(shards, tmp_path, weights, share):
    write_synthetic_shards(tmp_path, rows=300, width=16)
    second = {row.tobytes() for row in read(tmp_path, "image")["image"]}
    blocks = open_shards([str(shards), str(tmp_path)], weights).part("image")
    with closing(BlockStream(blocks, BatchShare(1000), (0,), 64, dict)) as stream:
        seen = Counter(row.tobytes() for _ in range(100) for row in stream.draw()[0]["image"])
    assert len(seen) == 1000
    assert sum(seen[row] for row in second) / seen.total() == pytest.approx(share, abs=0.005, rel=0.03)


def test_a_mix_trains_resumes_and_is_scored_on_all_its_pairs(train, cli, shards, other_shards, tmp_path):
    mix = [f"data.shards=['{shards}', '{other_shards}']", "data.weights=[1, 2]"]
    train("run", *mix)
    assert "resumed from step 4" in train("run", *mix, "train.steps=5")
    cli("evaluate", "run")
    assert json.loads((tmp_path / "run/report.json").read_text())["held_out_pairs"] == 90
    assert "one number for each shard set" in train("other", mix[0], "data.weights=[1]", fails=True)


def test_evaluate_takes_checkpoints_other_shards_and_several_runs(train, cli, shards, other_shards, tmp_path):
    def report(folder):
        return json.loads((tmp_path / folder / "report.json").read_text())

    quick = "evaluate.prior_steps=2"
    train("a", "checkpoint.every=2", "map.lr=0.01")
    train("b", "map.kind=mlp")
    cli("evaluate", "a", quick)
    own, early = report("a"), min((tmp_path / "a/checkpoints").glob("*.safetensors"))
    cli("evaluate", early, quick, "--out", "early")
    assert (report("early")["step"], own["step"]) == (2, 4)
    assert report("early")["scores"]["ours"] != own["scores"]["ours"]

    assert "not the data that the map was trained on" in cli("evaluate", "a", quick, "--shards", other_shards)
    table = cli("evaluate", "a", "b", early, quick, "--shards", other_shards, "--out", "all").splitlines()[0]
    assert table.split()[:5] == ["a", "b", "a,", "step", "2"]
    assert report("all")["a: held_out_pairs"] == 50
    assert report("a") == own

    write_synthetic_shards(tmp_path / "narrow", rows=50, width=8, pairs=9)
    assert "reads fields of the dimensions" in cli("evaluate", "a", "--shards", "narrow", fails=True)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/report.html").write_text("mine")
    assert "nothing shows that monge-dist wrote it" in cli("evaluate", "b", quick, "--out", "mine", fails=True)
    shutil.copy(tmp_path / "a/map.safetensors", "alone.safetensors")
    assert "in no run folder" in cli("evaluate", "alone.safetensors", fails=True)


def test_evaluate_estimates_the_error_of_a_checkpoint_between_arrays(cli, tmp_path):
    cli("train", "annulus", "--out", tmp_path / "run", "train.steps=4", "checkpoint.every=2")
    early = min((tmp_path / "run/checkpoints").glob("*.safetensors"))
    output = cli("evaluate", early, tmp_path / "run", "--out", tmp_path / "both")
    assert len(next(line for line in output.splitlines() if line.startswith("estimated_error")).split()) == 3


def test_captions_are_mapped_in_python(train, cli, id_shards, tmp_path):
    train("run", f"data.shards={id_shards}")
    (tmp_path / "captions.txt").write_text("a red dress\na blue star")
    cli("apply", "run", "captions.txt", "--out", "y.npy")
    mapped = monge_dist.load("run")(["a red dress", "a blue star"])
    np.testing.assert_allclose(mapped, np.load("y.npy"), atol=1e-5)
    assert not torch.allclose(mapped[0], mapped[1])
    with pytest.raises(monge_dist.MongeError, match="caption 2 is empty"):
        monge_dist.load("run")(["a", " "])


def test_the_curves_reach_accelerates_trackers(train, tmp_path, monkeypatch):
    logged, calls = [], []
    run = SimpleNamespace(log=lambda values, step: logged.append((step, values)), finish=lambda: calls.append("finish"))
    config = SimpleNamespace(update=lambda values, **_: calls.append(values))
    assert "pip install swanlab" in train("none", "log.trackers=swanlab", fails=True)
    wandb = SimpleNamespace(init=lambda project: run, config=config, __spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train("run", "log.trackers=WandB", "log.every=2")
    assert [step for step, values in logged if "map/loss" in values] == [2, 4]
    assert (calls[0]["train.steps"], calls[1]) == (4, "finish")
    assert not (tmp_path / "run/tensorboard").exists()


def test_a_recipe_names_a_dataset_and_a_sampler_on_two_ranks(train, cli, tmp_path):
    (tmp_path / "own_data.py").write_text(
        "import torch\n"
        "def dataset(): return torch.utils.data.TensorDataset(torch.linspace(0, 1, 999).outer(torch.ones(1)))\n"
        "def sampler(rows): return 5 + torch.rand(rows, 1)\n"
    )
    words = ["own_data:dataset", "own_data:sampler", "--out", "run", "train.steps=4", "checkpoint.every=2"]
    assert "a sampler" in run_process(*PROGRAM, "fit", *words, "--nproc", 2, env=ON_CPU)
    assert float(monge_dist.load("run")([0.5])) == pytest.approx(5.5, abs=0.05)
    early = min((tmp_path / "run/checkpoints").glob("*.safetensors"))
    assert "add data.source=own_data:dataset" in cli("evaluate", early, fails=True)
    assert "own_data" not in sys.modules
