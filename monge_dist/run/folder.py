"""The run folder: its files and its lock. `status` uses it, so it imports little."""

import fcntl
import json
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import read_toml
from monge_dist.data.storage import Location
from monge_dist.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    from monge_dist.config.recipe import Recipe

MAP_NAME = "map.safetensors"
_BEFORE_TRAINING = re.compile(r"\.lock|slurm|job\.sbatch|shards-[0-9a-f]{8}|.*\.partial")
_LOCK_SECONDS = 2  # a killed job's processes take a moment to go, and `status` touches the lock too
_HEARTBEAT_SECONDS = 10


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise MongeError(f"a run folder must be a local or mounted path, not {path}; see checkpoint.url")
        self.path = Path(path).expanduser().absolute()
        self.recipe_file = self.path / "recipe.toml"
        self.data_file = self.path / "data.json"
        self.map_file = self.path / MAP_NAME
        self.progress_file = self.path / "progress.json"
        self.lock_file = self.path / ".lock"
        self.tensorboard = self.path / "tensorboard"
        self.slurm = self.path / "slurm"

    def read_tables(self) -> dict[str, Any]:
        """The saved recipe, unchecked."""
        if not self.recipe_file.is_file():
            cause = "has not started to train" if self.slurm.is_dir() else "is not a run folder"
            raise MongeError(f"{self.path} {cause}: it has no {self.recipe_file.name}")
        return read_toml(self.recipe_file)

    def read_recipe(self) -> "Recipe":
        from monge_dist.config.loading import parse_recipe

        return parse_recipe(self.read_tables())

    def read_progress(self) -> dict[str, Any]:
        return json.loads(self.progress_file.read_text()) if self.progress_file.is_file() else {}

    def checkpoints(self, url: str | None, keep: int = 1) -> Checkpoints:
        return Checkpoints(Location.of(url or self.path / "checkpoints"), keep)

    def check_is_ours(self) -> None:
        if self.path.is_file():
            raise MongeError(f"{self.path} is a file; --out must name a folder")
        names = [] if self.recipe_file.exists() else sorted(Location.of(self.path).sizes())
        if others := [name for name in names if not _BEFORE_TRAINING.fullmatch(name)]:
            raise MongeError(f"{self.path} holds other files ({others[0]}); --out must be new, empty or a run")

    def check_same_data(self, fingerprint: str) -> None:
        if json.loads(self.data_file.read_text())["fingerprint"] != fingerprint:
            raise MongeError(f"the data or the cost differ from those that the run in {self.path} was trained on")

    def is_live(self) -> bool:
        """Whether a job is training here now."""
        if not self.lock_file.exists():
            return False
        with self.lock_file.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH) or self._is_fresh_from_elsewhere()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when the process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock_file.open("a") as lock:
            is_ours = _within(_LOCK_SECONDS, lambda: _try_lock(lock, fcntl.LOCK_EX))
            if not (is_ours and _within(_HEARTBEAT_SECONDS + 1, lambda: not self._is_fresh_from_elsewhere())):
                raise MongeError(f"another job is training in {self.path}")
            yield

    def _is_fresh_from_elsewhere(self) -> bool:
        """For file systems whose locks do not span the nodes."""
        progress = self.read_progress()
        is_elsewhere = progress.get("state") == "running" and progress["host"] != socket.gethostname()
        return is_elsewhere and abs(time.time() - progress["time"]) < _HEARTBEAT_SECONDS


def _try_lock(file: IO[str], kind: int) -> bool:
    """True also where the file system has no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds
