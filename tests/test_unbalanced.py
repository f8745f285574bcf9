"""Maps whose mass grows and shrinks."""

import json

import numpy as np
import ot
import pandas
import pytest
import torch
from scipy.spatial.distance import cdist

import monge_dist
from benchmarks.conditions import reversing_clusters
from monge_dist import MongeError
from monge_dist.core.unbalanced import relax
from tests.support import normal


@pytest.mark.parametrize("tau", [0.1, 3])
def test_the_relaxed_plan_is_pots(tau):
    costs = ot.dist(normal(60, 2), 1 + normal(80, 2, 1)) / 2
    a, b = (weights / weights.sum() for weights in (np.arange(1.0, 61), np.ones(80)))
    plan = ot.sinkhorn_unbalanced(a, b, costs, 0.2, tau, reg_type="kl", numItermax=10_000, stopThr=1e-12)
    found = relax(*map(torch.tensor, (costs, a, b)), tau, 0.2)
    np.testing.assert_allclose(found.source, plan.sum(axis=1) / plan.sum() / a, rtol=0.01)
    np.testing.assert_allclose(found.target, plan.sum(axis=0) / plan.sum() / b, rtol=0.01)
    np.testing.assert_allclose(found.mass, plan @ (b / plan.sum(axis=0)) / a, rtol=0.01)


@pytest.mark.parametrize(
    "options",
    [{}, {"cost": "cosine"}, {"cost": lambda x, y: (x - y).square().sum(dim=1) ** 0.75}, {"epsilon": 0.3}],
    ids=["quadratic", "cosine", "own", "stochastic"],
)
def test_clusters_whose_shares_reverse_keep_their_points_and_show_their_growth(options):
    x, y, labels, centres, growth = reversing_clusters(3000, 6, seed=2)
    found = monge_dist.fit(
        x[:1500], y[:1500], unbalanced=True, settings={"train.steps": 100, "candidates": None}, **options
    )
    new, labels = x[1500:], labels[1500:]
    assert np.mean(cdist(found(new), centres).argmin(axis=1) == labels) > 0.95
    np.testing.assert_allclose(np.bincount(labels, found.mass(new)) / np.bincount(labels), growth, rtol=0.3)


def test_a_great_tau_gives_the_balanced_map():
    x, y = normal(1000, 1), 3 + 2 * normal(1000, 1, 1)
    found, balanced = monge_dist.fit(x, y, unbalanced=1e5), monge_dist.fit(x, y)
    torch.testing.assert_close(found.mass(x), balanced.mass(x), atol=0.05, rtol=0)
    assert (found(x) - balanced(x)).square().mean() < 0.02
    assert balanced.mass(x).tolist() == [1] * 1000


def test_each_condition_has_its_own_growth():
    x, doses = normal(2000, 1) + 10 * (np.arange(2000) % 2)[:, None], np.arange(4000) % 2
    is_high = np.random.default_rng(0).random(4000) < 0.2 + 0.6 * doses
    found = monge_dist.fit(x, normal(4000, 1, 1) + 10 * is_high[:, None], target_condition=doses, unbalanced=True)
    for dose, expected in ((0, [1.6, 0.4]), (1, [0.4, 1.6]), (0.5, [1, 1])):
        assert found.mass(x, dose).view(-1, 2).mean(dim=0).tolist() == pytest.approx(expected, rel=0.15)


def test_apply_writes_the_mass_and_the_report_shows_it_against_tau(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in zip(("x.csv", "y.csv"), reversing_clusters(400, 5, seed=2)[:2], strict=True):
        pandas.DataFrame(rows, columns=["a", "b", "c", "d", "mass"]).to_csv(name, index=False)
    cli("fit", "x.csv", "y.csv", "--out", "run", "--unbalanced", "candidates=linear")
    cli("apply", "run", "x.csv", "--out", "out.csv")
    written, found, x = pandas.read_csv("out.csv"), monge_dist.load("run"), pandas.read_csv("x.csv")
    np.testing.assert_allclose(written, found(x).assign(mass_2=found.mass(x)), atol=1e-4)
    report = json.loads((tmp_path / "run/report.json").read_text())
    spreads = [own["mass_quantiles"][-1] / own["mass_quantiles"][0] for own in report["mass_against_tau"]["all"]]
    assert spreads[0] > spreads[2] > spreads[-1]
    assert report["tau"] == found.description.tau
    assert (tmp_path / "run/mass.png").exists()


@pytest.mark.parametrize(("tau", "cause"), [(-1, "unbalanced"), (1e-4, "raise `unbalanced`")])
def test_a_wrong_tau_is_refused(tau, cause):
    with pytest.raises(MongeError, match=cause):
        monge_dist.fit(normal(200, 2), 30 + normal(200, 2, 1), unbalanced=tau)
