"""`fit` is never much worse than the best simple method, and says how wrong it is."""

import json
import signal

import numpy as np
import pytest
import torch
from scipy.special import ndtr

import monge_dist
from benchmarks import planted_tables
from monge_dist import Cost, MongeError, Problem, Validation
from monge_dist.core import costs
from monge_dist.core.gaussian import CanonicalCoordinates, Gaussian
from monge_dist.data.samples import Samples
from monge_dist.metrics.duality import DualPair
from monge_dist.metrics.misfit import linear_misfit, ridge_misfit, shape_misfit, witness_misfit
from monge_dist.solvers.contest import Contest, Score, winner_of
from tests.support import bend, error, normal, tiny

CLOSED = {"train.patience": 0}
MATRIX = np.array([[1.5, -0.7], [-0.7, 1]])


def twist(x):
    """`bend` along the diagonals, which no map of single columns can follow."""
    turn = np.array([[1, 1], [-1, 1]]) / 2**0.5
    return bend(x @ turn) @ turn.T


@pytest.mark.parametrize(
    ("rows", "dim", "true", "winner", "most"),
    [
        (500, 200, lambda x: x + 1, "shift", 0.6),
        (2000, 5, lambda x: 3 * x, "scalar", 0.3),
        (1500, 30, lambda x: x * np.linspace(0.5, 2, 30), "diagonal", 0.4),
        (3000, 2, lambda x: x @ MATRIX, "linear", 0.3),
        (3000, 4, ndtr, "sorting", 0.5),
        (900, 2, twist, "entropic", 3),
    ],
)
def test_the_simplest_map_that_fits_wins_and_its_error_is_estimated(rows, dim, true, winner, most):
    x = normal(4000, dim, 2)
    transport = monge_dist.fit(normal(rows, dim), true(normal(rows, dim, 1)), settings=CLOSED)
    report, found = transport.report, error(transport, x, true(x))
    assert winner in report["winner"]
    assert found < most
    assert report["estimated_error_low"] <= found <= report["estimated_error_high"]
    assert report["candidates"][report["winner"]]["excess_error_percent"] == 0
    assert winner == "shift" or report["candidates"]["shift"]["excess_error_percent"] > 3


@pytest.mark.parametrize("candidates", ["linear", "sorting", "entropic"])
def test_a_closed_form_inverts_saves_and_has_its_potential(candidates, tmp_path):
    true = twist if candidates == "entropic" else bend
    x, settings = normal(300, 2, 2), {"candidates": candidates, "column_rules": False}
    monge_dist.fit(normal(600, 2), true(normal(600, 2, 1)) + 5, settings=settings).save(tmp_path / "map.safetensors")
    transport = monge_dist.load(tmp_path / "map.safetensors")
    assert transport.description.closed_form == candidates
    assert f"closed form: {transport.report['winner']}" in str(transport)
    y = transport(x).requires_grad_()
    assert error(transport.inverse, y.detach(), x) < 0.2
    (slopes,) = torch.autograd.grad(transport.potential(y).sum(), y)
    assert error(lambda y: y.detach() - slopes, y, x) < (2 if candidates == "entropic" else 1e-6)
    assert transport(x.reshape(3, 100, 2)).shape == (3, 100, 2)


def test_a_network_wins_where_no_closed_form_fits():
    x = normal(4000, 2, 2)
    transport = monge_dist.fit(normal(6000, 2), twist(normal(6000, 2, 1)), settings={"train.steps": 250})
    assert transport.report["winner"] == "network"
    assert error(transport, x, twist(x)) < 1


