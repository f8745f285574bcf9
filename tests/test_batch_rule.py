"""How a run's batch, rates and steps follow its GPUs."""

import shutil
import tomllib

import pytest

from monge_dist.config.loading import load_recipe, stated_values
from monge_dist.config.scaling import LEAST_STEPS, settings_for_gpus
from monge_dist.launch.folder import RunFolder
from tests.support import tiny


def chosen(name, gpus, *overrides):
    return settings_for_gpus(load_recipe(name, ["data.shards=x", *overrides]), stated_values(overrides), gpus)


def test_each_gpu_gets_the_recipes_batch_and_the_rates_make_up_for_the_steps():
    assert chosen("cc3m", 16) == {"train.batch": 3600, "train.steps": 3750, "map.lr": 4e-4, "potential.lr": 4e-4}
    short = chosen("embeddings", 256)
    assert (short["train.batch"], short["train.steps"]) == (256 * 256, LEAST_STEPS)
    assert short["map.lr"] * LEAST_STEPS == pytest.approx(1e-3 * 600, rel=0.01)


def test_what_the_user_sets_stays():
    assert chosen("cc3m", 16, "train.batch=225") == chosen("cc3m", 16, "train={batch=225}") == {}
    assert chosen("cc3m", 16, "map.lr=1e-4") == chosen("cc3m", 16, "train.steps=10") == {"train.batch": 3600}
    assert chosen("cc3m", 16, "train.steps=9000").keys() == {"train.batch", "map.lr", "potential.lr"}
    assert chosen("cc3m", 1) == chosen("cc3m", 0) == chosen("published", 16) == {}


@pytest.fixture
def recipe_file(tmp_path):
    file = tmp_path / "small.toml"
    file.write_text('task = "text_to_image"\n[map]\nkind = "mlp"\n[train]\nbatch = 8\nbase_batch = 8\nsteps = 600\n')
    return file


@pytest.fixture
def train_on(cli, shards, recipe_file, tmp_path, monkeypatch):
    """Claims the run folder as so many GPUs would, and leaves a checkpoint's name in it. Returns the saved recipe."""

    def leave_checkpoint(plan):
        folder = plan.folder.checkpoints(plan.recipe.checkpoint.url).folder
        (folder / f"step-000000001-{'0' * 16}.safetensors").write(b"")
        return True

    def train(gpus, *overrides):
        monkeypatch.setattr("monge_dist.launch.train.gpu_count", lambda *_: gpus)
        monkeypatch.setattr("monge_dist.launch.launcher.gpu_count", lambda *_: gpus)
        monkeypatch.setattr("monge_dist.launch.train.train_here", leave_checkpoint)
        monkeypatch.setattr("monge_dist.launch.train.launch", lambda work, *_, **__: work())
        cli("train", recipe_file, "--out", tmp_path / "run", "--nproc", gpus or 2, f"data.shards={shards}", *overrides)
        saved = RunFolder(tmp_path / "run").read_recipe()
        return saved.train.batch, saved.train.steps, saved.map.lr

    return train


def test_a_run_keeps_its_choice_on_any_other_number_of_gpus(train_on):
    assert train_on(4) == train_on(16) == train_on(1) == train_on(0) == (32, 300, 2e-3)
    assert train_on(2, "train.steps=900") == (32, 900, 2e-3)


def test_the_choice_outlives_the_run_folder(train_on, tmp_path):
    url = f"checkpoint.url={tmp_path / 'elsewhere'}"
    first = train_on(4, url)
    shutil.rmtree(tmp_path / "run")
    assert train_on(16, url) == first == (32, 300, 2e-3)


def test_a_run_that_began_at_the_recipes_batch_stays_there(train_on):
    assert train_on(0) == train_on(8) == (8, 600, 1e-3)


def test_submit_says_what_it_chose_and_the_job_does_not_choose_again(cli, shards, tmp_path, monkeypatch):
    words = [word for word in tiny(shards) if not word.startswith("train.")]
    said = []
    monkeypatch.setattr("monge_dist.launch.sizing.print", lambda text, file: said.append(text), raising=False)
    script = cli("submit", "cc3m", *words, "--site", "gpu8", "--nodes", 4, "--out", tmp_path / "run", "--dry-run")
    assert "for 32 GPUs" in said[0]
    assert "train.batch=7200 train.steps=2652" in said[0]
    (copy := tmp_path / "copy.toml").write_text(script.split("END_OF_FILE")[1].partition("\n")[2])
    assert tomllib.loads(copy.read_text())["train"]["batch"] == 32 * 225
    assert chosen(str(copy), 32) == {}
