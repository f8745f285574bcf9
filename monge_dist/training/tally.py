"""The means that go into the training curves."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping


class Tally:
    """Since the last log line."""

    def __init__(self) -> None:
        self.started, self.waited, self.samples = time.perf_counter(), 0.0, 0
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, network: str, means: Mapping[str, float], rows: int) -> None:
        """One update."""
        self.samples += rows * (network == "map")
        for name, value in means.items():
            self.sums[f"{network}/{name}"] += value
            self.counts[f"{network}/{name}"] += 1

    def means(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        speed = {"speed/samples_per_second": self.samples / seconds, "speed/data_wait_share": self.waited / seconds}
        return {name: total / self.counts[name] for name, total in self.sums.items()} | speed
