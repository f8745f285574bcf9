"""Entropic plans: `fit(epsilon=…)`, and what its map draws."""

import numpy as np
import ot
import pandas
import pytest
import torch

import monge_dist
from benchmarks.known_plans import KnownPlan
from monge_dist import Cost, MongeError
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.gaussian_plan import GaussianPlan
from monge_dist.nn.layers import mlp
from monge_dist.nn.stochastic import MixtureShape, StochasticMap
from tests.support import normal

QUICK = {"train.steps": 3, "train.batch": 64, "bank": 128}


@pytest.fixture(scope="module")
def transport():
    return monge_dist.fit(normal(600, 3), 1 + 2 * normal(600, 3, 1), epsilon=2, settings=QUICK)


def test_the_gaussian_plan_has_both_marginals_and_the_form_of_an_entropic_plan():
    a, b, coupling = (torch.tensor(normal(*shape, seed)) for seed, shape in enumerate([(3, 3), (5, 5), (3, 5)]))
    source, target = (Gaussian(0 * root[0], root @ root.T, 10**6) for root in (a, b))
    plan = GaussianPlan.of(source, target, coupling, 0.7, 0)
    left_over = plan.factor.T @ plan.factor
    torch.testing.assert_close(plan.linear.T @ source.covariance @ plan.linear + left_over, target.covariance)
    torch.testing.assert_close(plan.precision, left_over.inverse())
    torch.testing.assert_close(plan.linear @ plan.precision, coupling / 0.7)  # ∂² log π / ∂x ∂y


def test_the_mixtures_draws_have_its_mean_and_its_density():
    network = StochasticMap(lambda outputs: mlp(1, outputs, 8, 1), (1, 2), MixtureShape(2, 1, 3), False, None)
    with torch.no_grad():
        for weight in network.parameters():
            weight.normal_(0, 0.3)
        network.factor.copy_(torch.tensor([[0.6, 0.8], [-0.4, 0.3]]))
        draws = network.sample(torch.ones(1, 1), np.arange(200_000)[None])[0] - network.mean(torch.ones(1, 1))
        grid = torch.cartesian_prod(*[torch.linspace(-8, 8, 300)] * 2)
        density = network.log_likelihood(
            network.conditional(torch.ones(len(grid), 1)), grid @ network.factor.inverse()
        ).softmax(dim=0)
    assert draws.mean(dim=0).abs().max() < 0.01
    for moment in (lambda v: v[:, 0] * v[:, 1], lambda v: v[:, 1] ** 2, lambda v: v[:, 0].sin()):
        assert float(moment(draws).mean()) == pytest.approx(float(density @ moment(grid)), abs=0.015)


@pytest.mark.parametrize(("dim", "epsilon", "has_bank"), [(2, 0.5, True), (8, 0.1, False)])
def test_a_known_plan_is_learned_by_the_scheme_that_suits_it(dim, epsilon, has_bank):
    plan, generator = KnownPlan(dim, epsilon, seed=2), torch.Generator().manual_seed(0)
    x, y, new = plan.source(20_000, generator), plan.target(20_000, generator), plan.source(2000, generator)
    mean, variance = plan.moments(new)

    def fitted(settings):
        found = monge_dist.fit(x, y, epsilon=epsilon, settings=settings)
        return found, (found.mean(new) - mean).square().mean()

    (transport, error), (_, at_start) = fitted({"train.steps": 500}), fitted({"train.steps": 1, "map.lr": 1e-9})
    assert bool(transport.description.stochastic.bank) == has_bank
    assert error < at_start / 3
    assert 0.8 < transport.sample(new, 16).var(dim=1).sum(dim=1).mean() / variance.mean() < 1.2


def test_another_cost_between_other_dimensions_gives_sinkhorns_means():
    def cost(x, y):
        return (x[:, 0] * x[:, 1] - y[:, 0]).abs()

    x, y = torch.tensor(normal(1500, 2)), torch.tensor(normal(1500, 1, 1))
    even = torch.full((1500,), 1 / 1500, dtype=torch.float64)
    expected = 1500 * ot.sinkhorn(even, even, Cost(cost).pairwise(x, y), 0.3) @ y
    transport = monge_dist.fit(x, y, cost, epsilon=0.3, settings={"train.steps": 300, "bank": 512})
    assert (transport.mean(x) - expected).square().mean() < 0.03 * expected.var()  # no linear map explains any of it


