"""Updates of named networks, whatever the ranks and the precision."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.config.errors import describe
from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Phase, Piece
from monge_dist.engines.fast_path import find_fault
from monge_dist.engines.gradients import Gradient, ReplayedGradient, graph_recorder, loss_gradient
from monge_dist.engines.learners import DdpLearner, Learner
from monge_dist.engines.precision import resolve_precision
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
        self.fast: dict[Phase, Gradient] = {}

    def __str__(self) -> str:
        kind = {"single": "one process", "ddp": "DDP", "deepspeed": f"DeepSpeed ZeRO {self.zero_stage}"}[self.kind]
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        ranks = f"{self.world.size} {self.world.device.type} rank{'s' * (self.world.size > 1)}"
        return f"{kind}, {precision}, {ranks}"

    def speed_up(self, samples: Mapping[Phase, Sequence[Piece]], say: Callable[[str], None]) -> None:
        """Take the fastest path that proves itself on these pieces, on every rank."""
        compiled = {phase: loss_gradient(phase, self.learners[phase.network], self.dtype, True) for phase in samples}
        paths = {"compiled updates": compiled}
        if recorder := graph_recorder(self.world.device):
            replayed: dict[Phase, Gradient] = {p: ReplayedGradient(work, recorder) for p, work in compiled.items()}
            paths["CUDA graphs"] = replayed
        for name, path in paths.items():
            fault = next(filter(None, (self._try(phase, path[phase], samples[phase]) for phase in path)), "")
            if faults := [(n, text) for n, text in enumerate(self.world.gather(fault.encode())) if text]:
                (rank, text), other = faults[0], "compiled updates without them" if self.fast else "the plain path"
                say(f"warning: {name} failed their check on rank {rank} ({text.decode()}); taking {other}")
                return
            self.fast = path
        say(f"{' and '.join(paths)} match the plain path, and are in use")

    def _try(self, phase: Phase, fast: Gradient, pieces: Sequence[Piece]) -> str | None:
        learner = self.learners[phase.network]
        self._freeze_all_but(phase.network)
        return find_fault(fast, loss_gradient(phase, learner, self.dtype), learner, pieces, self.dtype)

    def update(self, phase: Phase, pieces: Sequence[Piece], lr: float) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One optimiser step on the mean loss of the global batch. The host does not wait for it.

        Returns this rank's sums of the loss's values, and the guard's findings, which are the same on all ranks.
        """
        learner = self.learners[phase.network]
        self._freeze_all_but(phase.network)
        sums = self._gradient(phase, pieces[0])
        for piece in pieces[1:]:
            so_far = learner.weights.gradient.clone()
            sums = {name: value + sums[name] for name, value in self._gradient(phase, piece).items()}
            learner.weights.gradient.add_(so_far)
        learner.optimizer.param_groups[0]["lr"] = lr
        self.world.reach_exchange()
        learner.step()
        return sums, learner.guard.findings

    def _gradient(self, phase: Phase, piece: Piece) -> dict[str, Tensor]:
        if fast := self.fast.get(phase):
            try:
                return fast(piece)
            except Exception as error:  # a new shape of batch can need a new graph, or a new compilation
                self.fast = {}
                print(f"warning: rank {self.world.rank} takes the plain path ({describe(error)})", file=sys.stderr)
        return loss_gradient(phase, self.learners[phase.network], self.dtype)(piece)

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

    def close(self) -> None:
        """It waits for the device, so it must not follow a failure, which may have left an exchange under way."""
        for learner in self.learners.values():
            learner.close()

    def _freeze_all_but(self, trained: str) -> None:
        """Nothing is kept or computed for the gradients of the others."""
        if self.unfrozen != trained:
            for name, learner in self.learners.items():
                for parameter in learner.weights.parameters:
                    parameter.requires_grad_(name == trained)
            self.unfrozen = trained


def _learner_type(kind: str, world: World) -> type[Learner]:
    if kind == "deepspeed":
        os.environ["DS_ACCELERATOR"] = world.device.type  # read on import; unset, DeepSpeed guesses and warns
        from monge_dist.engines.deepspeed_learner import DeepSpeedLearner

        return DeepSpeedLearner
    return DdpLearner if kind == "ddp" else Learner
