"""The one training loop. It never asks which task, objective or engine it has."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Task
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.engines.engine import Engine
from monge_dist.training.checkpoints import Checkpoints
from monge_dist.training.ema import WeightAverage
from monge_dist.training.monitor import Monitor
from monge_dist.training.schedule import lr_factor

MOST_SKIPPED_IN_A_ROW = 10


class Trainer:
    def __init__(self, task: Task, engine: Engine, recipe: Recipe, checkpoints: Checkpoints, monitor: Monitor) -> None:
        self.task, self.engine, self.recipe, self.checkpoints, self.monitor = task, engine, recipe, checkpoints, monitor
        self.world = engine.world
        self.average = WeightAverage(task.networks["map"], recipe.train.ema)
        self.step = 0
        self.skipped_in_a_row: Counter[str] = Counter()
        self.tally = Tally()

    def run(self, should_stop: Callable[[], bool]) -> bool:
        """Train from the newest checkpoint on. Returns False if any rank's `should_stop` ended the run early."""
        self._resume()
        steps, log = self.recipe.train.steps, self.recipe.log
        self.monitor.start(self.step, steps)
        self.tally = Tally()
        try:
            while self.step < steps:
                self.run_round()
                self.monitor.advance(self.step)
                stopping = bool(self.world.sum(torch.tensor(int(should_stop()), device=self.world.device)))
                ending = stopping or self.step == steps
                if ending or self.step % log.every == 0:
                    self._log()
                if self.world.is_main and (self.step == steps or self.step % log.score_every == 0):
                    self._score()
                if ending or self.step % self.recipe.checkpoint.every == 0:
                    self._save()
                if ending:
                    break
        finally:
            self.monitor.close()
        return self.step >= steps

    def run_round(self) -> None:
        factor = lr_factor(self.recipe.train, (self.step + 0.5) / self.recipe.train.steps)
        for phase in self.task.phases:
            for _ in range(phase.updates):
                started = time.perf_counter()
                pieces = phase.draw()
                self.tally.waited += time.perf_counter() - started
                sums, skipped = self.engine.update(phase, pieces, factor * getattr(self.recipe, phase.network).lr)
                self._count_skip(phase.network, skipped)
                if not skipped:
                    self.tally.add(phase.network, sums, phase.rows)
        self.average.update(self.step)
        self.step += 1

    def _count_skip(self, network: str, skipped: bool) -> None:
        self.skipped_in_a_row[network] = self.skipped_in_a_row[network] + 1 if skipped else 0
        if skipped:
            self.monitor.say(f"step {self.step + 1}: skipped an update of the {network}, whose gradient is not finite")
        if self.skipped_in_a_row[network] >= MOST_SKIPPED_IN_A_ROW:
            raise MongeError(
                f"training diverged at step {self.step + 1}: {MOST_SKIPPED_IN_A_ROW} updates of the {network} in a row "
                "had no finite gradient; lower map.lr and potential.lr"
            )

    def _log(self) -> None:
        tally, self.tally = self.tally, Tally()
        self.monitor.record(self.step, tally.means(self.world.sum))

    def _score(self) -> None:
        scores = self.task.score(self.average.network)
        self.monitor.record(self.step, {f"held_out/{name}": value for name, value in scores.items()})

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "engine": self.engine.state_dict(),
            "average": self.average.network.state_dict(),
            "streams": {name: stream.state_dict() for name, stream in self.task.streams.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.engine.load_state_dict(state["engine"])
        self.average.network.load_state_dict(state["average"])
        for name, stream in self.task.streams.items():
            stream.load_state_dict(state["streams"][name])

    def _save(self) -> None:
        state = self.state_dict()
        if self.world.is_main:
            self.checkpoints.save(self.step, serialize("checkpoint", state))

    def _resume(self) -> None:
        if content := self.world.share(self.checkpoints.read_newest(self.monitor.say) if self.world.is_main else b""):
            self.load_state_dict(deserialize("checkpoint", content, str(self.checkpoints.folder)))
            self.monitor.say(f"resumed from step {self.step}")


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
