"""Files that released versions wrote. They must never be remade."""

import shutil

import numpy as np
import pytest
import torch

import monge_dist
from monge_dist.config.loading import load_recipe
from monge_dist.core.serialization import deserialize
from monge_dist.engines.world import World
from monge_dist.run.folder import RunFolder
from monge_dist.run.plan import RunPlan
from monge_dist.run.preflight import open_inputs
from monge_dist.run.session import open_trainer
from tests.support import ROOT


def released(version, tmp_path):
    return shutil.copytree(ROOT / f"tests/version_{version}", tmp_path / "released")


@pytest.mark.parametrize(("version", "name"), [(1, "text"), (1, "arrays"), (2, "arrays")])
def test_a_map_gives_what_it_gave(version, name):
    x, y = np.load(ROOT / f"tests/version_{version}/{name}.npy")
    np.testing.assert_allclose(monge_dist.load(ROOT / f"tests/version_{version}/{name}")(torch.tensor(x)), y, atol=1e-4)


def test_a_token_map_gives_what_it_gave(cli, tmp_path):
    files = ROOT / "tests/version_2"
    cli("apply", files / "text", files / "shards", "--out", tmp_path / "y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.load(files / "text.npy"), atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_text_run_resumes_and_says_that_its_order_is_new(cli, tmp_path, version):
    files = released(version, tmp_path)
    assert "ok" in cli("shards", "verify", files / "shards")
    overrides = [f"data.shards={files / 'shards'}", "train.steps=5", "engine.kind=single", "engine.zero_stage=0"]
    output = cli("train", files / "text/recipe.toml", "--out", files / "text", *overrides)
    assert all(words in output for words in ("resumed from step 3", "from the start of its window", "at step 5"))


def test_a_run_on_arrays_resumes(cli, tmp_path):
    run = released(2, tmp_path) / "arrays"
    assert "resumed from step 3" in cli("train", run / "recipe.toml", "--out", run, "train.steps=5")


def test_a_checkpoint_of_deepspeeds_loads_whole(tmp_path):
    files, folder = ROOT / "tests/version_2", RunFolder(tmp_path)
    overrides = [f"data.shards={files / 'shards'}", "engine.kind=single", "engine.zero_stage=0"]
    recipe = load_recipe(str(files / "text/recipe.toml"), overrides)
    saved = deserialize("checkpoint", next(files.glob("text/checkpoints/*")).read_bytes(), "")
    with open_trainer(RunPlan(recipe, folder, open_inputs(recipe, folder)), World(torch.device("cpu"))) as (trainer, _):
        trainer.load_state_dict(saved)
        for name, found in trainer.engine.state_dict().items():
            expected = saved["engine"][name]
            torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)
            assert all((found["weights"][key] == value).all() for key, value in expected["weights"].items())
