"""A run whose training goes wrong does not export the wreck."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import monge_dist
from monge_dist.core.protocols import Validation
from monge_dist.metrics.paired import PairedScorer
from monge_dist.metrics.two_sample import mismatch_validation, two_sample_test
from monge_dist.training import loop, schedule
from monge_dist.training.best_weights import BestWeights
from monge_dist.training.loop import Trainer
from tests.support import tiny


def test_the_mismatchs_terms_give_its_value_and_its_standard_error():
    found = []
    for _ in range(200):
        mapped, target = 1.5 * torch.randn(300, 3) + 0.5, torch.randn(300, 3)
        found.append(mismatch_validation(mapped, target))
    assert found[-1].error == pytest.approx(two_sample_test(mapped, target).mismatch, rel=1e-3)
    predicted = (
        np.mean([sum(float(rows.var()) / 300 for rows in validation.error_terms) for validation in found]) ** 0.5
    )
    assert np.std([validation.error for validation in found]) == pytest.approx(predicted, rel=0.25)


def test_later_weights_are_kept_within_the_leeway_of_the_best():
    best, kept = BestWeights(), []
    for step, error in enumerate([5, 1, 2.5, 3.5, 2.9]):
        best.offer(torch.nn.Linear(1, 1), Validation.of_error(error, leeway=2), step)
        kept.append(best.step)
    assert kept == [0, 1, 2, 2, 4]


def after_each_round(monkeypatch, change):
    """`change` gets the averaged map and the step."""
    after_round = Trainer._after_round

    def changing(trainer, *arguments):
        change(trainer.average.network["map"], trainer.step)
        after_round(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_after_round", changing)


def test_slow_validations_leave_a_time_limit_to_training(monkeypatch):
    clock, validate = SimpleNamespace(now=time.time(), perf_counter=time.perf_counter), Trainer._validate
    clock.time = lambda: clock.now

    def spend(seconds):
        clock.now += seconds

    for module in (loop, schedule):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Trainer, "_validate", lambda trainer, offer: spend(1000) or validate(trainer, offer))
    steps = []
    after_each_round(monkeypatch, lambda _, step: steps.append(step) or spend(100))
    x, y = np.random.default_rng(0).standard_normal((2, 300, 2))
    monge_dist.fit(x, y, max_seconds=24_000, settings={"candidates": "network", "train.steps": 1000, "map.width": 8})
    assert 35 <= len(steps) <= 80  # of the 80 that the limit holds; ten validations would leave 8


@pytest.fixture
def train_wrecked(cli, shards, tmp_path, monkeypatch):
    """From a step on, the map's output is shifted: clearly, but too little to count as a divergence."""

    def train(first):
        after_each_round(monkeypatch, lambda transport, step: transport.network[-1].bias.fill_(0.4 * (step >= first)))
        settings = tiny(shards, "map.kind=mlp", "train.steps=10", "map.lr=1e-5")
        return cli("train", "products", "--out", tmp_path, *settings)

    return train


def test_a_text_run_exports_the_weights_from_before_it_went_wrong(train_wrecked, tmp_path):
    output = train_wrecked(7)
    assert "keeping the weights of step 6" in output
    assert "went back" not in output
    assert not monge_dist.load(tmp_path).network.network[-1].bias.any()


def test_a_run_that_only_got_worse_exports_its_closed_form_start_and_says_so(train_wrecked, tmp_path):
    assert "warning: training only made the map worse" in train_wrecked(1)
    assert monge_dist.load(tmp_path).network.network[-1].bias.abs().max() < 0.01


def test_a_run_that_only_got_worse_and_has_no_such_start_exports_nothing(cli, tmp_path, monkeypatch):
    after_each_round(monkeypatch, lambda transport, _: [weight.fill_(3) for weight in transport.parameters()])
    assert "only made the map worse" in cli("train", "gradient_field", "--out", tmp_path, "train.steps=10", fails=True)
    assert not (tmp_path / "map.safetensors").exists()


def test_too_high_a_rate_leaves_no_map_worse_than_the_gaussian_one(cli, real_data, tmp_path):
    folder = real_data / "clip-products"
    sides = ["--text-emb", folder / "train_text.npy", "--image-emb", folder / "train_image.npy"]
    cli("shards", "build", *sides, "--unpaired", "--out", tmp_path / "shards")
    settings = [f"data.shards={tmp_path / 'shards'}", "engine.kind=single", "potential.lr=0.05", "train.steps=150"]
    cli("train", "embeddings", "--out", tmp_path / "run", *settings)
    texts, images = (torch.from_numpy(np.load(folder / f"test_{side}.npy")).float() for side in ("text", "image"))
    assert PairedScorer(images)(monge_dist.load(tmp_path / "run")(texts))["energy"].value < 0.0012
