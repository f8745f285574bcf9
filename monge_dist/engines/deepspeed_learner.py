"""One network with its optimiser under DeepSpeed, at ZeRO stage 0, 1 or 2."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_fp32_param, safe_set_full_optimizer_state
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.engines.learners import Learner
from monge_dist.engines.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")

deepspeed.utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # DeepSpeed's call, not the user's
# An empty table keeps DeepSpeed from probing every extension, and from compiling one for minutes on a CPU.
deepspeed.ops.__compatible_ops__ = {}


def deepspeed_config(recipe: Recipe, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for its throughput report; the streams decide the batch
        "gradient_accumulation_steps": recipe.train.accumulate,
        "gradient_clipping": 0,  # 1.0 if left out; StepGuard clips
        "zero_optimization": {"stage": recipe.engine.zero_stage, "reduce_bucket_size": 2**23},
        "zero_allow_untested_optimizer": True,
        # Autocast keeps fp32 weights and sends bf16 gradients. With fp16 it would add a loss scaler beside StepGuard's.
        "torch_autocast": {"enabled": dtype == torch.bfloat16, "dtype": "bfloat16"},
    }


class DeepSpeedLearner(Learner):
    def __init__(self, network: nn.Module, recipe: Recipe, dtype: torch.dtype, world: World) -> None:
        super().__init__(network, recipe, dtype, world)
        self.is_partitioned = recipe.engine.zero_stage > 0
        self.wrapped = deepspeed.initialize(
            model=self.wrapped, optimizer=self.optimizer, config=deepspeed_config(recipe, dtype)
        )[0]

    def learn(self, compute_loss: Callable[[], Tensor], last_piece: bool) -> None:
        # If the engine's own output is passed as the loss, ZeRO 0 divides it by the number of pieces a second time.
        self.wrapped.backward(self.wrapped(compute_loss).clone(), scale_wrt_gas=False)
        self.wrapped.step()  # it counts the pieces itself

    def optimizer_state(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        if self.is_partitioned:
            state["param_groups"][0]["params"] = list(range(len(self.parameters)))
            if flat := state["state"].get(0):
                state["state"] = {
                    number: {"step": flat["step"]} | {key: safe_get_full_optimizer_state(p, key) for key in _MOMENTS}
                    for number, p in enumerate(self.parameters)
                }
        return state

    def load_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Any]) -> None:
        if not self.is_partitioned:
            return super().load_state(weights, optimizer_state)
        self.network.load_state_dict(weights)
        for parameter in self.parameters:
            safe_set_full_fp32_param(parameter, parameter.data)
        if not (states := optimizer_state["state"]):
            return None
        (shard,) = self.optimizer.param_groups[0]["params"]
        if not self.optimizer.state[shard]:  # DeepSpeed makes and links this state only at the first step
            self.optimizer.state[shard] = {key: torch.zeros_like(shard) for key in _MOMENTS}
            self.wrapped.optimizer._lazy_init_hp_params_optimizer_state()
        self.optimizer.state[shard]["step"] = states[0]["step"].to(shard.device, copy=True)
        for number, parameter in enumerate(self.parameters):
            for key in _MOMENTS:
                safe_set_full_optimizer_state(parameter, states[number][key].to(shard.device), key)
        return None
