"""One network with its optimiser under DeepSpeed, at ZeRO stage 0, 1 or 2."""

import logging
import warnings
from typing import Any

import deepspeed
import torch
from torch import distributed, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.soap import Soap
from monge_dist.engines.learners import GivenGradient, Learner
from monge_dist.engines.world import World

deepspeed.utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # DeepSpeed's call, not the user's
# An empty table keeps DeepSpeed from probing every extension, and from compiling one for minutes on a CPU.
deepspeed.ops.__compatible_ops__ = {}


def deepspeed_config(recipe: Recipe, dtype: torch.dtype) -> dict[str, Any]:
    """The weights are fp32, and the gradient arrives whole: precision and accumulation are not DeepSpeed's."""
    stage = recipe.engine.zero_stage
    return {
        "train_micro_batch_size_per_gpu": 1,  # the streams decide the batch
        "gradient_clipping": 0,  # 1.0 if left out; StepGuard clips
        # ZeRO's own norm, and the timer, each make the host wait for the device at every step.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**23, "compute_grad_norm": not stage},
        "timers": {"throughput": {"enabled": False}},
        "zero_allow_untested_optimizer": True,
        "communication_data_type": "bf16" if dtype == torch.bfloat16 else "fp32",
    }


class _DataParallelOnly:
    """DeepSpeed's `mpu`. Without one it makes a process group of its own, which `engine.timeout` does not reach."""

    def get_data_parallel_group(self) -> distributed.ProcessGroup | None:
        return distributed.group.WORLD

    def get_data_parallel_world_size(self) -> int:
        return distributed.get_world_size()

    def get_data_parallel_rank(self) -> int:
        return distributed.get_rank()

    def get_model_parallel_group(self) -> None:
        return None

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


class _TorchSoap(torch.optim.Optimizer):
    """DeepSpeed takes no other kind."""

    def __init__(self, soap: Soap) -> None:
        super().__init__(soap.param_groups[0]["params"], {"lr": 0.0})
        self.soap = soap

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.soap.step()


class DeepSpeedLearner(Learner):
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        super().__init__(network, recipe, dtype, world)
        self.wrapped = deepspeed.initialize(
            model=GivenGradient(self.trained, self.gradients),
            optimizer=_TorchSoap(self.optimizer) if isinstance(self.optimizer, Soap) else self.optimizer,
            config=deepspeed_config(recipe, dtype),
            mpu=_DataParallelOnly(),
        )[0]
        self.weights.tie()  # ZeRO has moved the vector into a buffer of its own
        self.is_alone = world.size == 1 and not recipe.engine.zero_stage

    def step(self) -> None:
        if self.is_alone:  # an exchange would only round the gradient
            self.hand_over()
        else:
            self.wrapped.backward(self.wrapped(), scale_wrt_gas=False)
        self.wrapped.step()

    def close(self) -> None:
        self.wrapped.destroy()  # ZeRO's hooks would keep the process group, and its threads, alive
