"""Updates of named networks, whatever the ranks and the precision."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Phase
from monge_dist.engines.learners import DdpLearner, Learner
from monge_dist.engines.precision import mixed_precision, resolve_precision
from monge_dist.engines.world import World


class Engine:
    def __init__(self, networks: Mapping[str, nn.Module], recipe: Recipe, world: World) -> None:
        self.world, self.zero_stage = world, recipe.engine.zero_stage
        self.kind = recipe.engine.kind if recipe.engine.kind != "auto" else "ddp" if world.size > 1 else "single"
        self.dtype = resolve_precision(recipe.engine.precision, world.device)
        for network in networks.values():
            world.copy_from_main(network.to(world.device))
        learner = _learner_type(self.kind, world)
        self.learners = {name: learner(network, recipe, self.dtype, world) for name, network in networks.items()}
        self.unfrozen: str | None = None

    def __str__(self) -> str:
        kind = {"single": "one process", "ddp": "DDP", "deepspeed": f"DeepSpeed ZeRO {self.zero_stage}"}[self.kind]
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        ranks = f"{self.world.size} {self.world.device.type} rank{'s' * (self.world.size > 1)}"
        return f"{kind}, {precision}, {ranks}"

    def update(self, phase: Phase, pieces: Sequence[Any], lr: float) -> tuple[dict[str, Tensor], Tensor | bool]:
        """One optimiser step on the mean loss of the global batch.

        Returns this rank's sums of the loss's values, and whether the step was skipped for a non-finite gradient.
        All ranks skip alike.
        """
        learner = self.learners[phase.network]
        self._freeze_all_but(phase.network)
        learner.optimizer.param_groups[0]["lr"] = lr
        sums: dict[str, Tensor] = {}
        # The ranks' gradients are averaged, and their shares of the batch can differ by a row.
        weight = learner.guard.scale * self.world.size / phase.rows

        def compute_loss(piece: Any) -> Tensor:
            with mixed_precision(self.dtype, self.world.device):
                values = {name: value.sum() for name, value in phase.loss(piece).items()}
            sums.update({name: value.detach() + sums.get(name, 0) for name, value in values.items()})
            self.world.reach_exchange()
            return values["loss"] * weight

        for number, piece in enumerate(pieces, start=1):
            learner.learn(partial(compute_loss, piece), last_piece=number == len(pieces))
        return sums, learner.guard.finish_update()

    def state_dict(self) -> dict[str, Any]:
        """The same under every engine and on any number of ranks. Every rank must call it."""
        return {
            name: {
                "weights": learner.network.state_dict(),
                "optimizer": learner.optimizer_state(),
                "loss_scale": learner.guard.state_dict(),
            }
            for name, learner in self.learners.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, learner in self.learners.items():
            learner.load_state(state[name]["weights"], state[name]["optimizer"])
            learner.guard.load_state_dict(state[name]["loss_scale"])

    def _freeze_all_but(self, trained: str) -> None:
        """An unfrozen bystander would collect gradients, and take them into its own next step."""
        if self.unfrozen != trained:
            for name, learner in self.learners.items():
                for parameter in learner.parameters:
                    parameter.requires_grad_(name == trained)
            self.unfrozen = trained


def _learner_type(kind: str, world: World) -> type[Learner]:
    if kind == "deepspeed":
        os.environ["DS_ACCELERATOR"] = world.device.type  # read on import; unset, DeepSpeed guesses and warns
        from monge_dist.engines.deepspeed_learner import DeepSpeedLearner

        return DeepSpeedLearner
    return DdpLearner if kind == "ddp" else Learner
