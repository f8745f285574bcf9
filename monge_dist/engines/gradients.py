"""The gradient of one piece of a batch: computed plainly, compiled, or replayed as a CUDA graph."""

import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from monge_dist.core.layout import GRID_FIELDS
from monge_dist.core.protocols import Phase, Piece
from monge_dist.engines.learners import Learner
from monge_dist.engines.precision import mixed_precision

Gradient = Callable[[Piece], dict[str, Tensor]]
"""Writes this rank's part of the gradient into the learner's buffer, and returns the sums of the loss's values."""

_WARM_UP_CALLS = 2


def loss_gradient(phase: Phase, learner: Learner, dtype: torch.dtype, compiled: bool = False) -> Gradient:
    weights, scale, device = learner.weights, learner.guard.scale, learner.world.device
    # The ranks' gradients are averaged, and their shares of the batch can differ by a row.
    weight = learner.world.size / phase.rows

    def objective(piece: Piece) -> tuple[Tensor, dict[str, Tensor]]:
        sums = {name: values.sum() for name, values in phase.loss(piece).items()}
        return sums["loss"] * (weight * scale), {name: value.detach() for name, value in sums.items()}

    run = _compile(objective) if compiled else objective

    def gradient(piece: Piece) -> dict[str, Tensor]:
        with mixed_precision(dtype, device):
            scaled, sums = run(piece)
        torch._foreach_copy_(weights.gradients, torch.autograd.grad(scaled, weights.parameters, materialize_grads=True))
        return sums

    return gradient


def _compile(function: Any) -> Callable:
    """Once for all shapes of the grid."""
    from torch._functorch import config

    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # the shards hold fp16
    # The compiler allows a code object only a few variants, and all phases of all runs would share this one.
    own = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    compiled = torch.compile(own, fullgraph=True, dynamic=False)

    def run(piece: Piece) -> Any:
        for tensors in piece:
            for name in tensors.keys() & GRID_FIELDS:
                torch._dynamo.maybe_mark_dynamic(tensors[name], (0, 1))
        # By default the backward pass is traced under autocast, which would round the closed forms' gradients.
        with config.patch(backward_pass_autocast="off"):
            return compiled(piece)

    return run


class ReplayedGradient:
    """Records a graph for each shape of batch that occurs. After that, an update is one copy and one launch."""

    def __init__(self, gradient: Gradient, recorder: "GraphRecorder") -> None:
        self.gradient, self.recorder = gradient, recorder
        self.graphs: dict[tuple, tuple[list[Tensor], Callable[[], None], dict[str, Tensor]]] = {}

    def __call__(self, piece: Piece) -> dict[str, Tensor]:
        given = _tensors(piece)
        if (shapes := tuple(tensor.shape for tensor in given)) not in self.graphs:
            fixed = tuple({name: tensor.clone() for name, tensor in tensors.items()} for tensors in piece)
            self.graphs[shapes] = _tensors(fixed), *self.recorder.record(lambda: self.gradient(fixed))
        inputs, replay, sums = self.graphs[shapes]
        torch._foreach_copy_(inputs, given)
        replay()
        return {name: value.clone() for name, value in sums.items()}  # the next replay of any graph may overwrite them


def _tensors(piece: Piece) -> list[Tensor]:
    return [tensor for tensors in piece for tensor in tensors.values()]


class GraphRecorder:
    """Its graphs share their working memory, since they never run at the same time."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Callable[[], dict[str, Tensor]]) -> tuple[Callable[[], None], dict[str, Tensor]]:
        """Returns the replay, and the tensors that it fills."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # it also restores the caller's stream if the capture fails
            for _ in range(_WARM_UP_CALLS):  # compiling, tuning and cuBLAS's set-up cannot be recorded
                work()
            graph = torch.cuda.CUDAGraph()
            # The loader's thread and NCCL's go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                result = work()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph.replay, result


def graph_recorder(device: torch.device) -> GraphRecorder | None:
    return GraphRecorder() if device.type == "cuda" else None
