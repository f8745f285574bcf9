"""The contracts between the training loop and what plugs into it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from monge_dist.config.specs import NetworkSpec
from monge_dist.core.damage import SkipBudget
from monge_dist.core.layout import HostArrays

RowFunction = Callable[[Tensor, Tensor], Tensor]
"""Such as c(x, y), for each row: [B, n], [B, m] -> [B], never reduced."""

Loss = Callable[..., dict[str, Tensor]]
"""Values for each row of a batch, [B] each. The mean of `loss` is minimised, and the means of all are logged."""

Piece = tuple[dict[str, Tensor], ...]
"""A rank's share of an update, or a part of that: each stream's arrays, on the device."""

Score = Callable[[nn.Module], dict[str, Any]]
"""Numbers and pictures of a map, by name."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Stream(Stateful, Protocol):
    """Endless full batches. Its state is what was consumed, not what was read ahead."""

    @property
    def batch(self) -> int:
        """Rows in a batch, over all ranks."""

    @property
    def finish(self) -> Callable[[dict[str, Tensor]], Any]:
        """Makes a batch of the drawn arrays, once they are on the device."""

    def draw(self, batches: int = 1) -> Sequence[HostArrays]:
        """This rank's share of the next batches, in pieces for gradient accumulation."""

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Phase:
    """Some updates of one network. A solver gives a sequence of phases, and a round runs each once."""

    network: str
    updates: int
    lr: float  # at its peak
    rows: int  # in each update, over all ranks
    draw: Callable[[], Sequence[tuple[HostArrays, ...]]]
    loss: Loss  # of a `Piece`

    @staticmethod
    def of(network: str, spec: NetworkSpec, streams: Sequence[Stream], loss: Loss) -> "Phase":
        """`loss` takes a batch from each stream, and returns [B] values by name. The mean of `loss` is minimised."""

        def draw() -> list[tuple]:
            return list(zip(*(stream.draw(spec.batches) for stream in streams), strict=True))

        finishers = [stream.finish for stream in streams]

        def piece_loss(piece: Piece) -> dict[str, Tensor]:
            return loss(*[finish(tensors) for finish, tensors in zip(finishers, piece, strict=True)])

        return Phase(network, spec.updates, spec.lr, spec.batches * streams[0].batch, draw, piece_loss)


@dataclass(frozen=True)
class Validation:
    """How good the networks are. A lower `error` is better, and a `fault` sends the run back to its last good state."""

    error: float  # up to a constant
    fault: str | None  # how the map is broken, if it is
    error_terms: Sequence[Tensor] = ()  # per row: their means add up to the error, and their spreads give its noise
    leeway: float = 0  # later weights are kept though their error exceeds the least by this, beyond that noise
    is_trusted: bool = True  # False where the map's outputs contradict a good `error`

    def excess_over(self, other: "Validation") -> tuple[float, float]:
        """By how much this error is greater, on the same rows, and the standard error of that."""
        changes = [own - theirs for own, theirs in zip(self.error_terms, other.error_terms, strict=True)]
        return sum(float(rows.mean()) for rows in changes), sum(
            float(rows.var()) / len(rows) for rows in changes
        ) ** 0.5

    @staticmethod
    def of_terms(terms: Sequence[Tensor]) -> "Validation":
        """From values for each row, whose means add up to the error. Their spread tells a real change from noise."""
        return replace(Validation.of_error(sum(float(term.mean()) for term in terms)), error_terms=terms)

    @staticmethod
    def joined(parts: Sequence["Validation"]) -> "Validation":
        """On all their rows."""
        return Validation.of_terms(
            [torch.cat(terms) for terms in zip(*(part.error_terms for part in parts), strict=True)]
        )

    @staticmethod
    def of_error(error: float, leeway: float = 0) -> "Validation":
        """Later weights are kept unless their error exceeds the least so far by more than `leeway`."""
        return Validation(error, None if math.isfinite(error) else "the held-out error is not finite", leeway=leeway)


@dataclass(frozen=True)
class Task:
    """All that the loop needs. The network named `map` is the one that is exported."""

    networks: dict[str, nn.Module]
    phases: Sequence[Phase]
    streams: dict[str, Stream]
    scores: Mapping[str, Score] = field(default_factory=dict)  # only ever logged
    validate: Callable[[nn.ModuleDict], Validation] | None = None  # chooses the weights to keep, on the main rank
    skip_budget: SkipBudget = field(default_factory=SkipBudget)
    is_static: bool = False  # its losses are pure tensor operations, so they can be compiled and replayed
    # Of networks that will not beat another candidate, on the main rank. With it, diverging is no error.
    is_hopeless: Callable[[nn.ModuleDict], bool] | None = None
