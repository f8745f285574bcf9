"""The one training loop. It never asks which task, objective or engine it has."""

import time
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Task
from monge_dist.core.serialization import deserialize, serialize
from monge_dist.engines.engine import Engine
from monge_dist.training.checkpoints import Checkpoints
from monge_dist.training.ema import WeightAverage
from monge_dist.training.keeper import Keeper
from monge_dist.training.monitor import Monitor
from monge_dist.training.schedule import Clock, lr_factor
from monge_dist.training.tally import Tally

MOST_SKIPPED_IN_A_ROW = 10
MOST_RECOVERIES = 5
VERDICTS = 10  # in a run, evenly spaced
_VERDICTS_TO_FINISH = 12  # the last one, the error estimate and the report take about as long as so many


class Trainer:
    def __init__(self, task: Task, engine: Engine, recipe: Recipe, checkpoints: Checkpoints, monitor: Monitor) -> None:
        self.task, self.engine, self.recipe, self.checkpoints, self.monitor = task, engine, recipe, checkpoints, monitor
        self.world = engine.world
        self.average = WeightAverage(nn.ModuleDict(task.networks), recipe.train.ema)
        self.keeper, self.tally = Keeper(), Tally()
        self.step, self.progress, self.recoveries = 0, 0.0, 0
        self.last_good: dict[str, Any] = {}
        self.skipped_in_a_row: Counter[str] = Counter()

    def run(self, should_stop: Callable[[], bool], deadline: float | None = None) -> bool:
        """Train from the newest checkpoint on. Returns False if any rank's `should_stop` ended the run early."""
        self._resume()
        self.monitor.start(self.step)
        try:
            started = time.time()
            if not self.step:
                self._judge()
            if deadline is not None:
                deadline -= _VERDICTS_TO_FINISH * (time.time() - started)
            clock, stopping = Clock(self.recipe.train, deadline, self.progress), False
            self.progress = self.progress if deadline else clock.progress(self.step)
            self.tally = Tally()
            while self.progress < 1 and not stopping:
                self.run_round()
                stopping = self._after_round(clock, should_stop())
        finally:
            self.monitor.close()
        return self.progress >= 1

    def result(self) -> tuple[nn.ModuleDict, int]:
        """The averaged networks that the run keeps, and their step."""
        if not self.keeper.weights:
            return self.average.network, self.step
        kept = deepcopy(self.average.network)
        kept.load_state_dict(self.keeper.weights)
        return kept, self.keeper.step

    def run_round(self) -> None:
        factor = lr_factor(self.recipe.train, self.progress + 0.5 / self.recipe.train.steps) / 2**self.recoveries
        for phase in self.task.phases:
            for _ in range(phase.updates):
                started = time.perf_counter()
                pieces = phase.draw()
                self.tally.waited += time.perf_counter() - started
                sums, skipped = self.engine.update(phase, pieces, factor * phase.lr)
                if skipped:
                    self._count_skip(phase.network)
                else:
                    self.skipped_in_a_row[phase.network] = 0
                    self.tally.add(phase.network, sums, phase.rows)
        self.average.update(self.step)
        self.step += 1

    def _after_round(self, clock: Clock, asked_to_stop: bool) -> bool:
        before, log = self.progress, self.recipe.log
        stopping, self.progress = self.world.total(asked_to_stop, clock.progress(self.step) * self.world.is_main)
        finished = self.progress >= 1
        self.monitor.advance(self.progress)
        if finished or stopping or self.step % log.every == 0:
            tally, self.tally = self.tally, Tally()
            self.monitor.record(self.step, tally.means(self.world.sum))
        if self.task.score and self.world.is_main and (finished or self.step % log.score_every == 0):
            scores = self.task.score(self.average.network["map"])
            self.monitor.record(self.step, {f"held_out/{name}": value for name, value in scores.items()})
        if int(self.progress * VERDICTS) > int(before * VERDICTS):
            self._judge()
        if finished or stopping or self.step % self.recipe.checkpoint.every == 0:
            state = self.state_dict()  # every rank takes part in gathering it
            if self.world.is_main:
                self.checkpoints.save(self.step, serialize("checkpoint", state))
        return bool(stopping)

    def _count_skip(self, network: str) -> None:
        self.monitor.say(f"step {self.step + 1}: skipped an update of the {network}, whose gradient is not finite")
        self.skipped_in_a_row[network] += 1
        if self.skipped_in_a_row[network] >= MOST_SKIPPED_IN_A_ROW:
            self._recover(f"{MOST_SKIPPED_IN_A_ROW} updates of the {network} in a row had no finite gradient")

    def _judge(self) -> None:
        if self.task.judge is None:
            return
        verdict = self.task.judge(self.average.network) if self.world.is_main else None
        if fault := self.world.share(((verdict and verdict.fault) or "").encode()):
            self._recover(fault.decode())
            return
        self.last_good = deepcopy(self._learned_state())
        if verdict and verdict.error_terms:
            self.keeper.offer(self.average.network, verdict.error_terms, self.step)
            error = sum(float(term.mean()) for term in verdict.error_terms)
            self.monitor.record(self.step, {"held_out/gaps_minus_optimal_cost": error})

    def _recover(self, fault: str) -> None:
        """Go back to the last weights that were judged sound. The data and the schedule go on."""
        if not self.last_good or self.recoveries == MOST_RECOVERIES:
            raise MongeError(f"training diverged at step {self.step}: {fault}; lower map.lr and potential.lr")
        self.recoveries += 1
        self.skipped_in_a_row.clear()
        self._load_learned_state(deepcopy(self.last_good))
        self.monitor.say(f"step {self.step}: {fault}; went back to the last good state, at half the learning rate")

    def _learned_state(self) -> dict[str, Any]:
        return {"engine": self.engine.state_dict(), "average": self.average.network.state_dict()}

    def _load_learned_state(self, state: dict[str, Any]) -> None:
        self.engine.load_state_dict(state["engine"])
        self.average.network.load_state_dict(state["average"])

    def state_dict(self) -> dict[str, Any]:
        return self._learned_state() | {
            "step": self.step,
            "progress": self.progress,
            "recoveries": self.recoveries,
            "keeper": self.keeper.state_dict(),
            "streams": {name: stream.state_dict() for name, stream in self.task.streams.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_learned_state(state)
        self.step, self.progress, self.recoveries = state["step"], state["progress"], state["recoveries"]
        self.last_good = deepcopy(self._learned_state())
        self.keeper.load_state_dict(state["keeper"])
        for name, stream in self.task.streams.items():
            stream.load_state_dict(state["streams"][name])

    def _resume(self) -> None:
        if content := self.world.share(self.checkpoints.read_newest(self.monitor.say) if self.world.is_main else b""):
            self.load_state_dict(deserialize("checkpoint", content, str(self.checkpoints.folder)))
            self.monitor.say(f"resumed from step {self.step}")
