import json
import tarfile

import numpy as np
import pytest
import torch

from benchmarks.w2 import W2Problem
from monge_dist.metrics.paired import PairedScorer
from tests.support import write_tar


def test_metrics_give_the_known_figures_of_the_identity(real_data):
    texts, images = (
        torch.from_numpy(np.load(real_data / f"clip-products/test_{side}.npy")) for side in ("text", "image")
    )
    scores = PairedScorer(images)(texts)
    found = [scores[name].value for name in ("cosine", "recall_at_1", "energy")]
    assert found == pytest.approx([0.318, 0.184, 0.753], abs=1e-3)


def test_the_benchmarks_map_is_its_authors(real_data):
    problem = W2Problem(real_data / "w2-benchmark", 16)
    torch.testing.assert_close(problem.true_map(problem.values["check.x"]), problem.values["check.y"])


def test_the_pooled_recipe_beats_the_gaussian_map_on_products(real_data, cli, tmp_path):
    def files(part):
        return [
            word
            for side in ("text", "image")
            for word in (f"--{side}-emb", real_data / f"clip-products/{part}_{side}.npy")
        ]

    cli("shards", "build", *files("train"), "--unpaired", "--out", tmp_path / "shards")
    overrides = [f"data.shards={tmp_path / 'shards'}", "engine.kind=single", "train.steps=150"]
    cli("train", "embeddings", "--out", tmp_path / "run", *overrides)
    cli("evaluate", tmp_path / "run", *files("test"))
    scores = json.loads((tmp_path / "run/report.json").read_text())["scores"]
    assert scores["ours"]["cosine"] > scores["gaussian"]["cosine"] + 0.005
    assert scores["ours"]["energy"] < min(scores[name]["energy"] for name in ("gaussian", "kernel"))


@pytest.mark.usefixtures("openai_clip")
def test_real_photos_go_from_a_tar_to_a_report(real_data, cli, tmp_path):
    with tarfile.open(real_data / "products/00000.tar") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar.getmembers()[:80]}
    photos, shards = write_tar(tmp_path / "photos.tar", members), tmp_path / "shards"
    cli("shards", "build", photos, "--out", shards, "--clip", "ViT-B-32-quickgelu")
    cli("train", "products", "--out", tmp_path / "run", f"data.shards={shards}", "engine.kind=single", "train.steps=2")
    assert "map_gap" in cli("evaluate", tmp_path / "run")
    assert "nearest" in (tmp_path / "run/report.html").read_text()
    assert "nearest-real" in cli("generate", tmp_path / "run", "a blue shirt", "--out", tmp_path / "pictures")


@pytest.mark.parametrize("tar", ["jpg-txt-json.tar", "no-captions.tar"])
def test_tiny_tars_build_and_train_says_what_they_lack(real_data, cli, tmp_path, tiny_clip, tar):
    cli("shards", "build", real_data / "tars" / tar, "--out", tmp_path / "shards", "--clip", tiny_clip)
    assert "ok" in cli("shards", "verify", tmp_path / "shards")
    message = cli("train", "products", "--out", tmp_path / "run", f"data.shards={tmp_path / 'shards'}", fails=True)
    assert "has 0 training captions" in message
