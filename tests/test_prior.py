"""The recipe `prior`, its pairs and its report."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import monge_dist
from monge_dist.core.hashing import vector_hashes
from monge_dist.data.shard_reader import ShardSet
from monge_dist.metrics.draws import ContentScorer, copy_scores, draw_scores
from monge_dist.metrics.paired import PairedScorer
from tests.support import PROGRAM, last_checkpoint, normal, read, relative_error, run_process

SMALL = "map.width=32 potential.width=16 train.batch=33 bank=64 mixture=3 engine.kind=auto engine.precision=fp32"


@pytest.fixture
def paired_shards(cli, tmp_path):
    """A caption's image is its mirror image, which no unpaired method would find."""
    texts = normal(1200, 8)
    np.save(tmp_path / "texts.npy", 3 + texts)
    np.save(tmp_path / "images.npy", 3 - texts)
    sides = ["--text-emb", tmp_path / "texts.npy", "--image-emb", tmp_path / "images.npy"]

    def build(pairs):
        cli("shards", "build", *sides, "--pairs", pairs, "--out", tmp_path / f"shards-{pairs}")
        return tmp_path / f"shards-{pairs}"

    return build


def test_kept_pairs_are_true_training_pairs_and_change_no_other_part(paired_shards, cli):
    plain, some, every = map(paired_shards, (0, 200, 10**6))
    assert [ShardSet(str(url)).manifest.kept_pairs for url in (plain, some, every)] == [0, 200, 1080]
    assert [ShardSet(str(url)).manifest.format_version for url in (plain, some)] == [2, 3]
    pairs = read(some, "pairs")
    np.testing.assert_allclose(pairs["text"] + pairs["image"], 6, atol=0.01)
    assert not np.isin(vector_hashes(read(every, "pairs")["image"]), vector_hashes(read(every, "test")["image"])).any()
    for part in ("text", "image"):
        np.testing.assert_array_equal(read(some, part)[part], read(plain, part)[part])
    assert "ok" in cli("shards", "verify", some)


def test_the_paired_prior_learns_from_the_kept_pairs_and_ours_only_as_asked(paired_shards, cli, tmp_path):
    shards, cosines = paired_shards(2000), {}
    for name, words in {"unpaired": ["data.pairs=0"], "both": []}.items():
        words += [f"data.shards={shards}", *SMALL.split(), "train.steps=100", "train.batch=128", "map.lr=0.02"]
        cli("train", "prior", "--out", tmp_path / name, *words)
        cli("evaluate", tmp_path / name)
        report = json.loads((tmp_path / name / "report.json").read_text())
        cosines[name] = report["scores"]["ours_mean"]["cosine"]
    assert report["scores"]["paired_prior_mean"]["cosine"] > 0.98
    assert cosines["both"] > cosines["unpaired"] + 0.05
    assert report["not_computed"].keys() <= {"image metrics", "pictures"}
    assert [point["spread"] for point in report["variety"]] == sorted(point["spread"] for point in report["variety"])
    assert "keeps 1080" in cli("train", "prior", "--out", tmp_path / "x", *words, "data.pairs=5000", fails=True)


def test_the_paired_prior_reads_no_recipe_from_the_working_folder(paired_shards, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prior").write_text("not a recipe")
    words = [f"data.shards={paired_shards(100)}", "train.steps=2", "engine.kind=single"]
    cli("train", "embeddings", "--out", "run", *words)
    cli("evaluate", "run")
    assert "paired_prior_mean" in json.loads((tmp_path / "run/report.json").read_text())["scores"]


def test_ranks_pieces_and_a_resume_change_nothing(paired_shards, cli, tmp_path):
    words = [f"data.shards={paired_shards(100)}", *SMALL.split(), "train.schedule=constant", "train.warmup=0"]

    def train(out, *more):
        return cli("train", "prior", "--out", tmp_path / out, *words, *more)

    train("whole", "train.steps=6")
    train("resumed", "train.steps=3")
    assert "resumed from step 3" in train("resumed", "train.steps=6")
    assert (tmp_path / "resumed/map.safetensors").read_bytes() == (tmp_path / "whole/map.safetensors").read_bytes()
    words += ["train.steps=6", "engine.kind=deepspeed", "engine.zero_stage=2", "train.accumulate=2"]
    run_process(*PROGRAM, "train", "prior", "--out", tmp_path / "ranks", "--nproc", 2, *words)
    assert relative_error(*(last_checkpoint(tmp_path / run) for run in ("ranks", "whole")), "exp_avg") < 1e-3


@pytest.mark.parametrize("overrides", ["engine.precision=bf16", "map.kind=transformer map.head_width=8"])
def test_it_traces_as_one_graph(cli, shards, tmp_path, monkeypatch, overrides):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    words = [f"data.shards={shards}", *SMALL.split(), "train.steps=2", "engine.compile=true", *overrides.split()]
    assert "are in use" in cli("train", "prior", "--out", tmp_path / "run", *words)
    assert "energy_score" in cli("evaluate", tmp_path / "run")


def test_epsilon_follows_the_models_temperature_and_captions_get_several_draws(cli, id_shards, tmp_path):
    cli("train", "prior", "--out", tmp_path / "run", f"data.shards={id_shards}", *SMALL.split(), "train.steps=2")
    transport = monge_dist.load(tmp_path / "run")
    assert ShardSet(str(id_shards)).manifest.temperature == 0.07  # an untrained model's
    assert transport.epsilon == pytest.approx(0.07 * (1 + (100 / 60) ** 0.5), rel=0.05)
    draws = transport.sample(["a fine thing", "another"], 2, seed=1)
    torch.testing.assert_close(transport.sample("another", 2, seed=1), draws[1], atol=0.02, rtol=0)
    assert (draws[0, 0] - draws[0, 1]).norm() > 1


def test_the_scores_of_draws_have_their_known_values():
    a, b, c = torch.eye(3)
    scores = draw_scores(torch.stack([a, b]).repeat(5, 1, 1), c.repeat(5, 1))
    assert (scores["energy_score"].value, scores["spread"].value) == pytest.approx((2**0.5 / 2, 2**0.5))
    copies = copy_scores({"map": torch.stack([a, c])}, [5 * a[None], b[None]])["map"]
    assert (copies["nearest_training"].value, copies["copies"].value) == (0.5, 0.5)
    images = functional.normalize(torch.stack([a, a + 0.1 * c, b, b + 0.1 * c]))
    content = ContentScorer(["Red hat", "red hat!", "blue shoe", "blue shoe"], PairedScorer(images))
    assert (content(images)["content"].value, content(images.flip(0))["content"].value) == pytest.approx((1, 0))


def test_on_products_it_foretells_the_image_far_better_than_the_gaussian_plan(real_data, cli, tmp_path):
    files = {name: real_data / f"clip-products/{name}.npy" for name in ("train_text", "train_image")}
    sides = ["--text-emb", files["train_text"], "--image-emb", files["train_image"], "--unpaired"]
    cli("shards", "build", *sides, "--out", tmp_path / "shards")
    words = [f"data.shards={tmp_path / 'shards'}", "engine.kind=single", "train.steps=120"]
    cli("train", "prior", "--out", tmp_path / "run", *words)
    texts, images = (np.load(real_data / f"clip-products/test_{side}.npy") for side in ("text", "image"))
    draws = monge_dist.load(tmp_path / "run").sample(texts, 4)
    assert draw_scores(draws, torch.from_numpy(images).float())["energy_score"].value < 0.28  # that plan has 0.295
