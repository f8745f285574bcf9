"""What a run shows while it trains: a progress bar or log lines, curves, and a file for `status`."""

import json
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from monge_dist.data.storage import Location
from monge_dist.training.trackers import Trackers

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_NOTES = 2
_SPEED = "speed/samples_per_second"
_SHOWN = ("map/cost", "held_out/cosine", "held_out/energy", "held_out/hole_psnr", "data/skipped_shards", _SPEED)
_LOGGED = ("map/lr", "potential/lr", "map/gradient_norm", "potential/gradient_norm")  # too many for the bar


class _Bar(tqdm):
    pass


_Bar.set_lock(threading.RLock())  # tqdm's own is a semaphore, which a killed rank leaks with a warning


class Monitor:
    """Shows nothing. Every rank but the main one has this one."""

    def start(self, step: int, progress: float) -> None: ...

    def advance(self, step: int, progress: float) -> None: ...

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers, or pictures."""

    def note(self, **facts: object) -> None:
        """For `status`."""

    def say(self, message: str) -> None: ...

    def close(self) -> None: ...


class RunMonitor(Monitor):
    """A full disk or a closed pipe ends the showing, and not the run.

    Without a `progress_file`, it shows only a passing bar, and warnings.
    """

    def __init__(self, trackers: Trackers, progress_file: Path | None) -> None:
        self.trackers, self.progress_file = trackers, progress_file and Location.of(progress_file)
        self.shown: dict[str, str] = {}
        self.facts: dict[str, Any] = {}

    def start(self, step: int, progress: float) -> None:
        self.trackers.start(step, self.say)
        self.bar = _Bar(
            total=1,
            initial=progress,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            dynamic_ncols=True,
            disable=False if "ipykernel" in sys.modules else None,  # a notebook is no terminal
            leave=bool(self.progress_file),
        )
        self.started = self.last_line = time.monotonic()
        self.first_progress = self.progress = progress
        self.note(state="running", step=step)

    def advance(self, step: int, progress: float) -> None:
        self.progress, now = progress, time.monotonic()
        with suppress(OSError):
            self.bar.update(progress - self.bar.n)
        left = (now - self.started) * (1 - progress) / max(progress - self.first_progress, 1e-12)
        self.facts |= {"step": step, "seconds_left": left}
        if now - self.last_note > _SECONDS_BETWEEN_NOTES:
            self.note()

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        if _SPEED in values:
            self.facts["samples_per_second"] = values[_SPEED]
            values = {**values, "speed/seconds_left": self.facts["seconds_left"]}
        self.trackers.record(step, values)
        self.shown |= {name: f"{values[name]:.5g}" for name in _SHOWN + _LOGGED if name in values}
        shown = {name.partition("/")[2]: self.shown[name] for name in _SHOWN if name in self.shown}
        self.bar.set_description(f"step {step}", refresh=False)
        self.bar.set_postfix(shown, refresh=False)
        if self.bar.disable and _SPEED in values and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self.last_line, left = time.monotonic(), timedelta(seconds=round(self.facts["seconds_left"]))
            shown |= {name: self.shown[name] for name in _LOGGED if name in self.shown}
            self.say(f"step {step} ({self.progress:.0%}, {left} left) " + " ".join(map("=".join, shown.items())))

    def note(self, **facts: object) -> None:
        self.facts |= facts
        self.last_note = time.monotonic()
        if not self.progress_file:
            return
        with suppress(OSError), self.progress_file.writing(syncs=False) as file:  # it is not worth a run
            file.write(json.dumps(self.facts | {"time": time.time(), "host": socket.gethostname()}).encode())

    def say(self, message: str) -> None:
        with suppress(OSError):
            if self.progress_file or message.startswith("warning"):
                _Bar.write(message, sys.stdout if self.progress_file else sys.stderr)
                sys.stdout.flush()

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
        self.trackers.close()
