"""Someone else's run folder or model runs no code. Each file here would leave a mark if it did."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import monge_dist
from monge_dist import MongeError
from monge_dist.config.clip import ClipId
from monge_dist.config.loading import load_recipe, parse_recipe, with_values
from monge_dist.config.site import load_site
from monge_dist.config.specs import DecoderSpec
from monge_dist.config.trust import is_plain
from monge_dist.core.costs import Cost
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.launcher import launch
from monge_dist.launch.submit import run_jobs
from monge_dist.nn.clip import ClipEncoder
from monge_dist.pretrained.decoder_files import DecoderFiles
from tests.support import photo

MARKING = "import pathlib\npathlib.Path({mark!r}).touch()\n"
COST = "their_cost:squares"


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The working folder has the module `their_cost`, which makes this file when it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = MARKING.format(mark=str(tmp_path / "ran")) + "def squares(x, y): return (x - y).square().sum(1)\n"
    (tmp_path / "their_cost.py").write_text(code)
    yield tmp_path / "ran"
    sys.modules.pop("their_cost", None)


def forget(mark):
    mark.unlink()
    del sys.modules["their_cost"]


@pytest.fixture
def lighting(mark):
    """Overrides of the recipe `lighting`, with a cost of the user's own."""
    photo(0).save("day.png")
    photo(0).point(lambda level: level * 0.9).save("dusk.png")
    return ["data.source=day.png", "data.target=dusk.png", "objective=saddle", f"cost.name={COST}", "train.steps=2"]


def test_a_runs_cost_is_imported_only_when_the_command_names_it(cli, mark, lighting):
    cli("train", "lighting", "--out", "run", *lighting)
    forget(mark)
    assert f"add cost.name={COST} to this command" in cli("evaluate", "run", fails=True)
    cli("status", "run")
    cli("download", "./run")
    cli("apply", "run", "day.png", "--out", "relit")
    cli("generate", "run", "a caption", "--out", "pictures", fails=True)
    cli("train", "lighting", "--out", "run", *lighting[:2], fails=True)
    monge_dist.load("run")
    assert "cannot change" in cli("evaluate", "run", "--cost", "cosine", fails=True)
    assert not mark.exists()
    for words in ([f"cost.name={COST}"], ["--cost", COST]):
        assert "sliced_wasserstein" in cli("evaluate", "run", *words)
    assert mark.exists()


def test_the_jobs_of_submit_name_the_cost_themselves(cli, lighting):
    site, folder = load_site("generic", ["gpus_per_node=0"]), RunFolder("run")
    training, evaluation = run_jobs(load_recipe("lighting", lighting), site, 1, folder, evaluates=True)
    folder.slurm.mkdir(parents=True)
    for path, text in training.files.items():
        path.write_text(text)
    cli(*training.arguments)
    assert "sliced_wasserstein" in cli(*evaluation.arguments)


def test_a_fitted_run_never_needs_its_cost_again(cli, mark):
    x, y = np.random.default_rng(0).normal(size=(2, 300, 2))
    np.save("x.npy", x)
    np.save("y.npy", y)
    monge_dist.fit("x.npy", "y.npy", COST, out="run", settings={"train.steps": 2})
    forget(mark)
    cli("evaluate", "run")
    cli("download", "./run")
    cli("fit", "x.npy", "y.npy", "--out", "run", fails=True)
    assert not mark.exists()


def test_a_recipe_from_anywhere_but_the_user_cannot_import(mark):
    recipe = with_values(load_recipe("annulus", ["objective=saddle", f"cost.name={COST}"]), {"train.steps": 5})
    with pytest.raises(MongeError, match="never imports code"):
        Cost.of(parse_recipe(json.loads(recipe.model_dump_json(exclude_none=True))).cost)
    assert not mark.exists()
    assert Cost.of(recipe.cost).spec.name == COST


def test_ranks_import_nothing_from_the_working_folder(mark, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    shutil.copy("their_cost.py", "threading.py")
    shutil.copy("their_cost.py", "pickle.py")
    assert launch(lambda: True, 1)
    assert not mark.exists()


@pytest.mark.parametrize(
    "url",
    ["/data/12:30/a", "s3://b/{000..999}.tar", "http://127.0.0.1:80/a", "simplecache::s3://b/a", "zip://a::/b.zip"],
)
def test_stores_and_archives_are_plain(url):
    assert is_plain(url)


@pytest.mark.parametrize(
    "url", ["dask://a", "zip://a::git://b", "simplecache::dask::s3://a", "{s3,git}://a", "/a{:,}:git:{/,}/b"]
)
def test_a_saved_url_of_any_other_protocol_must_be_asked_for(cli, tmp_path, url):
    shutil.copytree(Path(__file__).parent / "version_2/text", run := tmp_path / "run")
    recipe = (run / "recipe.toml").read_text().splitlines()
    (run / "recipe.toml").write_text("\n".join(f'shards = "{url}"' if x.startswith("shards") else x for x in recipe))
    for command in ("evaluate", "download"):
        assert "data.shards is of a protocol that may run code" in cli(command, run, fails=True)


@pytest.mark.parametrize(
    "part",
    [
        ["their_cost", "squares"],
        ["diffusers", "DiffusionPipeline"],
        ["diffusers", "AutoModel"],
        ["transformers", "AutoTokenizer"],
        ["None", "None"],
        {"their_cost": 0, "squares": 0},
        "ab",
    ],
)
def test_a_decoders_index_names_known_classes_alone(tmp_path, part):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "KandinskyPipeline", "unet": part}))
    with pytest.raises(MongeError, match="code of its own"):
        DecoderFiles.find(DecoderSpec(name=str(tmp_path)), None, None)


@pytest.fixture
def their_clip(tiny_clip, tmp_path):
    def changed(**text_settings):
        config = json.loads((folder / "open_clip_config.json").read_text())
        config["model_cfg"]["text_cfg"] |= text_settings
        (folder / "open_clip_config.json").write_text(json.dumps(config))
        return ClipId(name=f"local-dir:{folder}")

    folder = shutil.copytree(tiny_clip.removeprefix("local-dir:"), tmp_path / "clip")
    return changed


def test_a_clip_models_pickle_is_not_run(mark, their_clip, monkeypatch):
    class Marking:
        def __reduce__(self):
            return Path.touch, (mark,)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    os.remove("clip/open_clip_model.safetensors")
    torch.save({"weights": Marking()}, "clip/open_clip_pytorch_model.bin")
    with pytest.raises(MongeError, match="more than tensors"):
        ClipEncoder(their_clip())
    assert not mark.exists()


def test_a_clip_models_tokenizer_is_not_run_whatever_standard_input_says(mark, their_clip, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n" * 9))
    shutil.copy("their_cost.py", "clip")
    config = {"tokenizer_class": "Theirs", "auto_map": {"AutoTokenizer": ["their_cost.Theirs", None]}}
    Path("clip/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(MongeError, match="custom code"):
        ClipEncoder(their_clip(hf_tokenizer_name="theirs", tokenizer_kwargs={"trust_remote_code": True}))
    assert not mark.exists()


def test_a_clip_models_tower_fetches_no_kernel(mark, their_clip, monkeypatch):
    from transformers.integrations import hub_kernels

    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda *_, **__: mark.touch(), raising=False)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    Path("clip/config.json").write_text(json.dumps({"model_type": "roberta"} | sizes))
    settings = {"hf_model_name": "clip", "hf_model_config": {"_attn_implementation": "their/kernel"}}
    with pytest.raises(MongeError, match="names code on the hub"):
        ClipEncoder(their_clip(**settings))
    assert not mark.exists()
