import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monge_dist
from monge_dist.apps.gradient_field.training import true_gradient
from monge_dist.config.specs import MONOTONE_KINDS, NetworkSpec
from monge_dist.core.gaussian import monge_matrix
from monge_dist.core.mixture import Mixture
from monge_dist.data.examples import gaussian_law
from monge_dist.nn.building import vector_network

CASES = {
    "width": st.integers(1, 6),
    "layers": st.integers(1, 3),
    "seed": st.integers(0, 999),
    "distance": st.sampled_from([0.1, 1, 30, 1000]),
}


def random_case(kind, width, layers, seed, distance):
    torch.manual_seed(seed)
    network = (
        vector_network(NetworkSpec(kind=kind, width=5, layers=layers), width, width).double().requires_grad_(False)
    )
    for parameter in network.parameters():
        parameter.normal_()
    return network, distance * torch.randn(7, width, dtype=torch.float64)


@pytest.mark.parametrize("kind", ["cmgn", "mmgn", "icnn"])
@given(**CASES)
def test_the_jacobian_is_exact_symmetric_and_positive_for_any_weights(kind, width, layers, seed, distance):
    network, x = random_case(kind, width, layers, seed, distance)
    exact = torch.func.vmap(torch.func.jacrev(network))(x)
    size = float(exact.abs().max())
    torch.testing.assert_close(network.jacobian(x), exact, atol=1e-7 * size, rtol=0)
    torch.testing.assert_close(exact, exact.mT, atol=1e-7 * size, rtol=0)
    assert torch.linalg.eigvalsh(exact).min() > -1e-9 * size


@pytest.mark.parametrize("kind", ["cmgn", "mmgn"])
@given(**CASES)
def test_the_inverse_undoes_the_map(kind, width, layers, seed, distance):
    network, x = random_case(kind, width, layers, seed, distance)
    torch.testing.assert_close(network.inverse(network(x)), x, atol=1e-4 * distance, rtol=0)


def test_the_public_modules_take_any_width_and_their_inverse_has_a_gradient():
    torch.manual_seed(0)
    for network in (monge_dist.CascadedMGN(40), monge_dist.ModularMGN(40)):
        y = torch.randn(2, 3, 40, requires_grad=True)
        (found,) = torch.autograd.grad(network.inverse(y).sum(), y)
        torch.testing.assert_close(found, network.jacobian(network.inverse(y)).inverse().sum(dim=-1), atol=1e-4, rtol=0)
    with pytest.raises(monge_dist.MongeError, match="did not converge"):
        monge_dist.CascadedMGN(2).inverse(torch.full((1, 2), torch.nan))


def test_the_field_is_the_gradient_of_its_function():
    torch.manual_seed(0)
    a, b = x = torch.rand(2, 9, requires_grad=True)
    (expected,) = torch.autograd.grad((a**4 + a**2 / 2 + a * b / 2 + 3 * b**2 / 2 - b**3 / 3).sum(), x)
    torch.testing.assert_close(true_gradient(x.T), expected.T)


def test_the_gradient_field_recipe_trains_and_compares_all_four_kinds(cli, tmp_path):
    cli("train", "gradient_field", "--out", tmp_path, "train.steps=500")
    cli("evaluate", tmp_path, "evaluate.seeds=1", "evaluate.steps=60")
    scores = json.loads((tmp_path / "report.json").read_text())["scores"]
    assert scores["ours"]["error_db"] < -30
    assert all(75 < scores[kind]["parameters"] <= scores["ours"]["parameters"] <= 100 for kind in MONOTONE_KINDS)


def test_a_mixtures_density_is_torchs():
    torch.manual_seed(0)
    mixing = torch.tensor([[2, 1, -1], [0, 1, 0.5], [1, 0, 1]])  # a random one can be too near singular for fp32
    sample = torch.randn(500, 3) @ mixing + 4 * torch.randint(2, (500, 1))
    mixture = Mixture.fit(sample, 2)
    parts = torch.distributions.MultivariateNormal(
        mixture.means, precision_matrix=mixture.whiteners @ mixture.whiteners.mT
    )
    expected = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(logits=mixture.log_weights), parts)
    torch.testing.assert_close(mixture.log_density(sample), expected.log_prob(sample), atol=1e-3, rtol=0)


@pytest.mark.parametrize("width", [2, 16])
def test_likelihood_finds_the_closed_form_between_gaussians(cli, tmp_path, width):
    names = [f"gaussian_{side}_{width}d" for side in "ab"]
    cli("train", "gaussians", "--out", tmp_path, f"data.source=example:{names[0]}", f"data.target=example:{names[1]}")
    (a, root_a), (b, root_b) = (
        map(torch.tensor, gaussian_law(width, np.random.default_rng(list(name.encode())))) for name in names
    )
    x = a + torch.randn(50_000, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) @ root_a
    true, transport = b + (x - a) @ monge_matrix(root_a.T @ root_a, root_b.T @ root_b), monge_dist.load(tmp_path)
    mapped = transport(x)
    assert 100 * (mapped - true).square().mean() / true.var(dim=0).mean() < 0.1
    assert float((mapped - x).square().mean() / (true - x).square().mean()) == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(transport.inverse(mapped[:50]), x[:50], atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{"map.kind": "mmgn"}, {"objective": "likelihood", "components": 4}])
def test_a_monotone_network_serves_as_the_map_of_fit(settings):
    random = np.random.default_rng(0)

    def true(x):
        return x + 2 * np.tanh(x)

    x = random.normal(size=(20_000, 2))
    transport = monge_dist.fit(x, true(random.normal(size=x.shape)), settings=settings | {"train.steps": 300})
    assert np.square(transport(x).numpy() - true(x)).mean() < 0.25 * np.square(true(x).std() * x - true(x)).mean()
    with pytest.raises(monge_dist.MongeError, match="needs the quadratic cost"):
        monge_dist.fit(x, x, "cosine", settings=settings)
