"""Columns as they come: outputs lie where the target does, and a few wild cells move nothing else."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import ndtr

import monge_dist
from monge_dist.launch.apply import apply
from tests.support import error, normal

CLOSED, NETWORK = {"train.patience": 0}, {"candidates": ["network"], "train.steps": 60}
ON_BOTH = pytest.mark.parametrize("settings", [CLOSED, NETWORK], ids=["closed forms", "network"])


def weather(z):
    columns = {
        "rain": np.maximum(z[:, 0] + 0.47, 0) ** 2,
        "flag": z[:, 1] > 0.8,
        "count": np.floor(np.exp(1 + z[:, 2])),
        "share": ndtr(z[:, 3]),
        "grade": np.array([0.5, 1.5, 4])[np.digitize(z[:, 4], [-1, 0.3])],
        "plain": z[:, 5],
    }
    return pd.DataFrame(columns).astype(float)


@ON_BOTH
def test_outputs_lie_where_the_target_does(settings, tmp_path):
    target = weather(normal(3000, 6, 1))
    monge_dist.fit(normal(3000, 6), target, settings=settings).save(tmp_path / "map.safetensors")
    transport = monge_dist.load(tmp_path / "map.safetensors")
    rain, flag, count, share, grade, _ = transport(normal(20_000, 6, 2).astype("f4")).numpy().T
    assert (rain.min(), count.min()) == (0, 0)
    assert (rain == 0).mean() == pytest.approx((target.rain == 0).mean(), abs=0.03)
    assert (set(flag), set(grade)) == ({0, 1}, {0.5, 1.5, 4})
    assert flag.mean() == pytest.approx(target.flag.mean(), abs=0.035)
    assert (count == count.round()).all()
    assert 0 <= share.min() < share.max() <= 1

    x = torch.tensor(normal(3, 6, 3) / 4, requires_grad=True)
    assert settings is NETWORK or torch.autograd.gradcheck(lambda x: transport(x)[:, [0, 3, 5]], x)  # it is fp32
    assert all((torch.autograd.grad(transport(x)[:, n].sum(), x)[0][:, n] > 0.05).all() for n in (3, 5))


@ON_BOTH
@pytest.mark.parametrize(("side", "rows", "value"), [(0, 1, 9999), (1, 1, 9999), (0, 60, -999), (1, 8, 1e30)])
def test_a_few_wild_cells_do_not_move_the_other_rows(settings, side, rows, value):
    sides, x = [normal(2000, 3), normal(2000, 3, 1) + 1], normal(2000, 3, 2)
    sides[side][:rows, 1] = value
    transport = monge_dist.fit(*sides, settings=settings)
    assert error(transport, x, x + 1) < 1
    assert f"{rows} in column 2" in " ".join(transport.report["notes"])
    assert transport(sides[0]).abs().max() < 8
    assert transport.is_far(sides[0]).sum() == rows * (side == 0)


def test_heavy_tails_go_both_ways():
    x, z = normal(3000, 2), normal(20_000, 2, 2)
    assert error(monge_dist.fit(np.exp(2 * x), normal(3000, 2, 1), settings=CLOSED), np.exp(2 * z), z) < 1
    logs = monge_dist.fit(x, np.exp(2 * normal(3000, 2, 1)), settings=CLOSED)(z).log() / 2
    assert error(lambda _: logs, None, z) < 1


@ON_BOTH
def test_every_column_is_right_whatever_its_unit(settings):
    units, x = np.logspace(-4, 7, 6), normal(3000, 6, 2)
    transport = monge_dist.fit(normal(3000, 6) * units, (2 * normal(3000, 6, 1) + 1) * units, settings=settings)
    assert ((transport(x * units).numpy() / units - (2 * x + 1)) ** 2).mean(axis=0).max() / 4 < 0.02


def test_a_target_of_a_few_points_gets_those_points_in_their_shares():
    points, x = np.eye(3), normal(5000, 3, 2)
    target = points[np.random.default_rng(1).choice(3, 3000, p=[0.6, 0.3, 0.1])]
    mapped = monge_dist.fit(normal(3000, 3), target, settings=CLOSED)(x).numpy()
    assert {tuple(row) for row in mapped} == {tuple(row) for row in points}
    np.testing.assert_allclose(mapped.mean(axis=0), [0.6, 0.3, 0.1], atol=0.04)
    assert ((x[:, 0] - x[:, 1])[mapped[:, 1] == 1]).mean() < -1


def test_flags_that_already_agree_are_left_alone():
    x, y = (np.column_stack([normal(1000, 2, seed), normal(1000, 1, seed + 2) > 0.5]) for seed in (0, 1))
    assert (monge_dist.fit(x, y * [2, 1, 1], settings=CLOSED)(x)[:, 2].numpy() == x[:, 2]).all()


@ON_BOTH
def test_a_cost_is_only_called_within_its_domain(settings):
    def log_ratio(x, y):
        assert min(x.min(), y.min()) > 0
        return (x.log() - y.log()).square().sum(dim=1)

    x = np.exp(normal(1000, 2))
    transport = monge_dist.fit(x, np.exp(normal(1000, 2, 1) + 1), log_ratio, settings=settings | {"data.noise": 0.2})
    assert error(lambda x: transport(x).log(), x, np.log(x) + 1) < 15


def test_the_report_shows_the_columns_and_apply_flags_rows_far_outside(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"rain": "$rain_<b>$"}
    weather(normal(200, 6)).rename(columns=names).to_csv("x.csv", index=False)
    (new := weather(normal(200, 6, 1)).rename(columns=names)).to_csv("y.csv", index=False)
    cli("fit", "x.csv", "y.csv", "--out", "run")
    page = (tmp_path / "run/report.html").read_text()
    assert all(words in page for words in ("$rain_&lt;b&gt;$", "% zeros", 'alt="columns"', "(winner)"))
    apply("run", "x.csv", "same.csv", None, None, None, False, {}, False)
    assert "warning" not in capsys.readouterr().err
    new.loc[[4, 9], "plain"] = 50
    new.head(10).to_csv("new.csv", index=False)
    apply("run", "new.csv", "out.csv", None, None, None, False, {}, False)
    assert "data rows 5, 10" in capsys.readouterr().err
