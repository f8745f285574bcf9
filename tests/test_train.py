import json
import shutil
import signal
import subprocess
import sys
import tomllib
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import monge_dist
from monge_dist.config.loading import load_recipe, to_toml
from monge_dist.config.signals import STOPPED_EXIT_CODE
from monge_dist.config.specs import TrainSpec
from monge_dist.data.shard_reader import ShardSet
from monge_dist.launch.folder import RunFolder
from monge_dist.training.schedule import lr_factor
from tests.support import ON_CPU, PROGRAM, ROOT, last_checkpoint, relative_error, run_process, tiny


@pytest.fixture
def train(cli, shards, tmp_path):
    def run(*overrides, out="run", fails=False):
        return cli("train", "launch/products.toml", "--out", tmp_path / out, *tiny(shards, *overrides), fails=fails)

    return run


def test_a_run_leaves_its_recipe_curves_and_averaged_map(train, tmp_path):
    train("log.every=2", "map.lr=0.002")
    run = tmp_path / "run"
    assert tomllib.loads((run / "recipe.toml").read_text())["map"]["lr"] == 0.002
    curves = EventAccumulator(str(run / "tensorboard")).Reload()
    assert set(curves.Tags()["scalars"]) >= {
        *("map/loss", "potential/loss", "map/cost", "held_out/cosine", "held_out/recall_at_1", "held_out/energy"),
        *("speed/samples_per_second", "speed/data_wait_share", "speed/seconds_left"),
        *("map/lr", "potential/lr", "map/gradient_norm", "potential/gradient_norm"),
    }
    rates = [0.002 * lr_factor(TrainSpec(), (step + 0.5) / 4) for step in (2, 3)]
    assert curves.Scalars("map/lr")[1].value == pytest.approx(np.mean(rates))
    assert [point.step for point in curves.Scalars("map/loss")] == [2, 4]
    state = last_checkpoint(run)
    exported = {f"average.map.{name}": value for name, value in monge_dist.load(run).network.state_dict().items()}
    assert relative_error(exported, state, "average.map.") == 0
    assert not torch.equal(state["average.map.network.query"], state["engine.map.weights.network.query"])


def test_log_lines_have_the_rates_the_norms_and_the_time_left(train, monkeypatch):
    monkeypatch.setattr("monge_dist.training.monitor._SECONDS_BETWEEN_LINES", 0)
    line = next(line for line in train("log.every=2").splitlines() if line.startswith("step 2 (50%, "))
    assert all(word in line for word in (" left)", "map/lr=", "potential/gradient_norm="))


@pytest.mark.parametrize(
    ("broken", "warning"),
    [
        ("monge_dist.apps.text_to_image.scores.PairedScorer", "going on without them from now on"),
        ("monge_dist.metrics.duality.DualPair.gaps", ""),
        ("torch.utils.tensorboard.SummaryWriter", "cannot write the curves"),
        ("torch.utils.tensorboard.SummaryWriter.add_scalar", "cannot write the curves"),
    ],
)
def test_a_failure_in_scoring_or_logging_changes_nothing_else(train, tmp_path, broken, warning):
    train("log.score_every=1", out="sound")
    with mock.patch(broken, side_effect=RuntimeError("out of order")) as failing:
        output = train("log.score_every=1")
    assert 0 < failing.call_count <= 3
    assert warning in output
    found, expected = monge_dist.load(tmp_path / "run"), monge_dist.load(tmp_path / "sound")
    assert "out of order" in output + str(found.report)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_decoder_that_fails_to_load_costs_the_pictures_alone(cli, tmp_path):
    with mock.patch("monge_dist.apps.text_to_image.scores.Gallery", side_effect=OSError("no weights")):
        output = cli("train", "demo", "--out", tmp_path, "train.steps=2", "engine.kind=single")
    assert "the pictures of step 2 failed (OSError: no weights)" in output
    assert "held_out/cosine" in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert (tmp_path / "map.safetensors").exists()


