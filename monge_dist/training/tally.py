"""The means that go into the training curves."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor


class Tally:
    """Sums since the last log line. They stay on the device until then."""

    def __init__(self) -> None:
        self.started, self.waited = time.perf_counter(), 0.0
        self.sums: dict[tuple[str, str], Tensor] = {}
        self.rows: Counter[str] = Counter()

    def add(self, network: str, sums: dict[str, Tensor], rows: int) -> None:
        self.rows[network] += rows
        for name, value in sums.items():
            self.sums[network, name] = value + self.sums.get((network, name), 0)

    def means(self, sum_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        totals = sum_ranks(torch.stack(list(self.sums.values()))).tolist() if self.sums else []
        seconds = time.perf_counter() - self.started
        means = {"/".join(key): total / self.rows[key[0]] for key, total in zip(self.sums, totals, strict=True)}
        speed = {"samples_per_second": self.rows["map"] / seconds, "data_wait_share": self.waited / seconds}
        return means | {f"speed/{name}": value for name, value in speed.items()}
