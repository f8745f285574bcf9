"""A command replaces and removes only what it wrote, or the one file that the user names."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import monge_dist
from monge_dist.data.node_cache import NodeCache
from monge_dist.data.ownership import RECORDS_NAME
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from tests.support import ROOT, photo, tiny, write_tar

MINE = b"the user's own"
RELEASED_SCRIPT = b"""#!/bin/bash
python -m monge_dist shards build photos --out out --stage scan &
step=$!
while wait $step; code=$?; kill -0 $step 2>/dev/null; do :; done # a signal interrupts `wait`
exit $code
"""


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(path, content=MINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def steps_in(folder):
    return sorted(int(file.name.split("-")[1]) for file in Path(folder).glob("step-*.safetensors"))


def as_released(folder):
    """Version 0.2.0 wrote the same files, and no records."""
    for records in list(Path(folder).rglob(RECORDS_NAME)):
        shutil.rmtree(records)


class Killed(BaseException):
    pass


def is_killed_at(moment, command):
    """Ends `command` at its n-th change to a folder. As after SIGKILL, it cannot tidy up."""
    changes = itertools.count()

    def mortal(change):
        def call(*arguments, **options):
            if next(changes) >= moment:
                raise Killed
            return change(*arguments, **options)

        return call

    ways = {name: mortal(getattr(Location, name)) for name in ("touch", "remove", "remove_if_empty")}
    with mock.patch.multiple(Location, **ways), mock.patch("os.replace", mortal(os.replace)):
        try:
            command()
        except Killed:
            return True
    return False


@pytest.fixture
def build(cli):
    for seed, name in enumerate(("text.npy", "image.npy")):
        np.save(name, np.random.default_rng(seed).normal(size=(60, 4)))

    def run(*words, out="out", fails=False):
        sides = ["--text-emb", "text.npy", "--image-emb", "image.npy"]
        return cli("shards", "build", *sides, "--out", out, *words, fails=fails)

    return run


@pytest.fixture
def train(cli, shards):
    def run(*words, out="run", fails=False):
        settings = tiny(shards, "map.kind=mlp", "checkpoint.every=1", "checkpoint.keep=1", *words)
        return cli("train", "products", "--out", out, *settings, fails=fails)

    return run


@pytest.mark.parametrize(
    "name",
    [
        "train-20240115-000000.tar",
        "test-20240115-000000.tar",
        "unit-20240115-000000.scan",
        "text-20240115-000000.tar.20240116.partial",
        "film.mp4.partial",
        "manifest.json",
    ],
)
@pytest.mark.parametrize("out", ["out", "new/../out"])
def test_a_build_leaves_a_folder_of_other_files_alone(build, name, out):
    put(f"out/{name}", b'{"format_version": 1}')
    assert "new or empty folder" in build("--overwrite", out=out, fails=True)
    assert contents("out") == {name: b'{"format_version": 1}'}


def test_a_file_that_comes_during_a_build_stays(build):
    from monge_dist.data.building import Build

    def encode_and_put(self, encode=Build.encode):
        encode(self)
        put("out/text-20240115-000000.tar")

    with mock.patch.object(Build, "encode", encode_and_put):
        build()
    assert Path("out/text-20240115-000000.tar").read_bytes() == MINE


def test_a_failed_build_removes_its_folder_only_if_it_made_it(build):
    np.save("text.npy", np.full((60, 4), np.inf))
    Path("out").mkdir()
    for out in ("out", "new"):
        build(out=out, fails=True)
    assert (os.listdir("out"), Path("new").exists()) == ([], False)


@pytest.mark.parametrize("has_records", [True, False])
def test_a_build_that_is_killed_at_any_moment_leaves_a_whole_set_and_no_strays(build, cli, has_records):
    build(out="old")
    for moment in itertools.count():
        out = shutil.copytree("old", f"out{moment}")
        if not is_killed_at(moment, lambda out=out: build("--overwrite", "--seed", 1, out=out)):
            break
        assert "ok" in cli("shards", "verify", out)
        if not has_records and contents(out)["manifest.json"] == contents("old")["manifest.json"]:
            as_released(out)
        build("--overwrite", "--seed", 2, out=out)
        assert sorted(os.listdir(out)) == sorted(["manifest.json", *(s.name for s in ShardSet(out).manifest.shards)])
    assert moment > 10


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_released_set_is_replaced(build, version, is_finished):
    out = Path(shutil.copytree(ROOT / f"tests/version_{version}/shards", "out"))
    if not is_finished:
        (out / "manifest.json").unlink()
        shard = next(out.glob("text-*"))
        shard.rename(f"{shard}.0a1b2c3d.partial")
    before = set(os.listdir(out))
    build(*["--overwrite"] * is_finished)
    assert before & set(os.listdir(out)) <= {"manifest.json"}


def test_input_that_is_named_like_shards_is_read(cli):
    Path("in").mkdir()
    members = {f"{n}.{side}.npy": json.dumps([n + 1, 2]).encode() for n in range(20) for side in ("text", "image")}
    write_tar(Path("in/test-20240115-000000.tar"), {name.replace("npy", "json"): v for name, v in members.items()})
    cli("shards", "build", "in", "--field", "text=text.json", "--field", "image=image.json", "--out", "out")
    assert "20 rows" in cli("shards", "verify", "out")


@pytest.mark.parametrize("out", ["mine", "new/../mine", "link"])
@pytest.mark.parametrize("others", [[], ["data.json", "report.html", ".lock"]])
def test_a_folder_with_the_users_recipe_is_no_run(cli, shards, out, others):
    put("mine/recipe.toml", (ROOT / "launch/products.toml").read_bytes())
    for name in others:
        put(f"mine/{name}", b'{"fingerprint": "left thumb"}')
    os.symlink("mine", "link")
    before, command = contents("mine"), ["train", "mine/recipe.toml", *tiny(shards), "--out"]
    message = cli(*command, out, fails=True)
    assert contents("mine") == before
    assert "finished" in cli(*command, message.split()[-1])


def test_an_emptied_run_folder_does_not_own_the_users_recipe(cli):
    cli("train", "gradient_field", "--out", "run", "train.steps=1")
    for entry in Path("run").glob("[!.]*"):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copy(ROOT / "launch/gradient_field.toml", "run/recipe.toml")
    assert "holds other files" in cli("train", "run/recipe.toml", "--out", "run", "train.steps=1", fails=True)


@pytest.mark.parametrize("has_records", [True, False])
def test_the_users_files_in_a_run_folder_stay(cli, has_records):
    def train_and_evaluate(steps):
        cli("train", "gradient_field", "--out", "run", "checkpoint.every=1", f"train.steps={steps}")
        cli("evaluate", "run", "evaluate.seeds=0")

    train_and_evaluate(3)
    names = ["progress.partial", "map.png", "checkpoints/notes.partial", "checkpoints/best.safetensors"]
    files = [put(f"run/{name}") for name in names]
    if not has_records:
        as_released("run")
    train_and_evaluate(12)
    assert {file.read_bytes() for file in files} == {MINE}
    assert len(steps_in("run/checkpoints")) <= 3


def test_a_report_does_not_replace_the_users_page(cli):
    cli("train", "gradient_field", "--out", "run", "train.steps=2")
    page = put("run/report.html")
    assert "move it away" in cli("evaluate", "run", "evaluate.seeds=0", fails=True)
    assert page.rename("mine.html").read_bytes() == MINE
    cli("evaluate", "run", "evaluate.seeds=0")


def test_a_run_that_is_killed_at_any_moment_goes_on_and_leaves_no_drafts(cli):
    def train(*words, out):
        cli("train", "gradient_field", "--out", out, "checkpoint.every=1", "checkpoint.keep=1", *words)

    for moment in itertools.count():
        out, words = f"run{moment}", ["train.steps=2", f"checkpoint.url=saved{moment}"]
        if not is_killed_at(moment, lambda out=out, words=words: train(*words, out=out)):
            break
        train(*words, "train.steps=3", out=out)
        assert len(steps_in(f"saved{moment}")) <= 2
        assert not [*Path(out).glob("*.partial"), *Path(f"saved{moment}").glob("*.partial")]
    assert moment > 10


def test_pruning_spares_what_the_run_did_not_save(train):
    files = [put(f"saved/{name}") for name in ("notes.partial", "probe.partial", "model.safetensors.0a1b2c3d.partial")]
    train("checkpoint.url=saved")
    files.append(put(f"saved/step-000000001-{'a' * 16}.safetensors"))
    train("checkpoint.url=saved", "train.steps=6")
    assert {file.read_bytes() for file in files} == {MINE}


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("place", ["saved", "run/checkpoints"])
def test_a_copy_is_told_how_to_get_checkpoints_of_its_own(train, has_records, place):
    train(*["checkpoint.url=saved"] * (place == "saved"))
    if not has_records:
        as_released("run")
    shutil.copytree("run", "copy")
    before = contents(place)
    train(f"checkpoint.url={place}", out="copy")
    for out in ("copy", "new")[: 1 + (place == "saved")]:
        assert "copy them" in train(f"checkpoint.url={place}", "train.steps=9", out=out, fails=True)
    shutil.copytree(place, "own")
    assert "resumed from step 4" in train("checkpoint.url=own", "train.steps=9", out="copy")
    assert contents(place) == before
    assert "resumed from step 4" in train(f"checkpoint.url={place}", "train.steps=9")
    assert len(steps_in(place)) <= 2


def test_a_copy_does_not_prune_through_a_link(train):
    train()
    shutil.move("run/checkpoints", "scratch")
    os.symlink(Path("scratch").absolute(), "run/checkpoints")
    shutil.copytree("run", "copy", symlinks=True)
    before = contents("scratch")
    train("train.steps=9", out="copy")
    assert before.items() <= contents("scratch").items()


@pytest.mark.parametrize("url", ["saved", "memory://saved[1]"])
def test_a_moved_run_goes_on_and_a_copy_out_of_its_sight_prunes_only_its_own(train, url):
    def saved():
        return {name for name in Location.of(url).sizes() if name.startswith("step")}

    train(f"checkpoint.url={url}")
    os.rename("run", "moved")
    assert "resumed from step 4" in train(f"checkpoint.url={url}", "train.steps=8", out="moved")
    assert len(before := saved()) <= 2
    os.rename("moved", "unseen")
    shutil.copytree("unseen", "moved")
    assert "resumed from step 8" in train(f"checkpoint.url={url}", "train.steps=14", out="moved")
    assert before < saved()
    assert len(saved() - before) <= 2


@pytest.fixture
def fitted(cli):
    for seed, name in enumerate(("a.csv", "b.csv", "c.csv")):
        np.savetxt(name, np.random.default_rng(seed).normal(size=(200, 2)), delimiter=",")
    np.savetxt("w.csv", np.full(200, 0.5))
    cli("fit", "a.csv", "b.csv", "--source-weights", "w.csv", "--out", "run", "train.steps=3")


@pytest.mark.usefixtures("fitted")
def test_apply_spares_its_input_the_training_data_and_the_run(cli, tmp_path):
    os.symlink(".", "link")
    os.symlink("run/checkpoints", "deep")
    os.symlink("run/map.safetensors", "latest.safetensors")
    os.link("c.csv", "hard.csv")
    checkpoint, before = next(Path("run/checkpoints").iterdir()), contents(".")
    spellings = ["link/c.csv", "hard.csv", "new/../c.csv", "deep/../../c.csv", f"file://{tmp_path}/c.csv"]
    outs = [*spellings, f"simplecache::file://{tmp_path}/c.csv", "a.csv", "link/b.csv", "w.csv"]
    for run in ("run", "run/map.safetensors", "latest.safetensors", checkpoint):
        for out in (*outs, "link/run/map.safetensors", checkpoint):
            assert "would overwrite" in cli("apply", run, "c.csv", "--out", out, fails=True)
    assert contents(".") == before
    for out in ("y.csv", "y.csv", "run/y.safetensors", "run/y.safetensors"):
        assert "200 rows" in cli("apply", "run", "c.csv", "--out", out)


@pytest.mark.usefixtures("fitted")
def test_a_name_means_itself(cli):
    names = [
        "notes.csv::v2.csv",
        "*.csv",
        "[n]otes.csv",
        "note?.csv",
        "notes.csv#1.csv",
        "~notes.csv",
        "file:notes.csv",
    ]
    notes = put("notes.csv")
    for name in names:
        cli("apply", "run", "c.csv", "--out", name)
        assert np.loadtxt(f"./{name}", delimiter=",").shape == (200, 2)
    assert "chains" in cli("apply", "run", "c.csv", "--out", "memory://notes.csv::v2.csv", fails=True)
    assert notes.read_bytes() == MINE


@pytest.mark.parametrize("out", ["notes::v2", "~notes", "no[t]es*?#"])
def test_a_folders_name_means_itself(build, train, out):
    notes = put("notes")
    build(out=f"{out} set")
    train(out=out)
    assert monge_dist.load(out)
    assert os.listdir(f"{out}/tensorboard")
    assert (notes.read_bytes(), Path(f"{out} set/manifest.json").exists()) == (MINE, True)


def test_apply_to_photos_replaces_only_its_own_results(cli):
    names = [f"0.{kind}" for kind in ("png", "jpg", "webp", "gif", "tif", "avif")]
    for number, folder in enumerate(("day", "night", "holiday")):
        Path(folder).mkdir()
        for name in names:
            photo(number).save(f"{folder}/{name}")
    small = ["map.width=8", "train.batch=64", "train.steps=2", "data.source=day"]
    cli("train", "lighting", "--out", "run", *small, "data.target=night")
    for _ in range(2):
        cli("apply", "run", "day", "--out", "relit")
    assert sorted(os.listdir("relit")) == sorted(names)
    cli("train", "lighting", "--out", "second", *small, "data.target=relit")
    before = contents(".")
    assert "nothing shows" in cli("apply", "run", "day", "--out", "holiday", fails=True)
    assert "trained on" in cli("apply", "second", "holiday", "--out", "relit", fails=True)
    assert "being read" in cli("apply", "run", "relit", "--out", "day/../relit", fails=True)
    assert contents(".") == before


@pytest.fixture
def submit(cli, shards, monkeypatch):
    monkeypatch.setattr("monge_dist.cluster.queue.require_slurm", lambda: None)
    monkeypatch.setattr("monge_dist.cluster.queue.submit", lambda *_, **__: "7")
    monkeypatch.setattr("monge_dist.cluster.queue.job_state", lambda _: None)

    def run(*words, fails=False):
        return cli("submit", "products", "--out", "run", *tiny(shards, "map.kind=mlp", *words), fails=fails)

    return run


@pytest.mark.parametrize("name", ["job.sbatch", "slurm/evaluate.sbatch", "slurm/recipe.toml", "slurm/jobs.json"])
def test_submit_spares_the_users_scripts(submit, name):
    file = put(f"run/{name}", b"#!/bin/bash\n#SBATCH --nodes=2\nsrun python -m monge_dist train\n")
    before = file.read_bytes()
    assert name in submit(fails=True)
    assert file.rename("mine").read_bytes() == before
    submit()


@pytest.mark.parametrize("has_records", [True, False])
def test_a_queued_run_is_submitted_again_and_starts(submit, train, has_records):
    probe = put("saved/probe.partial")
    for command in (submit, submit, train):
        command("checkpoint.url=saved")
        if not has_records:
            as_released("run")
    assert probe.read_bytes() == MINE


@pytest.mark.usefixtures("submit")
def test_a_queued_build_spares_the_users_scripts(build):
    script = put("logs/encode.sbatch")
    assert "move it away" in build("--site", "generic", "--logs", "logs", fails=True)
    assert script.rename("mine").read_bytes() == MINE
    as_released("logs")
    put("logs/scan.sbatch", RELEASED_SCRIPT)
    for _ in range(2):
        assert "submitted finish" in build("--site", "generic", "--logs", "logs")


def test_the_node_cache_evicts_only_copies():
    old = NodeCache("cache", 10, "a" * 16, 10)
    old.fetch(0, 4, lambda _: False, lambda: b"copy", None)
    files = [put(old.folder / "notes.txt"), put(f"cache/monge-dist-0-{'b' * 16}-10/1")]
    files[1].parent.chmod(0o755)
    NodeCache("cache", 10, "c" * 16, 10)
    assert sorted(Path("cache").glob("*/*")) == sorted(files)


@pytest.mark.parametrize("progress", ["kept", "lost"])
@pytest.mark.parametrize("version", [2, 3])
def test_an_extended_run_does_not_pass_off_its_earlier_map(train, cli, shards, capsys, version, progress):
    if version == 2:
        files = Path(shutil.copytree(ROOT / "tests/version_2", "released"))
        shutil.move(files / "text", "run")
        shards, engine = files / "shards", ["engine.kind=single", "engine.zero_stage=0"]

        def train(*words):
            return cli("train", "run/recipe.toml", "--out", "run", f"data.shards={shards}", *engine, *words)

    train()
    earlier = Path("run/map.safetensors").read_bytes()
    with mock.patch("monge_dist.launch.finishing.SavedMap", side_effect=Killed), pytest.raises(Killed):
        train("train.steps=6")
    if progress == "lost":
        Path("run/progress.json").unlink()
    for command in (
        ["apply", "run", shards, "--out", "y.npy"],
        ["evaluate", "run"],
        ["generate", "run", "a", "--out", "."],
    ):
        assert "was extended to train.steps=6" in cli(*command, fails=True)
    with pytest.raises(monge_dist.MongeError, match="is not finished"):
        monge_dist.load("run")
    assert Path("run/map.safetensors").read_bytes() == earlier
    monge_dist.load("run/map.safetensors")
    assert "from before" in capsys.readouterr().err
    train("train.steps=6")
    cli("apply", "run", shards, "--out", "y.npy")
