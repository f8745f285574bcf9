"""The program's own files, emptied, cut, flipped or replaced, give a message and never a traceback."""

import json
import random
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tomli_w

import monge_dist
from monge_dist.cli.app import run_command
from monge_dist.core.serialization import deserialize
from tests.support import ROOT, tiny

ODD_VALUES = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "x", "\0", [], [1], [[]], {}, {"a": 1}]
BUILD = ["shards", "build", "--text-emb", "text.npy", "--image-emb", "image.npy", "--out"]
SETTINGS = tiny("set", "map.kind=mlp", "checkpoint.url=saved", "train.steps=2")
TRAIN, STATUS = ["train", "products", "--out", "run", *SETTINGS], ["status", "run"]
SUBMIT, APPLY = ["submit", *TRAIN[1:], "--dry-run"], ["apply", "run", "set", "--out", "y.npy"]
EVALUATE = ["evaluate", "run"]
READERS = {
    "run/progress.json": [STATUS, SUBMIT, TRAIN, APPLY],
    "run/data.json": [STATUS, SUBMIT, TRAIN, EVALUATE],
    "run/recipe.toml": [STATUS, SUBMIT, TRAIN, APPLY, EVALUATE, ["generate", "run", "a cat", "--out", "pictures"]],
    "run/slurm/jobs.json": [STATUS, SUBMIT],
    "run/map.safetensors": [APPLY, EVALUATE],
    "saved/run.json": [SUBMIT, TRAIN],
    "saved/step-*": [STATUS, TRAIN, ["apply", "FILE", *APPLY[2:]]],
    "old/map.safetensors": [["apply", "FILE", "x.npy", "--out", "y.npy"]],
    "set/manifest.json": [
        ["shards", "inspect", "set"],
        ["shards", "verify", "set"],
        APPLY,
        TRAIN,
        [*BUILD, "set", "--overwrite"],
    ],
    "half/*.scan": [[*BUILD, "half"]],
    "half/*.done": [[*BUILD, "half"]],
}


@pytest.fixture
def restore(cli, tmp_path, monkeypatch):
    """Makes one of each file in the working directory. Returns a function that puts them all back."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for seed, name in enumerate(("text.npy", "image.npy")):
        np.save(name, np.random.default_rng(seed).normal(size=(80, 4)))
    cli(*BUILD, "set")
    for stage in ("scan", "encode"):
        cli(*BUILD, "half", "--stage", stage)
    cli(*TRAIN)
    Path("run/slurm").mkdir()
    Path("run/slurm/jobs.json").write_text('{"train": "7", "evaluate": "8"}')
    monkeypatch.setattr("monge_dist.cluster.queue.job_state", lambda _: None)
    shutil.copytree(ROOT / "tests/version_2/arrays", "old")
    np.save("x.npy", np.load(ROOT / "tests/version_2/arrays.npy")[0])
    shutil.copytree(work, tmp_path / "whole")

    def put_back():
        for entry in work.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(tmp_path / "whole", work, dirs_exist_ok=True)

    return put_back


def misshapen(value, chance):
    """With one part left out, or of another type."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.15:
        return chance.choice([odd for odd in ODD_VALUES if type(odd) is not type(value)])
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.2:
        del value[key]
    else:
        value[key] = misshapen(value[key], chance)
    return value


def damaged(file, chance):
    content, place = file.read_bytes(), chance.randrange(file.stat().st_size)
    kind = chance.choice(["empty", "cut", "flipped", "noise", "foreign", *["misshapen"] * 5])
    with suppress(TypeError, AttributeError):  # TOML cannot spell it
        if kind == "misshapen" and file.suffix == ".toml":
            return tomli_w.dumps(misshapen(tomllib.loads(content.decode()), chance)).encode()
    if kind == "misshapen" and file.suffix in (".json", ".done"):
        return json.dumps(misshapen(json.loads(content), chance)).encode()
    foreign = [b"[" * 10**5, b'{"name": "demo", "version": 1}', b'title = "demo"', Path("text.npy").read_bytes()]
    whole = {"empty": b"", "cut": content[:place], "noise": chance.randbytes(99), "foreign": chance.choice(foreign)}
    return whole.get(kind) if kind in whole else flipped(content, 8 * place + chance.randrange(8))


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def try_damage(pattern, chance, monkeypatch):
    file = max(Path().glob(pattern))
    file.write_bytes(damaged(file, chance))
    for words in READERS[pattern]:
        monkeypatch.setattr("sys.argv", ["monge-dist", *(str(file) if word == "FILE" else word for word in words)])
        with pytest.raises(SystemExit) as ended:
            run_command()
        assert not ended.value.code or ended.value.code.startswith("error: ")


def test_no_damage_gives_a_traceback(restore, monkeypatch):
    chance = random.Random(0)
    for pattern in list(READERS) * 4:
        try_damage(pattern, chance, monkeypatch)
        restore()


@pytest.mark.parametrize("content", ["", "[1]", '{"name": "demo"}'])
def test_the_message_names_the_file_and_its_advice_leads_on(restore, cli, content):
    removable = {"run/data.json": TRAIN, "saved/run.json": TRAIN, "run/slurm/jobs.json": STATUS}
    for pattern, words in (removable | dict.fromkeys(["half/*.scan", "half/*.done"], (*BUILD, "half"))).items():
        (file := max(Path().glob(pattern))).write_text(content)
        message = cli(*words, fails=True)
        assert f"{file} is damaged" in message
        assert "remove it" in message
        file.unlink()
        cli(*words)
        restore()

    Path("run/progress.json").write_text(content)
    assert "finished" in cli(*STATUS)
    Path("run/recipe.toml").write_text(content)
    assert "into a new --out" in cli(*TRAIN, fails=True)
    cli(*TRAIN, "--out", "new")
    shutil.copy("new/recipe.toml", "run")
    shutil.rmtree("new")
    Path("run/map.safetensors").write_text(content)
    assert "repeat its `train`" in cli(*APPLY, fails=True)
    cli(*TRAIN)
    cli(*APPLY)


@pytest.mark.usefixtures("restore")
def test_every_flipped_bit_of_a_map_is_refused():
    content = Path("run/map.safetensors").read_bytes()
    assert safetensors.torch.load(content).keys()
    version, header = content.index(b"format_version"), 8 + int.from_bytes(content[:8], "little")
    bits = [*range(8 * (version + 40)), *random.Random(0).sample(range(8 * header), 500)]
    for bit in (*bits, *range(8 * header, 8 * len(content), 101)):
        with pytest.raises(monge_dist.MongeError):
            deserialize("map", flipped(content, bit), "the map")


@pytest.mark.usefixtures("restore")
def test_a_manifest_with_a_wrong_number_is_refused(cli):
    file = Path("set/manifest.json")
    manifest = json.loads(file.read_text())
    fewer_rows = json.loads(json.dumps(manifest).replace('"rows": 36', '"rows": 35'))
    for wrong in (fewer_rows, manifest | {"block_rows": 16}, manifest | {"widths": {"text": 5, "image": 5}}):
        file.write_text(json.dumps(wrong))
        assert "misdescribes" in cli(*TRAIN, "--out", "new", "checkpoint.url=elsewhere", fails=True)
