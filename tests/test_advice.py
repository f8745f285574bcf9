"""The advice in an error message, followed once, mends the command."""

import re
from importlib import metadata

import pytest

from monge_dist import MongeError
from monge_dist.config.loading import load_recipe
from monge_dist.launch import needs
from monge_dist.launch.folder import RunFolder
from monge_dist.nn.small_decoder import SmallDecoder
from tests.support import tiny


def advice_in(message):
    return re.findall(r"[\w.]+=\w+", re.split(r"; (?:or )?(?:set|choose)|, or choose", message)[-1])


@pytest.mark.parametrize(
    "words",
    [["objective=two_way", "cost.name=pnorm"], ["objective=likelihood", "map.kind=cmgn", "cost.name=geodesic"]],
)
def test_keys_that_disagree(words):
    with pytest.raises(MongeError) as refusal:
        load_recipe("annulus", words)
    assert load_recipe("annulus", words + advice_in(str(refusal.value))).objective == "saddle"


def test_a_missing_deepspeed(monkeypatch, tmp_path):
    monkeypatch.setattr(metadata, "version", lambda _: "0.1")
    words = ["engine.kind=deepspeed", "engine.zero_stage=1", "optimizer.kind=adamw"]
    with pytest.raises(MongeError) as refusal:
        needs.check_needs(load_recipe("gradient_field", words), RunFolder(tmp_path), False)
    assert load_recipe("gradient_field", words + advice_in(str(refusal.value))).engine.kind == "ddp"


def test_generate_takes_the_key_that_its_error_names(cli, id_shards, tmp_path):
    cli("train", "products", "--out", tmp_path / "run", *tiny(id_shards))
    SmallDecoder("another", None, 24, 16, [32]).save_pretrained(tmp_path / "decoder")
    command = ["generate", tmp_path / "run", "x=1", "--decoder", tmp_path / "decoder", "--out", tmp_path / "pictures"]
    assert "set decoder.same_clip=true" in cli(*command, fails=True)
    assert cli(*command, "decoder.same_clip=true").splitlines() == [str(tmp_path / "pictures/000-decoded-x-1.png")]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train=3", "as in train.steps="),
        ("train.steps=true", "not a switch"),
        ("train.batch=1e13", "less than or equal to"),
        ("cost.known=0,1", "takes a list"),
        ("site.partition=gpu", "only `submit` and `download`"),
        ("data.source=me:hunter2@host/a.csv", "***@host/a.csv has a user and a host but no scheme"),
    ],
)
def test_a_value_of_the_wrong_form_is_explained(cli, tmp_path, word, message):
    assert message in cli("train", "annulus", "--out", tmp_path, word, fails=True)
