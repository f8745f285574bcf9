"""One network with its optimiser: in one process, or under DDP."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monge_dist.config.recipe import Recipe
from monge_dist.config.specs import OptimizerSpec
from monge_dist.engines.step_guard import StepGuard
from monge_dist.engines.world import World

_LARGEST_PRECONDITIONER = 400  # a longer side of a matrix would cost more than the batch does


def build_optimizer(parameters: Iterable[nn.Parameter], spec: OptimizerSpec) -> torch.optim.Optimizer:
    if spec.kind == "soap":
        from pytorch_optimizer import SOAP

        return SOAP(
            parameters,
            betas=spec.betas,
            weight_decay=spec.weight_decay,
            precondition_frequency=20,
            max_precondition_dim=_LARGEST_PRECONDITIONER,
            eps=1e-20,
        )
    return torch.optim.AdamW(parameters, betas=spec.betas, weight_decay=spec.weight_decay, fused=True)


class WholeLoss(nn.Module):
    """Owns the network that is being trained, and computes the whole loss as its forward pass.

    DDP and DeepSpeed wrap this module. They see one forward call per backward call, and a loss only ever calls bare
    networks: going through the other network's DeepSpeed engine gives wrong gradients at ZeRO 1.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Learner:
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        self.network = network
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimizer = build_optimizer(self.parameters, recipe.optimizer)
        sum_shards = world.sum if recipe.engine.zero_stage else lambda whole: whole
        self.guard = StepGuard(self.optimizer, recipe.optimizer.clip, dtype == torch.float16, sum_shards)
        self.wrapped: Any = WholeLoss(network)

    def learn(self, compute_loss: Callable[[], Tensor], last_piece: bool) -> None:
        """Add one piece's gradient, and step after the last."""
        with nullcontext() if last_piece else self._without_communication():
            self.wrapped(compute_loss).backward(inputs=self.parameters)
        if last_piece:
            self.optimizer.step()
            for parameter in self.parameters:
                parameter.grad = None

    def optimizer_state(self) -> dict[str, Any]:
        """In the layout of an optimiser that holds every parameter whole."""
        return self.optimizer.state_dict()

    def load_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Any]) -> None:
        self.network.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer_state)

    def _without_communication(self) -> AbstractContextManager:
        return nullcontext()


class DdpLearner(Learner):
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        super().__init__(network, recipe, dtype, world)
        # The parameters alone, or DDP would send the constant buffers again before every update.
        self.wrapped = DistributedDataParallel(WholeLoss(nn.ParameterList(self.parameters)))
        # DDP regroups its buckets after the first backward pass, and the grouping decides how the sums round. An idle
        # pass settles it now, so that a resumed run adds as the unbroken one does.
        self.wrapped(lambda: sum(parameter.sum() for parameter in self.parameters)).backward()
        network.zero_grad()

    def _without_communication(self) -> AbstractContextManager:
        return self.wrapped.no_sync()
