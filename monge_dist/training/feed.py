"""Each round's batches, on the device."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from monge_dist.core.protocols import Phase, Piece, Stream
from monge_dist.data.batches import transfer

Update = tuple[Phase, list[Piece]]


@dataclass(frozen=True)
class _Round:
    updates: list[Update]
    positions: dict[str, Any]  # of the streams, after it
    arrived: torch.cuda.Event | None


class Feed:
    """With `works_ahead`, a thread lays out and sends the next round while this one trains.

    Its state is that of the rounds that were handed out.
    """

    def __init__(
        self, phases: Sequence[Phase], streams: Mapping[str, Stream], device: torch.device, works_ahead: bool
    ) -> None:
        self.phases, self.streams, self.device = phases, streams, device
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="feed") if works_ahead else None
        self.copies = torch.cuda.Stream(device) if device.type == "cuda" else None  # they overlap the arithmetic
        self.coming: Future[_Round] | None = None
        self.positions = self._positions()

    def next_round(self) -> list[Update]:
        drawn = self.coming.result() if self.coming else self._draw()
        self.coming = self.worker.submit(self._draw) if self.worker else None
        self.positions = drawn.positions
        if drawn.arrived:
            arithmetic = torch.cuda.current_stream(self.device)
            arithmetic.wait_event(drawn.arrived)
            next(_tensors(drawn.updates)).record_stream(arithmetic)  # they all share one block of memory
        return drawn.updates

    def state_dict(self) -> dict[str, Any]:
        return self.positions

    def load_state_dict(self, positions: Mapping[str, Any]) -> list[str]:
        """Returns what the streams have to say about it."""
        wait([self.coming] if self.coming else [])
        notes = [stream.load_state_dict(positions[name]) for name, stream in self.streams.items()]
        self.coming, self.positions = None, self._positions()
        return list(dict.fromkeys(filter(None, notes)))

    def close(self) -> None:
        if self.worker:
            self.worker.shutdown(cancel_futures=True)

    def _positions(self) -> dict[str, Any]:
        return {name: stream.state_dict() for name, stream in self.streams.items()}

    def _draw(self) -> _Round:
        drawn = [(phase, phase.draw()) for phase in self.phases for _ in range(phase.updates)]
        batches = [arrays for _, pieces in drawn for piece in pieces for arrays in piece]
        if self.copies:
            with torch.cuda.stream(self.copies):
                moved, arrived = iter(transfer(batches, self.device)), self.copies.record_event()
        else:
            moved, arrived = iter(transfer(batches, self.device)), None
        updates = [(phase, [tuple(next(moved) for _ in piece) for piece in pieces]) for phase, pieces in drawn]
        return _Round(updates, self._positions(), arrived)


def _tensors(updates: Sequence[Update]) -> Iterator[torch.Tensor]:
    return (tensor for _, pieces in updates for piece in pieces for tensors in piece for tensor in tensors.values())