def test_a_repeated_point_is_split_among_flags():
    x, flags = np.repeat([[0.0], [1.0]], 500, axis=0), (np.arange(1000) % 4 == 0)[:, None].astype(float)
    draws = monge_dist.fit(x, flags, epsilon=0.05, settings={"train.steps": 200}).sample(x, seed=0)[:, 0, 0]
    assert set(draws.tolist()) == {0, 1}
    assert [float(half.mean()) for half in draws.chunk(2)] == pytest.approx([0, 0.5], abs=0.08)


def test_pairs_teach_what_the_cost_cannot():
    x, y, paired = normal(2000, 2), normal(2000, 2, 1), normal(2000, 2, 2)
    settings = {"train.steps": 150, "bank": 256}
    transport = monge_dist.fit(x, y, epsilon=1, pairs=(paired, -paired), settings=settings)
    assert (transport.mean(x).numpy() * x).mean() < -0.3  # without them, +0.6


def test_a_few_pairs_correct_the_mean_in_proportion_to_their_evidence():
    x, y, paired = normal(2000, 20), normal(2000, 20, 1), normal(70, 20, 2)

    def slope(pairs):
        return (monge_dist.fit(x, y, epsilon=1, pairs=pairs, settings=QUICK).mean(x).numpy() * x).mean()

    alone = slope(None)
    assert slope((paired, 0.3 * paired)) == pytest.approx(0.3, abs=0.03)
    assert slope((paired, alone * paired + normal(70, 20, 3))) == pytest.approx(alone, abs=0.03)


def test_pairs_are_read_as_their_sides_are_and_count_beside_weighted_rows():
    x, y = (pandas.DataFrame(normal(1000, 2, seed), columns=["a", "b"]).assign(w=1.0) for seed in (0, 1))
    partners = -x[["w", "b", "a"]]
    partners.loc[0, "a"] = -9999
    options = {"source_weights": "w", "target_weights": "w", "settings": {"train.steps": 150, "bank": 256}}
    transport = monge_dist.fit(x, y, epsilon=1, pairs=(x, partners), **options)
    assert (transport.mean(x) * x[["a", "b"]]).to_numpy().mean() < -0.3


def test_own_networks_and_a_constant_column_of_a_thin_table(tmp_path):
    x, y = normal(30, 20), normal(30, 20, 1) * (np.arange(20) > 0)
    own = {"map": torch.nn.Linear, "potential": torch.nn.Linear(20, 1), "settings": QUICK}
    monge_dist.fit(x, y, epsilon=50, **own).save(tmp_path / "map.safetensors")
    draws = monge_dist.load(tmp_path / "map.safetensors", map=torch.nn.Linear).sample(x, 4)
    assert not draws[..., 0].any()
    assert 0.5 < draws[..., 1:].var(dim=1).mean() < 3  # the linear layer's random start widens them


def test_a_seed_gives_the_same_draws_however_the_rows_are_batched(transport, tmp_path):
    x = torch.randn(3000, 3)
    whole = transport.sample(x, 3, seed=5)
    assert whole.shape == (3000, 3, 3)
    transport.save(tmp_path / "map.safetensors")
    loaded = monge_dist.load(tmp_path / "map.safetensors")
    torch.testing.assert_close(torch.cat([loaded.sample(piece, 3, seed=5) for piece in x.split(701)]), whole)
    torch.testing.assert_close(transport.sample(x.flip(0), 2, seed=5).flip(0), whole[:, :2])
    torch.testing.assert_close(transport.sample(x[7], 3, seed=5), whole[7])
    assert (transport.sample(x, 3, seed=6) != whole).float().mean() > 0.99


