"""One network with its optimiser: in one process, or under DDP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monge_dist.config.recipe import Recipe
from monge_dist.engines.flat_weights import FlatWeights
from monge_dist.engines.optimizers import FlatAdamW, build_optimizer
from monge_dist.engines.step_guard import StepGuard
from monge_dist.engines.world import World


class GivenGradient(nn.Module):
    """What DDP and DeepSpeed wrap: a loss whose gradient has been computed already.

    So the networks and their losses run, compile and replay in the same way under every engine.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor]) -> None:
        super().__init__()
        self.trained, self.gradients = nn.ParameterList(parameters), gradients

    def forward(self) -> Tensor:
        return _HandOver.apply(self.gradients, *self.trained)


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: Sequence[Tensor], *_: Tensor) -> Tensor:
        context.gradients = gradients
        return gradients[0].new_empty(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.detach() for gradient in context.gradients)  # autograd would copy the originals


class Learner:
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        self.network, self.world = network, world
        self.shards = world.size if recipe.engine.zero_stage else 1
        self.weights = weights = FlatWeights(network, self.shards)
        sum_shards = world.sum if self.shards > 1 else lambda whole: whole
        self.guard = StepGuard(recipe.optimizer.clip, dtype == torch.float16, sum_shards, world.device)
        self.optimizer = build_optimizer(weights, recipe.optimizer, self.guard)
        self.trained = list(self.optimizer.param_groups[0]["params"])
        self.gradients = [weights.gradient] if isinstance(self.optimizer, FlatAdamW) else weights.gradients
        self.wrapped: Any = None

    def step(self) -> None:
        """Average `weights.gradient` over the ranks, and apply it."""
        self.hand_over()
        self.optimizer.step()

    def close(self) -> None:
        pass

    def hand_over(self) -> None:
        for parameter, gradient in zip(self.trained, self.gradients, strict=True):
            parameter.grad = gradient

    def optimizer_state(self) -> dict[str, Any]:
        """In the layout of an optimiser that holds every parameter whole."""
        if isinstance(self.optimizer, FlatAdamW):
            return self.optimizer.whole_state(self._join_shards)
        return self.optimizer.state_dict()

    def load_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Any]) -> None:
        self.network.load_state_dict(weights)
        if isinstance(self.optimizer, FlatAdamW):
            self.optimizer.shard.detach().copy_(self._own_shard(self.weights.vector.detach()))  # ZeRO's is a copy
            self.optimizer.load_whole_state(optimizer_state, self._own_shard)
        else:
            self.optimizer.load_state_dict(optimizer_state)

    def _own_shard(self, vector: Tensor) -> Tensor:
        return vector.view(self.shards, -1)[self.world.rank % self.shards]

    def _join_shards(self, shard: Tensor) -> Tensor:
        if self.shards == 1:
            return shard
        vector = torch.zeros_like(self.weights.gradient)
        self._own_shard(vector).copy_(shard)
        return self.world.sum(vector)


class DdpLearner(Learner):
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        super().__init__(network, recipe, dtype, world)
        self.wrapped = DistributedDataParallel(GivenGradient(self.trained, self.gradients))
        # DDP regroups its buckets after the first backward pass, and the grouping decides how the sums round. An idle
        # pass settles it now, so that a resumed run adds as the unbroken one does.
        self.wrapped().backward()

    def step(self) -> None:
        for parameter in self.trained:
            parameter.grad = None
        self.wrapped().backward()
        self.optimizer.step()
