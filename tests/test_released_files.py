"""Files that released versions wrote. They must never be remade."""

import shutil

import numpy as np
import pytest
import torch

import monge_dist
from monge_dist.config.loading import load_recipe
from monge_dist.core.serialization import deserialize
from monge_dist.engines.world import World
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.plan import RunPlan
from monge_dist.launch.preflight import open_inputs
from monge_dist.launch.session import open_trainer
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


APPLICATIONS = ["gradient_field", "inpainting", "lighting", "lighting_mgn", "population", "shadow"]


@pytest.mark.parametrize("name", APPLICATIONS)
def test_each_tasks_map_and_checkpoint_give_what_they_gave(name):
    run, given = ROOT / "tests/version_2" / name, np.load(ROOT / f"tests/version_2/{name}.npz")
    inputs = [torch.tensor(given["x"])]
    if name == "inpainting":
        inputs.append(torch.nn.functional.pad(torch.zeros(2, 1, 4, 4), (2, 2, 2, 2), value=1.0))
    np.testing.assert_allclose(monge_dist.load(run)(*inputs), given["y"], atol=1e-4)
    assert monge_dist.load(next(run.glob("checkpoints/*")))(*inputs).shape == given["y"].shape


@pytest.mark.parametrize("name", APPLICATIONS)
def test_each_task_resumes(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(released(2, tmp_path))
    output = cli("train", f"{name}/recipe.toml", "--out", name, "train.steps=5")
    assert all(words in output for words in ("resumed from step 3", "finished at step 5"))


def test_a_released_map_inverts_interpolates_and_is_saved_again(tmp_path):
    transport, x = monge_dist.load(ROOT / "tests/version_2/lighting"), torch.rand(5, 3)
    torch.testing.assert_close(transport.inverse(transport(x)), x, atol=1e-3, rtol=0)
    torch.testing.assert_close(transport.interpolate(x, 0.5), (x + transport(x)) / 2)
    transport.save(tmp_path / "again.safetensors")
    assert torch.equal(monge_dist.load(tmp_path / "again.safetensors")(x), transport(x))
    with pytest.raises(monge_dist.MongeError, match="repeat its `train` or `fit` command"):
        monge_dist.load(ROOT / "tests/version_2/shadow").potential(x[:, :2])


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
