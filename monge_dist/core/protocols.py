"""The contracts between the training loop and what plugs into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from monge_dist.core.points import Points

Cost = Callable[[Tensor, Tensor], Tensor]
"""c(x, y) for each row: [B, n], [B, m] -> [B], never reduced."""

Loss = Callable[[Any], dict[str, Tensor]]
"""Values for each row of a batch, [B] each. The mean of `loss` is minimised, and the means of all are logged."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Stream(Stateful, Protocol):
    """Endless full batches. Its state is what was consumed, not what was read ahead."""

    @property
    def batch(self) -> int:
        """Rows in a batch, over all ranks."""

    def draw(self, batches: int = 1) -> Sequence[Points]:
        """This rank's share of the next batches, in pieces for gradient accumulation."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Phase:
    """Some updates of one network. An objective is a sequence of phases, and a round runs each once."""

    network: str
    updates: int
    rows: int  # in each update, over all ranks
    draw: Callable[[], Sequence[Any]]
    loss: Loss


@dataclass(frozen=True)
class Task:
    """All that a job gives the loop. The network named `map` is the one that is averaged and exported."""

    networks: dict[str, nn.Module]
    phases: Sequence[Phase]
    streams: dict[str, Stream]
    score: Callable[[nn.Module], dict[str, float]]  # of a map, on held-out rows; only ever logged
