import pytest
import torch

from monge_dist.core import costs
from monge_dist.core.gaussian import CanonicalCoordinates, Gaussian, monge_matrix
from monge_dist.core.protocols import Validation
from monge_dist.metrics.duality import DualPair
from monge_dist.metrics.two_sample import two_sample_test
from monge_dist.training.best_weights import BestWeights


def positive_definite(width, roughness):
    noise = roughness * torch.randn(width, width, dtype=torch.float64) / width**0.5
    return torch.linalg.matrix_exp((noise + noise.T) / 2)


@pytest.mark.parametrize("width", [1, 4, 16])
def test_gaps_match_their_closed_forms_on_gaussians(width):
    """x ~ N(0, I) and y = B x'. The best reply to f is A x + shift, and T is M x."""
    torch.manual_seed(width)
    b, a, m = (positive_definite(width, 0.3) * scale for scale in (1, 1.25, 0.9))
    shift, inverse = torch.full((width,), 0.3 / width**0.5, dtype=torch.float64), torch.linalg.inv(a)
    x, other = torch.randn(2, 100_000 // width + 10_000, width, dtype=torch.float64)

    def potential(y):
        return (y.square().sum(dim=1) - ((y - shift) @ inverse * (y - shift)).sum(dim=1)) / 2

    def closed_form(matrix):
        return float(((matrix - a) @ inverse @ (matrix - a)).trace() + shift @ inverse @ shift) / 2

    gaps = DualPair(costs.quadratic, potential, x, x @ m, other @ b).gaps()
    assert gaps.map_gap == pytest.approx(closed_form(m), rel=0.1)
    assert gaps.potential_gap == pytest.approx(closed_form(b), rel=0.1)
    assert float(((m - b) @ inverse @ (m - b)).trace()) ** 0.5 <= 1.5 * (2 * (gaps.map_gap + gaps.potential_gap)) ** 0.5


def test_the_two_sample_test_has_its_level_and_sees_a_shift_or_a_collapse():
    torch.manual_seed(0)
    assert sum(two_sample_test(*torch.randn(2, 100, 3)).p_value <= 0.1 for _ in range(60)) in range(1, 13)
    a, b = torch.randn(2, 1000, 3)
    assert two_sample_test(a + 0.2, b).p_value < 0.01
    assert two_sample_test(0 * a, b).mismatch == pytest.approx(2**0.5 - 1, abs=0.03)


def test_canonical_coordinates_keep_inner_products_and_make_the_gaussian_map_the_identity():
    torch.manual_seed(0)
    source, target = (Gaussian(torch.zeros(5), positive_definite(5, 2), 1000) for _ in range(2))
    found = CanonicalCoordinates.of(source, target, shrink=0)
    torch.testing.assert_close(
        found.decode_target.norm() / found.encode_source.norm() * found.encode_source @ found.encode_target.T,
        torch.eye(5).double(),
    )
    torch.testing.assert_close(
        found.encode_source @ found.decode_target, monge_matrix(source.covariance, target.covariance)
    )
    torch.testing.assert_close(
        found.encode_target.T @ target.covariance @ found.encode_target, found.scales.square().diag()
    )


def test_geodesic_is_the_arc_and_has_a_gradient_at_equal_and_opposite_points():
    torch.manual_seed(0)
    x, y = torch.randn(2, 50, 3, dtype=torch.float64)
    for damping in (1, 0.99):
        torch.testing.assert_close(costs.geodesic(x, y, damping), torch.acos(-damping * costs.cosine(x, y)))
    ends = torch.cat([x, -x]).float().requires_grad_()
    assert torch.autograd.grad(costs.geodesic(torch.cat([x, x]).float(), ends).sum(), ends)[0].isfinite().all()


def test_later_weights_are_preferred_until_they_are_significantly_worse():
    torch.manual_seed(0)
    keeper, network, rows, noise = BestWeights(), torch.nn.Linear(1, 1), torch.randn(400), torch.randn(400)
    noise -= noise.mean()
    kept = []
    for step, change in enumerate([1, 0, 0.05 + noise, 0.5 + noise, -1]):
        keeper.offer(network, Validation.of_terms([rows + change]), step)
        kept.append(keeper.step)
    assert kept == [0, 1, 2, 2, 4]
