"""Names from a list, in any letter case."""

import numpy as np
import pytest

import monge_dist
from monge_dist import MongeError
from monge_dist.config.build import BuildSpec
from monge_dist.config.choices import choices_of
from monge_dist.config.loading import keys_of, load_recipe, parse, parse_overrides
from monge_dist.config.site import load_site
from monge_dist.nn.clip import identify_clip


def test_a_recipe_is_the_same_in_capitals():
    words = "task=arrays objective=two_way cost.name=cosine engine.kind=ddp engine.precision=bf16 engine.compile=auto "
    words += "engine.deterministic=true optimizer.kind=adamw map.kind=skip data.source=example:north_cap"
    plain = load_recipe("annulus", words.split())
    assert load_recipe("Annulus.TOML", words.upper().split()) == plain
    assert load_recipe("annulus", [*words.split(), "objective= Two-Way ", "engine.deterministic=True"]) == plain


def test_a_site_profile_and_a_build_take_capitals():
    site = load_site("GPU8", ["gpu_option=GRES", "container.runtime=Pyxis", "Environment.http_Proxy=x"])
    assert (site.gpu_option, site.container.runtime, site.environment["http_Proxy"]) == ("gres", "pyxis", "x")
    build = parse(BuildSpec, {"inputs": ["A"], "tokens": "IDs", "fields": parse_overrides(["Text=emb.npy"])})
    assert (build.inputs, build.tokens, build.fields.text) == (["A"], "ids", "emb.npy")


def test_no_list_has_two_names_that_differ_in_case_alone():
    for field in keys_of(type(load_recipe("annulus"))).values():
        names = list(choices_of(field.annotation))
        assert len({name.lower() for name in names}) == len(names)


def test_fit_takes_a_cost_with_a_capital(cli, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 300, 2))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y + 3)
    cli("Fit", tmp_path / "x.npy", tmp_path / "y.npy", "--Cost", "Quadratic", "--out", tmp_path / "a", "train.steps=5")
    assert 'name = "quadratic"' in (tmp_path / "a/recipe.toml").read_text()
    monge_dist.fit(x, y + 3, "QUADRATIC", out=tmp_path / "b", settings={"train.steps": 5, "objective": "Likelihood"})
    assert 'kind = "cmgn"' in (tmp_path / "b/recipe.toml").read_text()
    with pytest.raises(MongeError, match="did you mean cosine"):
        monge_dist.fit(x, y, "COSIN")


def test_a_clip_model_has_one_spelling():
    assert identify_clip("vit-b/32", "OpenAI") == identify_clip("ViT-B-32-quickgelu", "openai")
    assert identify_clip("HF-Hub:Owner/Model", None).name == "hf-hub:Owner/Model"
    with pytest.raises(MongeError, match="did you mean openai"):
        identify_clip("ViT-B-32", "open-ia")


@pytest.mark.parametrize("text", ["1.10", "1e5", "0x10", "1_000", "+5", "12#ab", "inf"])
def test_a_key_that_takes_text_gets_what_was_typed(text):
    assert load_site("generic", [f"account={text}"]).account == text


def test_a_key_that_takes_a_number_gets_a_plain_one():
    recipe = load_recipe("annulus", ["train.steps=1e3", "train.batch=1_024", "map.lr=1e-3", "engine.zero_stage=+0"])
    found = recipe.train.steps, recipe.train.batch, recipe.map.lr, recipe.engine.zero_stage
    assert (found, list(map(type, found))) == ((1000, 1024, 0.001, 0), [int, int, float, int])


def test_sbatch_options_are_spelled_as_sbatch_does():
    site = load_site("gpu8", ["sbatch.--QoS=Long", "sbatch.mail_type=END", "sbatch.Exclusive=FALSE", "task_memory=8g"])
    assert site.sbatch == {"exclusive": False, "mem": "0", "qos": "Long", "mail-type": "END"}


def test_a_queued_build_does_not_queue_itself_again(cli, tmp_path):
    np.save(rows := tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(50, 4)))
    words = ["--text-emb", rows, "--image-emb", rows, "--out", tmp_path / "shards", "--Site", "Generic", "--Dry-Run"]
    scripts = cli("shards", "build", *words).lower()
    assert "shards build" in scripts
    assert "--site" not in scripts
    assert "--dry-run" not in scripts
