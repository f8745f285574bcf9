"""What a run shows while it trains: a progress bar or log lines, and TensorBoard curves."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_SHOWN = ("map/cost", "held_out/cosine", "held_out/energy", "speed/samples_per_second")


class Monitor:
    """Shows nothing. Every rank but the main one has this one."""

    def start(self, step: int) -> None: ...

    def advance(self, progress: float) -> None: ...

    def record(self, step: int, values: dict[str, float]) -> None: ...

    def say(self, message: str) -> None: ...

    def close(self) -> None: ...


class RunMonitor(Monitor):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shown: dict[str, str] = {}
        self.last_line, self.progress = time.monotonic(), 0.0

    def start(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Points past the checkpoint belong to an attempt that was lost.
        self.writer = SummaryWriter(str(self.folder), purge_step=step + 1, flush_secs=10)
        self.bar = tqdm(
            total=1, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}", dynamic_ncols=True, disable=None
        )

    def advance(self, progress: float) -> None:
        self.progress = progress
        self.bar.update(progress - self.bar.n)

    def record(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.shown |= {name.partition("/")[2]: f"{values[name]:.5g}" for name in _SHOWN if name in values}
        self.bar.set_description(f"step {step}", refresh=False)
        self.bar.set_postfix(self.shown, refresh=False)
        if self.bar.disable and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            self.say(
                f"step {step} ({self.progress:.0%}) " + " ".join(f"{name}={text}" for name, text in self.shown.items())
            )

    def say(self, message: str) -> None:
        tqdm.write(message)
        sys.stdout.flush()

    def close(self) -> None:
        self.bar.close()
        self.writer.close()