def test_a_call_is_one_draw_that_follows_torchs_generator(transport):
    x = torch.randn(2000, 3, requires_grad=True)
    torch.manual_seed(1)
    first, second = transport(x), transport(x)
    torch.manual_seed(1)
    assert torch.equal(transport(x), first)
    assert (first - second).var() > 1
    assert torch.autograd.grad(first.sum(), x)[0].mean() > 0.5
    torch.testing.assert_close(transport.sample(x[:4], 40_000).mean(dim=1), transport.mean(x[:4]), atol=0.05, rtol=0)
    frame = pandas.DataFrame(x.detach().numpy()[:5], list("abcde"))
    assert list(transport(frame).index) == list(transport.mean(frame).index) == list("abcde")
    assert transport(x[:0]).shape == (0, 3)


def test_less_variety_keeps_the_targets_spread(transport):
    x, spreads = torch.randn(5000, 3), []
    for variety in (0, 0.5, 1):
        draws = transport.sample(x, 2, variety=variety)
        assert draws[:, 0].std() == pytest.approx(2, rel=0.1)
        spreads.append(float(draws.diff(dim=1).std()))
    assert spreads == pytest.approx([0, spreads[2] / 2, spreads[2]], rel=0.05)


def test_apply_writes_the_draws_or_the_mean_of_the_python_calls(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := normal(150, 2).astype(np.float32).repeat(2, axis=0))
    np.save("y.npy", normal(300, 2, 1))
    cli("fit", "x.npy", "y.npy", "--out", "run", "--epsilon", 1, "train.steps=3")
    transport = monge_dist.load("run")
    for words, expected in {
        "": transport.sample(x, seed=0),
        "--samples 300 --seed 4 --variety 0.5": transport.sample(x, 300, 4, 0.5),
        "--mean": transport.mean(x),
    }.items():
        cli("apply", "run", "x.npy", "--out", "out.npy", *words.split())
        np.testing.assert_allclose(np.load("out.npy"), expected.reshape(-1, 2), atol=1e-5)
    assert "cannot go together" in cli("apply", "run", "x.npy", "--out", "o.npy", "--mean", "--seed", 1, fails=True)
    assert "no inverse" in cli("apply", "run", "x.npy", "--out", "o.npy", "--inverse", fails=True)
    cli("fit", "x.npy", "y.npy", "--out", "plain", "candidates=linear")
    assert "deterministic" in cli("apply", "plain", "x.npy", "--out", "o.npy", "--samples", 2, fails=True)


@pytest.mark.parametrize("bank", [0, 128])
def test_a_stochastic_map_is_fine_tuned(bank):
    x, y = normal(600, 3), 1 + 2 * normal(600, 3, 1)
    first = monge_dist.fit(x, y, epsilon=2, settings=QUICK | {"bank": bank, "map.width": 24})
    tuned = monge_dist.fit(x, y, init=first, settings={"train.steps": 1, "map.lr": 1e-9})
    torch.testing.assert_close(tuned.mean(x), first.mean(x))
    shifted = monge_dist.fit(x, y + 5, init=first, settings={"train.steps": 1, "map.lr": 1e-9})
    torch.testing.assert_close(shifted.mean(x), first.mean(x) + 5, atol=1e-3, rtol=0)
    with pytest.raises(MongeError, match="epsilon"):
        monge_dist.fit(x, y, epsilon=2, init=monge_dist.fit(x, y, solver="saddle", settings={"train.steps": 1}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": float("nan")}, "epsilon"),
        ({"epsilon": 1, "solver": "two_way"}, "needs objective=entropic"),
        ({"epsilon": 1, "map": torch.nn.Linear(2, 2)}, "a function that makes it"),
        ({"solver": "entropic"}, "with an epsilon"),
        ({"pairs": (normal(20, 2), normal(20, 2))}, "give an epsilon"),
        ({"epsilon": 1, "pairs": (normal(20, 2), normal(21, 2))}, "20 source rows and 21 target rows"),
        ({"epsilon": 1, "pairs": (normal(20, 2), normal(20, 3))}, "has 3 columns"),
    ],
)
def test_a_wrong_request_names_its_cause(options, cause):
    with pytest.raises(MongeError, match=cause):
        monge_dist.fit(normal(50, 2), normal(50, 2, 1), **options)


@pytest.mark.parametrize("options", [{"n": 0}, {"n": 1.5}, {"seed": -1}, {"variety": 2}])
def test_wrong_draws_are_refused(transport, options):
    with pytest.raises(MongeError):
        transport.sample(torch.zeros(2, 3), **options)
