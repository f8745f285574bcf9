import itertools
import json
import subprocess

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch.nn import functional

import monge_dist
from benchmarks.planted import l2_uvp
from monge_dist import MongeError
from monge_dist.config.fit_defaults import fit_defaults
from monge_dist.config.loading import override
from monge_dist.core.costs import shadow
from monge_dist.data.examples import example_rows
from monge_dist.data.samples import Samples
from monge_dist.training.schedule import lr_factor
from tests.support import BARE, ON_CPU, PROGRAM, bend, error, normal, run_process

SHORT, ENOUGH, MORE = (BARE | {"train.steps": steps} for steps in (30, 200, 300))
OTHER_SIZES = {"map.width": 96, "map.lr": 1e-3, "train.batch": 64}


def test_finds_a_nonlinear_map_and_estimates_its_error():
    x, rows = normal(20_000, 2, 2), 80_000  # the report's figures are as noisy as the held-out rows are few
    transport = monge_dist.fit(normal(rows, 2), bend(normal(rows, 2, 1)), settings=MORE)
    assert error(transport, x, bend(x)) < 0.3
    assert transport.report["estimated_error_percent"] < 1
    assert transport.report["transport_cost"] == pytest.approx(((bend(x) - x) ** 2).sum(axis=1).mean() / 2, rel=0.05)

    points = torch.tensor(x[:3], requires_grad=True)
    jacobians = torch.autograd.functional.jacobian(lambda p: transport(p).sum(dim=0), points)
    assert jacobians[1, :, 1].tolist() == pytest.approx([1, 1, 1], abs=0.3)
    with torch.inference_mode():
        assert torch.equal(transport(torch.tensor(x)), transport(x))


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
@pytest.mark.parametrize("cost", ["quadratic", "pnorm"])
def test_scale_and_offset_change_nothing(scale, offset, cost):
    x, y = normal(1000, 3), bend(normal(1000, 3, 1))
    settings = BARE | {"train.steps": 4, "optimizer.kind": "adamw"}

    def mapped(scale, offset):
        transport = monge_dist.fit(x * scale + offset, y * scale + offset, cost, settings=settings)
        return (transport(x * scale + offset) - offset) / scale

    # In fp32 the saddle solver's search for a start is only good to 1e-4, and the first updates can magnify that a
    # hundredfold. An offset puts its reference in fp64 too.
    assert l2_uvp(mapped(scale, offset), mapped(1, 1e4 if cost == "pnorm" else 0)) < 0.01


def test_columns_of_unequal_scale_keep_the_optimal_map():
    """Standardising each column would give another map here."""
    matrix, scales = np.array([[1, 0.8], [0.8, 1]]), np.array([10, 1])

    def true(z):
        return z * scales @ matrix + (bend(z) - z) * scales

    z = normal(20_000, 2)
    transport = monge_dist.fit(z * scales, true(normal(20_000, 2, 1)), settings=ENOUGH)
    assert error(transport, z * scales, true(z)) < 0.5


def test_a_tiny_column_is_learned_as_well_as_a_large_one():
    scales, x = np.array([1e-3, 1e2]), normal(2000, 2, 2)
    source, target = normal(20_000, 2) * scales, bend(normal(20_000, 2, 1)) * scales
    mapped = monge_dist.fit(source, target, settings=MORE)(x * scales)[:, 0].numpy()
    assert l2_uvp(torch.tensor(mapped[:, None] / scales[0]), torch.tensor(bend(x)[:, :1])) < 1


@pytest.mark.parametrize("cost", ["quadratic", "pnorm"])
def test_constant_and_duplicated_columns_and_repeated_rows(cost):
    def widen(values):
        return np.tile(np.column_stack([values, values[:, 0], np.full(len(values), 0.1)]), (3, 1))

    x = normal(3000, 2)
    mapped = monge_dist.fit(widen(x), widen(bend(normal(3000, 2, 1))), cost, settings=ENOUGH)(widen(x)).numpy()
    assert mapped[:, 3] == pytest.approx(0.1)
    assert l2_uvp(torch.tensor(mapped[:, :3]), torch.tensor(widen(bend(x))[:, :3])) < 2


def test_weights_shape_a_side():
    x, y = normal(20_000, 1), np.random.default_rng(1).uniform(0, 1, (20_000, 1))
    transport = monge_dist.fit(x, y, target_weights=y[:, 0] ** 2, settings=ENOUGH)
    assert error(transport, x, ndtr(x) ** (1 / 3)) < 1


