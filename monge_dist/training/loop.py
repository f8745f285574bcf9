"""The one training loop. It never asks which task, solver or engine it has."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.recipe import Recipe
from monge_dist.core.damage import DamagedShard
from monge_dist.core.hardware import on_device
from monge_dist.core.protocols import Phase, Piece, Task
from monge_dist.core.serialization import deserialize, host_copy, serialize, snapshot
from monge_dist.engines.engine import Engine
from monge_dist.training.best_weights import BestWeights
from monge_dist.training.checkpoints import Checkpoints
from monge_dist.training.ema import WeightAverage
from monge_dist.training.feed import Feed
from monge_dist.training.monitor import Monitor
from monge_dist.training.schedule import Clock, lr_factor
from monge_dist.training.scoring import Scoring
from monge_dist.training.tally import Tally

MOST_SKIPPED_IN_A_ROW = 10
MOST_SKIPPED_SHARE = 0.1  # of all updates, beyond the first hundred skips
MOST_RECOVERIES = 5
_SECONDS_TO_COMPILE = 1800
VALIDATIONS = 10  # in a run, evenly spaced
_LEAST_TRAINING_SHARE = 1 / 3  # of a time limit, however long the work before and after takes
_MOST_VALIDATING_SHARE = 0.25  # of the training time under a limit; beyond it, validations are left out
_VALIDATIONS_TO_FINISH = 16  # the last one, the error estimate and the report take about as long as so many


class _Diverged(MongeError):
    pass


class Trainer:
    """Without `checkpoints` it saves nothing. `label` goes into every checkpoint."""

    def __init__(
        self,
        task: Task,
        engine: Engine,
        recipe: Recipe,
        checkpoints: Checkpoints | None = None,
        monitor: Monitor | None = None,
        label: dict[str, Any] | None = None,
    ) -> None:
        self.task, self.engine, self.recipe, self.world = task, engine, recipe, engine.world
        self.checkpoints, self.monitor, self.label = checkpoints, monitor or Monitor(), label or {}
        self.average = WeightAverage(nn.ModuleDict(task.networks), recipe.train.ema)
        self.best_weights, self.tally, self.scoring = BestWeights(), Tally(), Scoring(self.monitor)
        is_on_cpu, wish = self.world.device.type == "cpu", recipe.engine.compile
        self.compiles = task.is_static and (not is_on_cpu if wish == "auto" else wish)
        # On a CPU's plain path, a further thread would only take turns with the arithmetic.
        self.feed = Feed(task.phases, task.streams, self.world.device, works_ahead=self.compiles or not is_on_cpu)
        self.step, self.progress, self.recoveries, self.skipped = 0, 0.0, 0, 0
        self.last_good: dict[str, Any] = {}  # its step; on the main rank's host, the state too
        self.skipped_in_a_row: Counter[str] = Counter()
        self.best_step: int | None = None  # of the saved checkpoints
        self.best_error, self.seconds_validating = math.inf, 0.0
        self.reported_shards: set[str] = set()
        self.gave_up: str | None = None  # why, if the run ended early in favour of another candidate

    def run(self, should_stop: Callable[[], bool] = lambda: False, deadline: float | None = None) -> bool:
        """Train from the newest checkpoint on. Returns False if any rank's `should_stop` ended the run early."""
        self.speed_up()
        self._resume()
        self.monitor.start(self.step, self.progress if deadline else self.step / self.recipe.train.steps)
        self.monitor.note(best_step=self.best_step)
        try:
            started = time.time()
            if not self.step:
                self._validate(offer=True)
            if deadline is not None:
                deadline -= _VALIDATIONS_TO_FINISH * (time.time() - started)
                deadline = max(deadline, time.time() + _LEAST_TRAINING_SHARE * (self.recipe.train.max_seconds or 0))
                deadline -= self.progress * (deadline - time.time())  # earlier attempts have had their share
            clock, stopping = Clock(self.recipe.train, deadline, self.progress), False
            self.progress = self.progress if deadline else clock.progress(self.step)
            self.progress, self.tally = 1 if self.gave_up else self.progress, Tally()
            started, self.seconds_validating = time.time(), 0
            while self.progress < 1 and not stopping:
                before, progress = self.progress, clock.progress(self.step + 1) * self.world.is_main
                lags = bool(deadline) and self.seconds_validating > _MOST_VALIDATING_SHARE * (time.time() - started)
                wishes = should_stop(), progress, self._new_damage(), lags
                asked, self.progress, damaged, lagging = self.run_round(*wishes)
                stopping = bool(asked)
                if damaged:
                    self._count_damage()
                self._after_round(before, stopping, not lagging)
        except _Diverged as error:
            if not self.task.is_hopeless:
                raise
            self.gave_up, self.progress = str(error), 1
        finally:
            if self.checkpoints:
                self.checkpoints.finish_saving()
            self.monitor.close()
        return self.progress >= 1

    def result(self) -> tuple[nn.ModuleDict, int]:
        """The averaged networks that the run keeps, and their step."""
        if not self.best_weights.weights:
            return self.average.network, self.step
        kept = deepcopy(self.average.network)
        kept.load_state_dict(self.best_weights.weights)
        return kept, self.best_weights.step

    def speed_up(self) -> None:
        """On the run's first batches even if it resumes, since their shapes guide the compiler, and so the rounding."""
        if not self.compiles:
            return
        self.monitor.say("compiling the updates, which can take some minutes")
        start = self.feed.state_dict()
        samples: dict[Phase, list[Piece]] = defaultdict(list)
        for phase, pieces in (*self.feed.next_round(), *self.feed.next_round()):
            samples[phase] += pieces
        self.feed.load_state_dict(start)
        with self.world.watchdog.allowing(_SECONDS_TO_COMPILE) if self.world.watchdog else nullcontext():
            self.engine.speed_up(samples, self.monitor.say)

    def run_round(self, *counts: float) -> list[float]:
        """Returns the sums of `counts` over the ranks. They travel with the losses: the host waits only once."""
        factor = lr_factor(self.recipe.train, self.progress + 0.5 / self.recipe.train.steps) / 2**self.recoveries
        started = time.perf_counter()
        batches = self.feed.next_round()
        self.tally.waited += time.perf_counter() - started
        updates = [(phase, *self.engine.update(phase, pieces, factor * phase.lr)) for phase, pieces in batches]
        self.average.update(self.step)
        outcomes = torch.stack([value for _, *groups in updates for group in groups for value in group.values()])
        packed = torch.cat([outcomes.double(), on_device(np.array(counts, np.float64), self.world.device)])
        totals = iter(self.world.sum(packed).tolist())
        for phase, sums, findings in updates:
            means = {name: next(totals) / phase.rows for name in sums}
            found = {name: next(totals) / self.world.size for name in findings}
            if found.pop("is_fault"):
                self._count_skip(phase.network)
            elif math.isfinite(found["gradient_norm"]):
                self.skipped_in_a_row[phase.network] = 0
                self.tally.add(phase.network, means | found | {"lr": factor * phase.lr}, phase.rows)
        self.step += 1
        return list(totals)

    def _after_round(self, before: float, stopping: bool, may_validate: bool) -> None:
        finished, log = self.progress >= 1, self.recipe.log
        self.monitor.advance(self.step, self.progress)
        if finished or stopping or self.step % log.every == 0:
            tally, self.tally = self.tally, Tally()
            damage = {"data/skipped_shards": len(self.reported_shards)} if self.task.skip_budget.allowed else {}
            self.monitor.record(self.step, tally.means() | damage)
        # Scores can be slow, and a job that is told to stop has little time.
        if self.world.is_main and not stopping and (finished or self.step % log.score_every == 0):
            self.scoring.record(self.task.scores, self.average.network["map"], self.step)
        is_validation_due = (may_validate or finished) and int(self.progress * VALIDATIONS) > int(before * VALIDATIONS)
        is_save_due = finished or self.step % self.recipe.checkpoint.every == 0
        # A save that was only asked for is not validated: that would make the run depend on when it was stopped.
        started = time.time()
        error = self._validate(offer=is_validation_due) if is_validation_due or is_save_due else math.inf
        self.seconds_validating += time.time() - started
        if self.gave_up:
            self.progress, is_save_due = 1, True
        if self.checkpoints:
            self.checkpoints.finish_saving(wait=False)
            if is_save_due or stopping:
                self._save(self.checkpoints, error if is_save_due else math.inf)

    def _save(self, checkpoints: Checkpoints, error: float) -> None:
        if error < self.best_error:
            self.best_step, self.best_error = self.step, error
            self.monitor.note(best_step=self.step)
        state = self.state_dict()  # every rank takes part in gathering it
        if self.world.is_main:
            checkpoints.save(self.step, snapshot("checkpoint", state | self.label), self.best_step)

    def _count_skip(self, network: str) -> None:
        self.monitor.say(f"step {self.step + 1}: skipped an update of the {network}, whose gradient is not finite")
        self.skipped += 1
        self.skipped_in_a_row[network] += 1
        if self.skipped > 100 + MOST_SKIPPED_SHARE * self.step * sum(phase.updates for phase in self.task.phases):
            raise _Diverged(f"{self.skipped} updates up to step {self.step} had no finite gradient; check the cost")
        if self.skipped_in_a_row[network] >= MOST_SKIPPED_IN_A_ROW:
            self._recover(f"{MOST_SKIPPED_IN_A_ROW} updates of the {network} in a row had no finite gradient")

    def _new_damage(self) -> int:
        return len(dict(self.task.skip_budget.skipped).keys() - self.reported_shards)

    def _count_damage(self) -> None:
        """Each rank meets its own damaged shards, and the budget is the job's."""
        budget = self.task.skip_budget
        for content in self.world.gather(json.dumps(dict(budget.skipped)).encode()):
            for shard, fault in json.loads(content).items():
                budget.spend(damage := DamagedShard(shard, fault))
                if shard not in self.reported_shards:
                    self.reported_shards.add(shard)
                    self.monitor.say(f"skipped {len(self.reported_shards)} of {budget.allowed} allowed: {damage}")

    def _validate(self, offer: bool) -> float:
        """Returns the error, on the main rank. With `offer`, these may become the weights that the run keeps."""
        validation = self.task.validate(self.average.network) if self.task.validate and self.world.is_main else None
        if fault := self.world.share(((validation and validation.fault) or "").encode()):
            self._recover(fault.decode())
            return math.inf
        self._remember(self._learned_state(), self.step)
        is_better = validation and offer and self.best_weights.offer(self.average.network, validation, self.step)
        if offer and self.task.is_hopeless and self.recipe.train.patience <= self.progress < 1:
            is_hopeless = validation and not is_better and self.task.is_hopeless(self.result()[0])
            if self.world.share(b"1" * bool(is_hopeless)):
                self.gave_up = f"the network was stopped at step {self.step}, since it was not catching up"
        if validation is None:
            return math.inf
        self.monitor.record(self.step, {"held_out/unpaired_error": validation.error})
        return validation.error if validation.is_trusted else math.inf

    def _recover(self, fault: str) -> None:
        """Go back to the last weights that passed validation. The data and the schedule go on."""
        if not self.last_good or self.recoveries == MOST_RECOVERIES:
            raise _Diverged(f"training diverged at step {self.step}: {fault}; lower map.lr and potential.lr")
        self.recoveries += 1
        self.skipped_in_a_row.clear()
        content = self.world.share(serialize("state", self.last_good) if self.world.is_main else b"")
        self._load_learned_state(deserialize("state", content, "the last good state"))
        self.monitor.say(f"step {self.step}: {fault}; went back to the last good state, at half the learning rate")

    def _remember(self, state: dict[str, Any], step: int) -> None:
        self.last_good = (host_copy(state) if self.world.is_main else {}) | {"step": step}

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
            "gave_up": self.gave_up,
            "skipped": [self.skipped, dict(self.skipped_in_a_row)],
            "skipped_shards": dict(self.task.skip_budget.skipped),
            "best": [self.best_step, self.best_error],
            "last_good": None if self.last_good.get("step") == self.step else self.last_good,
            "keeper": self.best_weights.state_dict(),
            "streams": self.feed.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_learned_state(state)
        self.step, self.progress, self.recoveries = state["step"], state["progress"], state["recoveries"]
        self.gave_up = state.get("gave_up") if self.recipe.train.patience < 1 and self.task.is_hopeless else None
        self.skipped, in_a_row = state["skipped"]
        self.skipped_in_a_row = Counter(in_a_row)
        self.best_step, self.best_error = state["best"]
        if self.task.skip_budget.allowed:
            self.task.skip_budget.skipped |= state["skipped_shards"]
        last_good = state["last_good"] or {name: state[name] for name in ("engine", "average", "step")}
        self._remember(last_good, last_good["step"])
        self.best_weights.load_state_dict(state["keeper"])
        for note in self.feed.load_state_dict(state["streams"]):
            self.monitor.say(note)

    def _resume(self) -> None:
        if self.checkpoints is None:
            return
        if content := self.world.share(self.checkpoints.read_newest(self.monitor.say) if self.world.is_main else b""):
            try:
                self.load_state_dict(deserialize("checkpoint", content, str(self.checkpoints.folder)))
            except RuntimeError as error:  # a user's network can change while its name stays
                raise MongeError(f"the networks do not fit {self.checkpoints.folder}: {describe(error)}") from error
            self.monitor.say(f"resumed from step {self.step}")
