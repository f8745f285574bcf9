"""Ends a job that has stalled, and names the ranks that the others were waiting for."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed

from monge_dist.config.ranks import abort

_POLL_SECONDS = 0.5
ANSWER_SECONDS = 3.0


class Watchdog:
    """Every rank counts the exchanges that it has reached. When asked, a live rank gives its count."""

    def __init__(self, store: distributed.Store, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size, self.timeout = distributed.PrefixStore("roll", store), rank, size, timeout
        self.reached = 0
        self.grace = 0.0
        self.closed = threading.Event()
        self.store.set(f"host/{rank}", socket.gethostname())
        self.first_host = self.store.get("host/0").decode()
        # Two threads, since a call to the store never returns if the rank that serves it is frozen.
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self._answer, self._watch)]
        for thread in self.threads:
            thread.start()

    def close(self) -> None:
        self.closed.set()
        self.threads[0].join(ANSWER_SECONDS)

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """So much longer, for work that is known to be slow."""
        self.grace = seconds
        try:
            yield
        finally:
            self.reached, self.grace = self.reached + 1, 0

    def find_culprits(self) -> str:
        found: list[str] = []
        asking = threading.Thread(target=self._ask, args=(found,), daemon=True)
        asking.start()
        asking.join(2 * ANSWER_SECONDS)
        return found[0] if found else f"rank 0 on {self.first_host} is dead or frozen"

    def _ask(self, found: list[str]) -> None:
        with suppress(RuntimeError):
            self.store.set("called", "")
            time.sleep(ANSWER_SECONDS)
            keys = {rank: f"answer/{rank}" for rank in range(self.size)}
            counts = {rank: int(self.store.get(key)) for rank, key in keys.items() if self.store.check([key])}
            if silent := [rank for rank in keys if rank not in counts]:
                found.append(f"{self._names(silent)} dead or frozen")
            elif behind := [rank for rank, count in counts.items() if count < max(counts.values())]:
                found.append(f"{self._names(behind)} stuck")
            else:
                found.append("all ranks are alive and at the same point, so the network or the storage is stuck")

    def _names(self, ranks: list[int]) -> str:
        names = [f"rank {rank} on {self.store.get(f'host/{rank}').decode()}" for rank in ranks[:8]]
        return (
            ", ".join(names) + (f" and {len(ranks) - 8} more" if ranks[8:] else "") + (" are" if ranks[1:] else " is")
        )

    def _answer(self) -> None:
        with suppress(RuntimeError):
            while not self.closed.wait(_POLL_SECONDS):
                if self.store.check(["called"]):
                    self.store.set(f"answer/{self.rank}", str(self.reached))
                    return

    def _watch(self) -> None:
        seen, waited = self.reached, 0.0
        while not self.closed.wait(_POLL_SECONDS):
            # Counted, not read off the clock, so that a job that Slurm suspends is not taken for a hung one.
            seen, waited = self.reached, waited + _POLL_SECONDS if seen == self.reached else 0
            if waited > self.timeout + self.grace:
                abort(f"no progress for {self.timeout:g} s (engine.timeout): {self.find_culprits()}")