def test_a_cost_that_rewards_distance_crosses_to_the_far_side():
    x, y = example_rows("outer_annulus"), example_rows("inner_annulus")
    transport = monge_dist.fit(x, y, "inverse_square", settings=ENOUGH)
    assert functional.cosine_similarity(transport(x), torch.tensor(x)).mean() < -0.95
    assert float(transport(x).norm(dim=1).std()) == pytest.approx(np.linalg.norm(y, axis=1).std(), rel=0.2)


def test_caps_keep_their_meridians_and_reach_the_optimal_cost():
    x, y = example_rows("north_cap"), example_rows("south_cap")
    y = y[y[:, 2] > -0.9]  # a hole at the pole, which the linear start would fill
    transport = monge_dist.fit(x, y, "geodesic", settings=BARE | {"train.steps": 250})
    assert functional.cosine_similarity(transport(x)[:, :2], torch.tensor(x[:, :2])).mean() > 0.95
    assert (transport(x)[:, 2] < -0.94).double().mean() < 0.05
    optimal = np.arccos(y[:, 2]).mean() - np.arccos(x[:, 2]).mean()
    assert transport.report["transport_cost"] == pytest.approx(optimal, rel=0.02)


def test_a_users_cost_between_dimensions_on_two_ranks():
    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or none")
    x, y = normal(5000, 3), bend(normal(5000, 2, 1))
    transport = monge_dist.fit(x, y, lambda a, b: shadow(a.flip(1), b), nproc=2, settings=ENOUGH)
    assert error(transport, x, bend(x[:, :0:-1])) < 2


def test_recovers_from_divergence_and_goes_on_learning(tmp_path, capsys, monkeypatch):
    rates = (1000 * (20 <= step < 25) + 1 for step in itertools.count())
    monkeypatch.setattr("monge_dist.training.loop.lr_factor", lambda *where: next(rates) * lr_factor(*where))
    x = normal(5000, 2)
    transport = monge_dist.fit(x, bend(normal(5000, 2, 1)), out=tmp_path, settings=MORE)
    assert "went back to the last good state" in capsys.readouterr().out
    assert error(transport, x, bend(x)) < 1


def test_a_map_that_cannot_exist_is_no_success(tmp_path):
    two_atoms = np.repeat([[0.0] * 8, [1.0] * 8], 500, axis=0)
    with pytest.raises(MongeError, match=r"does not carry the source onto the target|diverged"):
        monge_dist.fit(two_atoms, normal(1000, 8), out=tmp_path, settings=SHORT)
    assert not (tmp_path / "map.safetensors").exists()


def with_value(value):
    values = normal(100, 3)
    values[41] = value
    return values


@pytest.mark.parametrize(
    ("source", "cost", "message"),
    [
        (with_value(np.nan), "quadratic", "the source: data row 42, column 1 is empty or NaN"),
        (with_value(0), "cosine", "the source: data row 42 is a zero vector"),
        (np.zeros((0, 3)), "quadratic", "the source is empty"),
        (normal(5, 3), "quadratic", "has 5 rows"),
        (np.ones((100, 3)), "quadratic", "the same point"),
        (np.array([["a", "b"]]), "quadratic", "only real numbers"),
        (normal(100, 4), "quadratic", "needs equal dimensions.* 4 and 3"),
        (normal(100, 3), "quadratc", "did you mean quadratic"),
        (normal(100, 3), "no_such_module:cost", "cannot import"),
        (normal(100, 3), lambda x, y: (x - y).square().mean(), r"returned shape \(\)"),
        (normal(100, 3), lambda x, y: (x - y).detach().sum(dim=1), "has no gradient"),
        (normal(100, 3), lambda x, y: (x - y).sum(dim=1).sqrt(), "not finite"),
        (normal(100, 4), lambda x, y: (x - y).sum(dim=1), "failed on .* tensors of dimensions 4 and 3"),
    ],
)
def test_bad_input_is_named(source, cost, message):
    with pytest.raises(MongeError, match=message):
        monge_dist.fit(source, normal(100, 3, 1), cost)


def test_commands_match_columns_by_name(cli, tmp_path):
    x, y, run = normal(2000, 2) * [1, 5], normal(2000, 2, 1) * [1, 5] + [100, 0], tmp_path / "run"

    def save(name, values, header):
        np.savetxt(tmp_path / name, values, delimiter=",", header=header, comments="")
        return tmp_path / name

    source, target = save("x.csv", np.column_stack([x, np.ones(2000)]), "a,b,w"), save("y.csv", y[:, ::-1], "b,a")
    command = ["fit", source, target, "--out", run, "--source-weights", "w", "train.steps=20"]
    assert "estimated_error_percent" in cli(*command)
    assert "resumed from step 20" in cli(*command)
    assert "map_gap" in cli("evaluate", run)
    assert json.loads((run / "report.json").read_text())["diagnosis"]["transport_cost"] == pytest.approx(5000, rel=0.01)

    cli("apply", run, save("new.csv", x[:, ::-1], "B,A"), "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("a,b\n")
    assert (
        l2_uvp(
            torch.tensor(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)),
            torch.tensor(x) + torch.tensor([100, 0]),
        )
        < 2
    )
    assert "needs one column 'b'" in cli(
        "apply", run, save("bad.csv", x, "a,c"), "--out", tmp_path / "o.csv", fails=True
    )

    script = f"import sys, monge_dist; monge_dist.load({str(run)!r})([[0, 0]]); print('deepspeed' in sys.modules)"
    assert run_process(PROGRAM[0], "-c", script) == "False\n"


