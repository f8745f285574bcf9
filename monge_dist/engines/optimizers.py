"""Optimisers that consult the guard within their step, where the ranks have already averaged the gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from monge_dist.config.specs import OptimizerSpec
from monge_dist.core.soap import Soap
from monge_dist.engines.flat_weights import FlatWeights
from monge_dist.engines.step_guard import StepGuard

_LARGEST_PRECONDITIONER = 400  # a longer side of a matrix would cost more than the batch does
_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdamW(torch.optim.Optimizer):
    """One fused kernel that unscales, clips, refuses and steps. Under ZeRO its parameter becomes this rank's shard."""

    def __init__(self, weights: FlatWeights, spec: OptimizerSpec, guard: StepGuard) -> None:
        super().__init__([weights.vector], {"lr": 0.0, "betas": spec.betas, "weight_decay": spec.weight_decay})
        self.weights, self.guard = weights, guard

    @property
    def shard(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group, shard = self.param_groups[0], self.shard
        assert shard.grad is not None
        if not (state := self.state[shard]):
            state |= {"step": shard.new_zeros(())} | {key: torch.zeros_like(shard) for key in _MOMENTS}
        divisor, refused = self.guard.examine(shard.grad)
        adamw(
            [shard],
            [shard.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=True,
            grad_scale=divisor,
            found_inf=refused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def whole_state(self, join_shards: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """In the layout of torch's AdamW on the network's own parameters."""
        if not (state := self.state[self.shard]):
            return {"state": {}}
        moments = zip(*(self.weights.split(join_shards(state[key])) for key in _MOMENTS), strict=True)
        return {
            "state": {n: dict(zip(_MOMENTS, own, strict=True), step=state["step"]) for n, own in enumerate(moments)}
        }

    def load_whole_state(self, whole: dict[str, Any], own_shard: Callable[[Tensor], Tensor]) -> None:
        self.state.clear()
        if states := [whole["state"][number] for number in range(len(whole["state"]))]:
            moments = {key: own_shard(self.weights.join([own[key] for own in states])).clone() for key in _MOMENTS}
            self.state[self.shard] = moments | {"step": states[0]["step"].to(self.shard, copy=True)}


class GuardedSoap(Soap):
    """It cannot refuse on the device, so the host waits for the guard."""

    def __init__(self, weights: FlatWeights, spec: OptimizerSpec, guard: StepGuard) -> None:
        refresh = 10 if spec.betas[1] <= 0.95 else 20  # a shorter memory outdates the bases sooner
        super().__init__(weights.parameters, spec.betas, refresh, _LARGEST_PRECONDITIONER, spec.weight_decay, 1e-20)
        self.guard = guard

    @torch.no_grad()
    def step(self) -> None:
        gradients = [parameter.grad for parameter in self.param_groups[0]["params"]]
        divisor, refused = self.guard.examine(torch.cat([gradient.flatten() for gradient in gradients]))
        if not refused:
            if divisor is not None:
                torch._foreach_div_(gradients, divisor)
            super().step()


def build_optimizer(weights: FlatWeights, spec: OptimizerSpec, guard: StepGuard) -> FlatAdamW | GuardedSoap:
    return (FlatAdamW if spec.kind == "adamw" else GuardedSoap)(weights, spec, guard)
