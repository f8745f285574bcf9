import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.padded import PaddedTransformer
from monge_dist import Problem, SaddleSolver, SolverSettings
from monge_dist.config.loading import load_recipe
from monge_dist.config.specs import NetworkSpec
from monge_dist.core.costs import cosine
from monge_dist.core.gaussian import Gaussian, monge_matrix
from monge_dist.core.layout import Layout
from monge_dist.core.points import Captions
from monge_dist.nn.building import vector_network
from monge_dist.nn.transformer import TokenTransformer


def transformer_and_batch(lengths, layers=2, device="cpu"):
    torch.manual_seed(0)
    spec = NetworkSpec(kind="transformer", width=24, layers=layers, heads=3, head_width=8)
    network = TokenTransformer(spec, 10, 12, 5).to(device)
    layout = Layout.of(np.array(lengths), spare=1)
    parts = torch.randn(len(lengths), 12), torch.randn(*layout.starts.shape, 10), layout.starts, layout.lasts
    batch = Captions(*(torch.as_tensor(part, device=device) for part in parts))
    return network, batch


def output_and_gradient(module, batch):
    output = module(batch)
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output)
    gradients = torch.autograd.grad((output * weights).sum(), list(module.parameters()))
    return output.float(), torch.cat([gradient.flatten() for gradient in gradients])


@given(st.lists(st.integers(1, 77), min_size=1, max_size=9), st.integers(1, 3))
def test_packed_transformer_matches_padded(lengths, layers):
    network, batch = transformer_and_batch(lengths, layers)
    expected = output_and_gradient(PaddedTransformer(network, 77), batch)
    torch.testing.assert_close(output_and_gradient(network, batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_on_a_gpu_matches_padded(dtype):
    network, batch = transformer_and_batch([5, 77, 2, 9, 2, 30], device="cuda")
    with torch.autocast("cuda", dtype):
        found = output_and_gradient(network, batch)
    for a, b in zip(found, output_and_gradient(PaddedTransformer(network, 77), batch), strict=True):
        assert (a - b).norm() < 0.03 * b.norm()


def test_cc3m_recipe_has_the_published_sizes():
    recipe = load_recipe("cc3m", ["data.shards=x"])
    with torch.device("meta"):
        networks = TokenTransformer(recipe.map, 768, 768, 768), vector_network(recipe.potential, 768, 1)
    sizes = [sum(parameter.numel() for parameter in network.parameters()) for network in networks]
    assert sizes == pytest.approx([18.4e6, 4.6e6], rel=0.03)


def test_monge_matrix_has_the_closed_form():
    torch.manual_seed(0)
    factor, stretch = torch.randn(2, 6, 6, dtype=torch.float64)
    source, planted = factor @ factor.T + 0.1 * torch.eye(6), stretch @ stretch.T + torch.eye(6)
    torch.testing.assert_close(monge_matrix(source, planted @ source @ planted), planted, rtol=1e-6, atol=1e-6)


def test_moments_survive_a_large_offset():
    torch.manual_seed(0)
    values = torch.randn(1000, 3, dtype=torch.float64)
    torch.testing.assert_close(Gaussian.fit((values + 1e8).split(300)).covariance, values.T.cov(correction=0))


def test_the_gaussian_start_nearly_attains_its_potentials_c_transform():
    torch.manual_seed(0)
    x, y = (
        functional.normalize(torch.randn(200) + 0.3 * torch.randn(4000, 200) * (0.3 + torch.rand(200)))
        for _ in range(2)
    )
    problem = Problem(x, 7 * y, "cosine", held_out=0)
    transport, potential = SaddleSolver(problem, SolverSettings(start={"shrink": 0.01})).networks.values()

    def slope_at(points):
        points = functional.normalize(points).detach().requires_grad_()
        return torch.autograd.grad((cosine(x, points) - potential(points)).sum(), points)[0].norm(dim=1).mean()

    mapped = transport(x)
    assert slope_at(mapped) < 0.1 * slope_at(y)
    torch.testing.assert_close(mapped.norm(dim=1), torch.full((4000,), 7.0))
    assert (Gaussian.fit([mapped / 7]).covariance - Gaussian.fit([y]).covariance).norm() < 0.1 * y.T.cov().norm()