@pytest.mark.parametrize("recipe", ["annulus", "annulus_far", "annulus_gan", "caps", "shadow"])
def test_examples_draw_their_picture(cli, tmp_path, recipe):
    cli("train", recipe, "--out", tmp_path, "train.steps=150" if recipe == "annulus_gan" else "train.steps=10")
    assert (tmp_path / "map.png").stat().st_size > 10_000


@pytest.mark.gpu
@pytest.mark.parametrize("cost", ["quadratic", "pnorm"])
def test_fit_on_a_gpu(cost):
    x = normal(20_000, 2)
    assert error(monge_dist.fit(x, bend(normal(20_000, 2, 1)), cost, settings=MORE), x, bend(x)) < 1


def test_a_changed_function_does_not_resume_the_old_run(tmp_path):
    x, y = normal(500, 2), normal(500, 2, 1)
    monge_dist.fit(x, y, lambda a, b: (a - b).square().sum(dim=1), out=tmp_path, settings={"train.steps": 2})
    with pytest.raises(MongeError, match="the cost differ"):
        monge_dist.fit(x, y, lambda a, b: (a + b).square().sum(dim=1), out=tmp_path, settings={"train.steps": 2})


def test_an_offset_does_not_hide_distinct_rows():
    values = np.column_stack([normal(5000, 2), np.full(5000, 1e6)]).astype(np.float32)
    assert Samples.read(np.tile(values, (2, 1)), None, "source").effective_rows == pytest.approx(5000)


def test_plain_numbers_inside_a_users_launcher_and_without_gradients(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    x = normal(5000, 1)[:, 0]
    with torch.no_grad():
        transport = monge_dist.fit(x, 3 + normal(5000, 1, 1)[:, 0], settings=SHORT)
    assert transport(x[:5]).tolist() == pytest.approx(x[:5] + 3, abs=0.15)
    with pytest.raises(MongeError, match="dimension 1"):
        transport(normal(4, 2))


def test_a_ranks_fault_reaches_the_caller_with_a_cost_from_the_working_folder(tmp_path):
    (tmp_path / "my_costs.py").write_text("def squares(x, y):\n    return (x - y).square().sum(dim=1)\n")
    np.save(tmp_path / "x.npy", np.repeat([[0.0] * 8, [1.0] * 8], 500, axis=0))
    np.save(tmp_path / "y.npy", normal(1000, 8))
    # -P leaves the working folder off the path, as the installed command does.
    words = [
        "-P",
        "-m",
        "monge_dist",
        "fit",
        "x.npy",
        "y.npy",
        "--out",
        "run",
        "--cost",
        "my_costs:squares",
        "--nproc",
        "2",
        "train.steps=2",
    ]
    result = subprocess.run([PROGRAM[0], *words], cwd=tmp_path, capture_output=True, text=True, env=ON_CPU)
    assert result.returncode == 1
    assert result.stderr.startswith("error: the map does not carry the source onto the target")


def test_a_run_keeps_its_sizes_when_the_rules_change(tmp_path, monkeypatch, capsys):
    sides = normal(500, 2), normal(500, 2, 1)
    monge_dist.fit(*sides, out=tmp_path, settings=SHORT)
    monkeypatch.setattr(
        "monge_dist.launch.fit.fit_defaults", lambda *rules: override(fit_defaults(*rules), OTHER_SIZES)
    )
    monge_dist.fit(*sides, out=tmp_path, settings=BARE | {"train.steps": 40})
    assert "resumed from step 30" in capsys.readouterr().out


def test_a_cost_that_flattens_starts_from_minima(tmp_path, capsys):
    """In one dimension every convex cost has the monotone map. This one bends least where the points move most.

    The start is the answer here: what is tested is that training stays with it.
    """
    x, y = normal(2000, 1), 1 + 3 * normal(2000, 1, 1)
    transport = monge_dist.fit(x, y, "pnorm", out=tmp_path, settings=BARE | {"cost.p": 1.5})
    assert "went back" not in capsys.readouterr().out
    assert error(transport, x, 1 + 3 * x) < 2