def test_a_network_that_cannot_win_is_stopped_and_the_run_stays_finished(cli, tmp_path):
    np.save(x := tmp_path / "x.npy", normal(600, 40))
    np.save(y := tmp_path / "y.npy", normal(600, 40, 1) + 1)
    output = cli("fit", x, y, "--out", tmp_path / "run")
    assert "shift (winner)" in output
    assert "error_bound" not in output + (tmp_path / "run/report.html").read_text()
    step = json.loads((tmp_path / "run/progress.json").read_text())["step"]
    assert 0 < step <= 300
    assert f"stopped at step {step}" in cli("fit", x, y, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/report.json").read_text())["winner"] == "shift"


def test_a_run_without_a_network_can_be_repeated_and_fine_tuned(cli, tmp_path):
    np.save(x := tmp_path / "x.npy", normal(200, 2))
    np.save(y := tmp_path / "y.npy", normal(200, 2, 1) @ MATRIX)
    assert cli("fit", x, y, "--out", tmp_path / "run") == cli("fit", x, y, "--out", tmp_path / "run")
    assert "finished" in cli("status", tmp_path / "run")
    assert "data or the cost differ" in cli("fit", y, x, "--out", tmp_path / "run", fails=True)
    tuned = monge_dist.fit(normal(15, 2, 2), normal(15, 2, 3) @ MATRIX + 9, init=tmp_path / "run")
    assert tuned.report["winner"] == "train.init"
    assert any("no error estimate: it needs 20 rows" in note for note in tuned.report["notes"])
    assert "estimated_error_percent" not in tuned.report


@pytest.mark.parametrize(("p", "dim"), [(1.2, 1), (1.5, 8)])
def test_a_tenfold_stretch_under_pnorm(p, dim):
    x = normal(3000, dim)
    transport = monge_dist.fit(x, 1 + 10 * normal(3000, dim, 1), Cost.of("pnorm", p=p), settings={"train.steps": 60})
    assert error(transport, x, 1 + 10 * x) < 0.5


def test_a_users_cost_keeps_its_dtype_among_the_closed_forms():
    def weighted(x, y):
        return (x - y).square() @ torch.tensor([1.0, 9.0], device=x.device)

    x = normal(250, 2)
    assert error(monge_dist.fit(x, 2 * normal(250, 2, 1), weighted), x, 2 * x) < 3


def test_a_closed_form_stands_in_for_a_network_that_diverges():
    x = normal(500, 3)
    transport = monge_dist.fit(x, normal(500, 3, 1) + 1, settings={"map.lr": 1e5, "train.steps": 100})
    assert error(transport, x, x + 1) < 1.5
    assert "diverged" in transport.report["notes"][0]


@pytest.mark.parametrize(
    ("cost", "unit"),
    [
        (lambda x, y: (x - y).square().sum(dim=1), 2),
        (Cost.of("pnorm", p=1.3), 0),
        (lambda x, y: (x.log() - y.log()).square().sum(dim=1), 0),
        (lambda x, y: (x - y).norm(dim=1), None),
        (lambda x, y: (x + y).square().sum(dim=1), None),
        ("inverse_square", None),
    ],
)
def test_a_costs_geometry_is_found_from_its_values(cost, unit):
    assert Problem(np.exp(normal(99, 3)), np.exp(normal(99, 3, 1)), cost).quadratic_unit == pytest.approx(unit)


@pytest.mark.parametrize(
    ("cost", "is_convex"),
    [
        (lambda x, y: (x - y).norm(dim=1), True),
        (lambda x, y: (x - y).cumsum(dim=1).square().sum(dim=1), True),
        (lambda x, y: (x - y).norm(dim=1).sqrt(), False),
        (lambda x, y: (x - y).square().sum(dim=1).log1p(), False),
        (lambda x, y: (x - y.flip(1)).square().sum(dim=1), False),
        ("inverse_square", False),
    ],
)
@pytest.mark.parametrize("dim", [2, 40])
def test_a_convex_function_of_the_move_has_closed_forms(cost, is_convex, dim):
    assert Problem(normal(99, dim), normal(99, dim, 1) + 1, cost).has_closed_forms == is_convex


@pytest.mark.parametrize(("scale", "winner"), [(1, "shift"), (0.4, "scalar"), (3, "scalar")])
def test_a_dilation_wins_under_a_cost_that_mixes_the_columns(scale, winner):
    def cost(x, y):
        return ((x - y).square().sum(dim=1) + (x - y).sum(dim=1).square() / 10) ** 0.75

    x = normal(1000, 50, 2)
    transport = monge_dist.fit(normal(450, 50), scale * normal(450, 50, 1) + 1, cost)
    assert transport.report["winner"] == winner
    assert error(transport, x, scale * x + 1) < 0.8
    y = transport.network(torch.tensor(x)).requires_grad_()  # the potential is that of the map before the rules
    (slopes,) = torch.autograd.grad((cost(torch.tensor(x), y) - transport.potential(y)).sum(), y)
    assert slopes.abs().max() < 1e-6


def test_a_small_table_gets_a_linear_map_under_a_cost_that_mixes_the_columns():
    x = normal(250, 2)
    transport = monge_dist.fit(x, normal(250, 2, 1) @ MATRIX, lambda x, y: (x - y).square().sum(dim=1) ** 1.1)
    assert error(transport, x, x @ MATRIX) < 6


def test_a_signal_ends_a_run_without_a_network_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(Contest, "_entries", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        monge_dist.fit(normal(99, 2), normal(99, 2, 1), out=tmp_path)
    assert json.loads((tmp_path / "progress.json").read_text())["state"] == "stopped"
    monkeypatch.undo()
    assert monge_dist.fit(normal(99, 2), normal(99, 2, 1), out=tmp_path).report["winner"] == "shift"


def test_a_table_wider_than_it_is_long_gets_its_leading_correlations():
    axis = np.ones(1100) / 1100**0.5

    def true(x):
        return x + 15 * np.outer(x @ axis, axis)

    x = normal(200, 1100, 2)
    transport = monge_dist.fit(normal(400, 1100), true(normal(400, 1100, 1)))
    assert error(transport, x, true(x)) < error(torch.tensor, x, true(x)) / 2
    assert error(transport.inverse, transport(x), x) < 1e-6


def test_units_eleven_orders_apart_keep_every_columns_digits():
    sizes = torch.logspace(-4, 7, 40, dtype=torch.float64)[torch.randperm(40)]
    source, target = (Gaussian(0 * sizes, (torch.randn(120, 40) * sizes).T.cov(), 10**4) for _ in range(2))
    found = CanonicalCoordinates.of(source, target, shrink=0)
    matrix = found.encode_source @ found.decode_target
    assert ((matrix.T @ source.covariance @ matrix - target.covariance) / sizes.outer(sizes)).abs().max() < 1e-9


def well(centre, depth):
    return lambda y: depth * (-(y - centre).square().sum(dim=1) / 0.5).exp()


@pytest.mark.parametrize(
    ("potential", "mapped"),
    [
        # T sits in a shallow basin far away, while f is low all over the target.
        (lambda y: well(6, 40)(y) + 30 * (-y.square().sum(dim=1) / 18).exp(), lambda x: 6 + 0 * x),
        # f has a spike on the target, in which no output lies.
        (well(torch.tensor([1.0, 0]), 60), lambda x: 0.1 * x - 3),
        (lambda y: 5 * (4 * y).cos().sum(dim=1), lambda x: x + 2),
        (lambda y: 20 * torch.sigmoid(30 * (y[:, 0] + 2.5)), lambda x: x - torch.tensor([6, 0])),
    ],
)
def test_no_wild_potential_scores_better_than_the_true_one(potential, mapped):
    x, y = (torch.tensor(normal(2000, 2, seed)) for seed in (0, 1))
    true = DualPair.under(Cost.of("quadratic"), lambda y: 0 * y[:, 0], x, x, y).comparable_error()
    assert DualPair.under(Cost.of("quadratic"), potential, x, mapped(x), y).comparable_error().error > true.error + 0.1


def test_a_dual_that_the_outputs_contradict_does_not_count():
    noise = torch.tensor(normal(4, 1000)) / 100
    noise -= noise.mean(dim=1, keepdim=True)

    def score(dual, mismatch, row):
        return Score(Validation.of_terms([dual + noise[row]]), Validation.of_terms([mismatch + noise[row + 1]]))

    assert winner_of({"simple": score(0, 0, 0), "wild": score(-100, 0.05, 2)}) == "simple"
    assert winner_of({"simple": score(0, 0, 0), "better": score(-0.1, 0, 2)}) == "better"
    assert winner_of({"simple": score(0, 0, 0), "hardly better": score(-1e-9, 0, 2)}) == "simple"


def test_duals_in_other_coordinates_compare_row_by_row():
    x, y = (torch.tensor(normal(50, 2, seed)) for seed in (0, 1))
    plain = DualPair(costs.quadratic, lambda y: y.square().sum(dim=1) / 4, x, 2 * x, y, is_exact=True)
    # With z = 2 x and w = y + 1, ⟨z, w⟩ / 2 is ⟨x, y⟩ and a term in x alone.
    other = DualPair(costs.quadratic, lambda w: (w - 1).sum(dim=1), 2 * x, 2 * x + 1, y + 1, unit=0.5, is_exact=True)
    torch.testing.assert_close(plain.comparable_error().error_terms, other.comparable_error().error_terms)


@pytest.mark.parametrize(
    ("misfit", "dim", "change"),
    [
        (linear_misfit, 30, lambda y: 1.1 * y + 0.1),
        (ridge_misfit, 2, lambda y: y + 0.3 * (2 * y).sin()),
        (shape_misfit, 6, lambda y: (y + 0.3 * (2 * y).sin()) / 1.1),
        (witness_misfit, 6, lambda y: y + 0.2),
    ],
)
def test_a_misfit_is_the_squared_distance_and_nothing_between_equals(misfit, dim, change):
    one, other = (torch.tensor(normal(20_000, dim, seed)) for seed in (0, 1))
    true = float((change(one) - one).square().sum(dim=1).mean())
    assert misfit(change(one), other).value == pytest.approx(true, rel=0.3)
    assert abs(misfit(one, other).value) < true / 20


def test_a_map_that_fits_the_target_by_a_detour_is_found_out():
    problem = Problem(normal(9000, 2), normal(9000, 2, 1))
    assert 150 < monge_dist.Validator(problem).score(lambda x: x.flip(1))["estimated_error_percent"] < 250
    assert monge_dist.Validator(problem).score(lambda x: x)["estimated_error_percent"] < 2


def test_rows_are_split_before_they_are_repeated():
    values = normal(2000, 3)
    training, held = Samples.read(values, ndtr(values[:, 0]), "source").split(0.1, np.random.default_rng(0))
    assert not set(training) & set(held)
    assert values[held, 0].mean() == pytest.approx(np.pi**-0.5, abs=0.2)
    training, held = Samples.read(np.tile(values, (3, 1)), None, "source").split(0.1, np.random.default_rng(0))
    assert not set(training % 2000) & set(held % 2000)


def test_candidates_that_do_not_suit_the_cost_are_refused():
    with pytest.raises(MongeError, match="none of candidates=linear suits"):
        monge_dist.fit(normal(99, 2), normal(99, 2, 1), "inverse_square", settings={"candidates": "linear"})


def test_on_a_small_set_the_text_job_is_no_worse_than_a_shrunk_gaussian_map(cli, real_data, tmp_path):
    folder = real_data / "clip-fashion"
    sides = ["--text-emb", folder / "train_text.npy", "--image-emb", folder / "train_image.npy"]
    cli("shards", "build", *sides, "--unpaired", "--out", tmp_path / "shards")
    settings = [f"data.shards={tmp_path / 'shards'}", "engine.kind=single", "train.steps=60"]
    assert "closed form “linear, shrunk" in cli("train", "embeddings", "--out", tmp_path / "run", *settings)
    pairs = ["--text-emb", folder / "test_text.npy", "--image-emb", folder / "test_image.npy"]
    cli("evaluate", tmp_path / "run", *pairs)
    scores = json.loads((tmp_path / "run/report.json").read_text())["scores"]
    assert scores["ours"]["cosine"] > scores["gaussian"]["cosine"]


def test_a_token_map_competes_too(cli, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("monge_dist.apps.text_to_image.training._ROWS_PER_DIM", 10**6)
    cli("train", "products", "--out", tmp_path / "run", *tiny(shards, "candidates=linear,network", "map.lr=0.3"))
    assert "network" in monge_dist.load(tmp_path / "run").report["candidates"]
    assert "ours" in cli("evaluate", tmp_path / "run")
    assert "rows" in cli("apply", tmp_path / "run", shards, "--out", tmp_path / "y.npy")


def test_a_network_does_not_win_by_the_noise_of_forty_held_out_rows(real_data, monkeypatch):
    monkeypatch.setitem(planted_tables.SEEDS, "final", 1)
    problem = planted_tables.planted("400x11:proteins:shift", "final", real_data)
    assert problem.error(monge_dist.fit(problem.x, problem.y)(problem.new).numpy()) < 1.7
