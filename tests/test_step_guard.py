import pytest
import torch

from monge_dist.config.specs import OptimizerSpec
from monge_dist.engines.flat_weights import FlatWeights
from monge_dist.engines.optimizers import build_optimizer
from monge_dist.engines.precision import mixed_precision
from monge_dist.engines.step_guard import StepGuard

CPU = torch.device("cpu")


def guard_of(clip=0.0, scale_loss=False):
    return StepGuard(clip, scale_loss, lambda whole: whole, CPU)


@pytest.mark.parametrize(("clip", "expected"), [(1, [0.6, 0.8]), (10, [3.0, 4.0]), (0, [3.0, 4.0])])
def test_clips_the_unscaled_gradient(clip, expected):
    guard = guard_of(clip, scale_loss=True)
    gradient = torch.tensor([3.0, 4.0]) * guard.scale
    divisor, refused = guard.examine(gradient)
    torch.testing.assert_close(gradient / divisor, torch.tensor(expected))
    assert (refused, guard.findings["gradient_norm"]) == (0, 5)


def test_the_norm_of_a_long_gradient_is_accurate():
    guard, gradient = guard_of(), torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    guard.examine(gradient)
    assert float(guard.findings["gradient_norm"]) == pytest.approx(float(gradient.double().norm()), rel=1e-3)


def test_an_overflow_halves_the_scale_and_is_no_fault_until_the_scale_is_one():
    guard, faults = guard_of(scale_loss=True), []
    for _ in range(17):
        assert guard.examine(torch.tensor([torch.inf, 0]))[1] == 1
        faults.append(bool(guard.findings["is_fault"]))
    assert (faults, guard.scale) == ([False] * 16 + [True], 1)
    for _ in range(2000):
        guard.examine(torch.ones(2))
    assert guard.state_dict() == {"scale": 2, "steps_since_overflow": 2000}


def test_the_flat_optimiser_is_torchs_adamw_with_clipping_and_skips_a_bad_gradient():
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2), torch.nn.Linear(2, 7)).to(
            memory_format=torch.channels_last
        )

    ours, theirs, spec = network(), network(), OptimizerSpec(weight_decay=0.1, clip=2)
    weights = FlatWeights(ours, shards=3)
    flat = build_optimizer(weights, spec, guard_of(spec.clip))
    flat.param_groups[0]["lr"], weights.vector.grad = 0.01, weights.gradient
    plain = torch.optim.AdamW(theirs.parameters(), 0.01, spec.betas, weight_decay=0.1)
    for size in (1, torch.nan, 0.01, 5):
        for parameter, view in zip(theirs.parameters(), weights.gradients, strict=True):
            parameter.grad = size * torch.randn_like(parameter)
            view.copy_(parameter.grad)
        flat.step()
        if torch.nn.utils.clip_grad_norm_(theirs.parameters(), spec.clip).isfinite():
            plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(flat.whole_state(lambda shard: shard)["state"], plain.state_dict()["state"])


def test_bf16_products_are_those_of_torchs_own_kernels(monkeypatch):
    monkeypatch.setattr("monge_dist.engines.precision.has_bf16", lambda _: False)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32, bias=False), torch.randn(3, 8, 64)
    with mixed_precision(torch.bfloat16, CPU):
        found = layer(x), torch.bmm(x, x.mT)
    x = x.bfloat16()
    torch.testing.assert_close(found, (torch.nn.functional.linear(x, layer.weight.bfloat16()), torch.bmm(x, x.mT)))
