import torch

from monge_dist.config.loading import load_recipe
from monge_dist.engines.deepspeed_learner import deepspeed_config
from monge_dist.engines.precision import mixed_precision
from monge_dist.engines.step_guard import StepGuard


def guarded(clip=0.0, scale_loss=False):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    return weight, optimizer, StepGuard(optimizer, clip, scale_loss, lambda whole: whole)


def test_clips_the_unscaled_gradient():
    weight, optimizer, guard = guarded(clip=1.0, scale_loss=True)
    weight.grad = torch.tensor([3.0, 4.0]) * guard.scale
    optimizer.step()
    torch.testing.assert_close(weight.data, torch.tensor([-0.6, -0.8]))


def test_an_overflow_halves_the_scale_and_is_no_fault_until_the_scale_is_one():
    weight, optimizer, guard = guarded(scale_loss=True)
    faults = []
    for _ in range(17):
        weight.grad = torch.tensor([torch.inf, 0])
        optimizer.step()
        faults.append(guard.finish_update())
    assert faults == [False] * 16 + [True]
    assert guard.scale == 1
    assert not weight.any()


def test_deepspeed_is_told_not_to_clip():
    assert deepspeed_config(load_recipe("cc3m", ["data.shards=x"]), torch.bfloat16)["gradient_clipping"] == 0


def test_bf16_products_are_those_of_torchs_own_kernels():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32, bias=False), torch.randn(8, 64)
    with mixed_precision(torch.bfloat16, torch.device("cpu")):
        found = layer(x)
    torch.testing.assert_close(found, torch.nn.functional.linear(x.bfloat16(), layer.weight.bfloat16()))