@pytest.mark.parametrize("optimizer", ["adamw", "soap"])
def test_more_steps_go_on_from_the_checkpoint(train, tmp_path, optimizer):
    settings = ["train.schedule=constant", "train.warmup=0", f"optimizer.kind={optimizer}"]
    train(*settings, "train.steps=14", out="whole")
    train(*settings)
    assert "resumed from step 4" in train(*settings, "train.steps=14")
    assert (tmp_path / "run/map.safetensors").read_bytes() == (tmp_path / "whole/map.safetensors").read_bytes()


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, tmp_path):
    train("checkpoint.every=1")
    expected = (tmp_path / "run/map.safetensors").read_bytes()
    *older, newest = sorted((tmp_path / "run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    output = train()
    assert f"{newest.name} is damaged" in output
    assert "resumed from step 3" in output
    assert (tmp_path / "run/map.safetensors").read_bytes() == expected
    for file in (*older, newest):
        file.write_bytes(b"")
    assert "every checkpoint" in train(fails=True)


def test_a_run_is_not_overwritten(train, tmp_path, shards):
    train()
    before = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    assert "train.seed (0 → 1), " in train("train.seed=1", "optimizer.clip=1", fails=True)
    assert "already at step 4" in train("train.steps=2", fails=True)
    assert "data or the cost differ" in train("data.shards=builtin:shards", fails=True)
    assert "holds other files" in train(out=".", fails=True)
    assert {file: file.read_bytes() for file in before} == before
    assert "resumed" in train(f"data.shards={shutil.copytree(shards, tmp_path / 'moved')}")


def test_a_second_job_on_a_live_folder_is_refused(train, tmp_path):
    with RunFolder(tmp_path / "run").locked():
        assert "another job" in train(fails=True)


def test_a_diverged_run_exports_nothing(train, tmp_path):
    assert "diverged" in train("map.lr=1e30", "train.steps=50", fails=True)
    assert not (tmp_path / "run/map.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=5", "unknown key train.stepz; did you mean train.steps?"),
        ("trian.steps=5", "unknown key trian.steps; did you mean train.steps?"),
        ("train.steps=many", "train.steps='many'"),
        ("train.steps", "expected key=value"),
        ("engine.zero_stage=3", "engine.zero_stage=3"),
        ("engine.kind=single", "cannot run on 2 ranks"),
        ("train.batch=1", "less than 2 ranks"),
        ("data.shards=nowhere", "nowhere is not a shard set"),
        ("decoder.name=builtin:decoder", "dimension 512, and the images' have 16"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(train, tmp_path, override, message):
    assert message in train(override, "--nproc", 2, fails=True)
    assert not (tmp_path / "run").exists()


def test_a_missing_shard_is_refused_without_importing_torch(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    shard = next(copy.glob("image-*.tar"))
    shard.unlink()
    script = "import sys; sys.modules['torch'] = None; from monge_dist.cli.app import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        "products",
        "--out",
        tmp_path / "run",
        "--nproc",
        "2",
        *tiny(copy),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"error: shard {shard} is missing\n")


def test_credentials_stay_out_of_the_saved_recipe():
    recipe = load_recipe("cc3m", ["data.shards=https://user:secret@example.org/shards?token=secret"])
    assert tomllib.loads(to_toml(recipe))["data"]["shards"] == "https://example.org/shards"


@pytest.mark.parametrize("recipe", sorted(file.stem for file in (ROOT / "launch").glob("*.toml")))
def test_shipped_recipes_parse(recipe):
    tables = tomllib.loads((ROOT / "launch" / f"{recipe}.toml").read_text())
    data = {"text_to_image": ["shards"], "inpainting": ["shards"], "lighting": ["source", "target"]}
    assert load_recipe(recipe, [f"data.{key}=x" for key in data.get(tables["task"], [])]).task == tables["task"]


def test_evaluate_and_apply_agree(cli, train, tmp_path, shards):
    from monge_dist.metrics.paired import PairedScorer

    train("map.kind=mlp")
    run, pairs = tmp_path / "run", ShardSet(str(shards)).part("test").read_block(0)
    cli("evaluate", run)
    scores = json.loads((run / "report.json").read_text())["scores"]
    assert scores["identity"]["energy"] > 10 * abs(scores["gaussian"]["energy"])

    np.save(tmp_path / "x.npy", pairs["text"])
    for source in (tmp_path / "x.npy", shards):
        cli("apply", run, source, "--out", tmp_path / "y.npy")
        mapped, true = torch.tensor(np.load(tmp_path / "y.npy")), torch.tensor(pairs["image"]).float()
        for name, estimate in PairedScorer(true)(mapped).items():
            assert estimate.value == pytest.approx(scores["ours"][name], abs=1e-5)
        assert float(mapped.norm(dim=1).mean()) == pytest.approx(float(true.norm(dim=1).mean()), rel=0.1)

    np.save(tmp_path / "x.npy", pairs["text"][:, 1:])
    assert "15 columns" in cli("apply", run, tmp_path / "x.npy", "--out", tmp_path / "z.npy", fails=True)
    assert "overwrite" in cli("apply", run, shards, "--out", run / "map.safetensors", fails=True)


def test_a_token_map_trained_in_bf16_runs_on_a_cpu_without_it_and_in_any_precision(train, shards, tmp_path):
    train("engine.precision=bf16", "map.lr=0.01")
    old_cpu = ON_CPU | {"ONEDNN_MAX_CPU_ISA": "SSE41", "ATEN_CPU_CAPABILITY": "default"}
    run_process(*PROGRAM, "apply", tmp_path / "run", shards, "--out", tmp_path / "y.npy", env=old_cpu)
    expected, exported = torch.from_numpy(np.load(tmp_path / "y.npy")), monge_dist.load(tmp_path / "run")
    pairs = ShardSet(str(shards)).part("test").read_block(0)
    points = exported.caption_reader(ShardSet(str(shards))).points(pairs)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float64, 1e-5), (torch.bfloat16, 0.03)):
        assert (exported.to(dtype)(points) - expected).norm() < tolerance * expected.norm()
    with pytest.raises(monge_dist.MongeError, match="reads token encodings"):
        exported(points.pooled)


def test_ctrl_c_saves_on_all_ranks_and_the_same_command_resumes(shards, tmp_path):
    command = [*PROGRAM, "train", "products", "--out", tmp_path, "--nproc", "2", *tiny(shards, "train.steps=1000000")]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ON_CPU)
    try:
        assert "DDP, fp32, 2" in job.stdout.readline()
        job.send_signal(signal.SIGINT)
        assert job.wait(timeout=60) == STOPPED_EXIT_CODE
    finally:
        job.kill()
    step = last_checkpoint(tmp_path)["step"]
    assert f"resumed from step {step}" in run_process(*command, f"train.steps={step + 1}", env=ON_CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_deepspeed_on_a_gpu_stays_close_to_fp32(train, shards, tmp_path, precision, stage):
    train("--nproc", 1, out="fp32")
    engine = ["engine.kind=deepspeed", f"engine.zero_stage={stage}", f"engine.precision={precision}"]
    settings = tiny(shards, *engine)
    output = run_process(*PROGRAM, "train", "products", "--out", tmp_path / "run", *settings, timeout=900)
    assert f"DeepSpeed ZeRO {stage}, {precision}" in output
    assert "cuda" in output
    assert relative_error(last_checkpoint(tmp_path / "run"), last_checkpoint(tmp_path / "fp32"), "exp_avg") < 0.05
