"""The run folder: its files, its lock, and which recipes may go on in it."""

import fcntl
import json
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse_recipe, public_values, read_toml, to_toml
from monge_dist.config.recipe import Recipe
from monge_dist.data.storage import Location
from monge_dist.training.checkpoints import Checkpoints

MAP_NAME = "map.safetensors"
_OWNER_NAME = "run.json"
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

    def read_recipe(self) -> Recipe:
        if not self.recipe_file.is_file():
            cause = "has not started to train" if self.slurm.is_dir() else "is not a run folder"
            raise MongeError(f"{self.path} {cause}: it has no {self.recipe_file.name}")
        return parse_recipe(read_toml(self.recipe_file))

    def checkpoints(self, recipe: Recipe) -> Checkpoints:
        return Checkpoints(Location.of(recipe.checkpoint.url or self.path / "checkpoints"), recipe.checkpoint.keep)

    def check_accepts(self, recipe: Recipe, fingerprint: str) -> None:
        """Refuse to touch a folder, or checkpoints elsewhere, that hold anything but this run."""
        self.check_is_ours()
        checkpoints = self.checkpoints(recipe)
        step = max((step for step, _ in checkpoints.newest_first()), default=0)
        if self.recipe_file.exists():
            self._check_goes_on(recipe, fingerprint, step)
        if recipe.checkpoint.url:
            self._check_owner(checkpoints.folder, recipe, fingerprint, step)
        if recipe.train.steps < step:
            raise MongeError(f"{self.path} is already at step {step}, past train.steps={recipe.train.steps}")

    def check_is_ours(self) -> None:
        if self.path.is_file():
            raise MongeError(f"{self.path} is a file; --out must name a folder")
        names = [] if self.recipe_file.exists() else sorted(Location.of(self.path).sizes())
        if others := [name for name in names if not _BEFORE_TRAINING.fullmatch(name)]:
            raise MongeError(f"{self.path} holds other files ({others[0]}); --out must be new, empty or a run")

    def _check_goes_on(self, recipe: Recipe, fingerprint: str, step: int) -> None:
        """Without a checkpoint nothing was learned, so nothing can be lost."""
        saved = self.read_recipe()
        if step:
            _check_same_recipe(saved, recipe, str(self.path))
            self.check_same_data(fingerprint)
        elif saved.checkpoint.url != recipe.checkpoint.url and (before := self.checkpoints(saved)).newest_first():
            raise MongeError(f"the run's checkpoints are in {before.folder}; copy them, or restore checkpoint.url")
        elif self.map_file.exists():
            raise MongeError(f"{self.path} holds a finished map and no checkpoint to go on from; choose another --out")

    def _check_owner(self, checkpoints: Location, recipe: Recipe, fingerprint: str, step: int) -> None:
        if not (checkpoints / _OWNER_NAME).exists():
            if step and not self.recipe_file.exists():
                raise MongeError(f"{checkpoints} holds another run's checkpoints; choose another checkpoint.url")
            return
        owner = json.loads((checkpoints / _OWNER_NAME).read())
        if owner["folder"] != str(self.path) and RunFolder(owner["folder"]).is_live():
            raise MongeError(f"the job in {owner['folder']} is saving to {checkpoints}; choose another checkpoint.url")
        if step:
            _check_same_recipe(parse_recipe(owner["recipe"]), recipe, str(checkpoints))
            if owner["fingerprint"] != fingerprint:
                raise MongeError(f"{checkpoints} holds a run on other data; choose another checkpoint.url")

    def check_same_data(self, fingerprint: str) -> None:
        if json.loads(self.data_file.read_text())["fingerprint"] != fingerprint:
            raise MongeError(f"the data or the cost differ from those that the run in {self.path} was trained on")

    def read_progress(self) -> dict[str, Any]:
        return json.loads(self.progress_file.read_text()) if self.progress_file.is_file() else {}

    def is_live(self) -> bool:
        """Whether a job is training here now."""
        if not self.lock_file.exists():
            return False
        with self.lock_file.open() as file:
            return not _try_lock(file, fcntl.LOCK_SH) or self._is_fresh_from_elsewhere()

    def _is_fresh_from_elsewhere(self) -> bool:
        """For file systems whose locks do not span the nodes."""
        progress = self.read_progress()
        is_elsewhere = progress.get("state") == "running" and progress["host"] != socket.gethostname()
        return is_elsewhere and abs(time.time() - progress["time"]) < _HEARTBEAT_SECONDS

    @contextmanager
    def claim(self, recipe: Recipe, fingerprint: str) -> Iterator[None]:
        """Hold the folder for one job. The system drops the lock when the process ends, however it ends."""
        self.check_accepts(recipe, fingerprint)
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock_file.open("a") as lock:
            is_ours = _within(_LOCK_SECONDS, lambda: _try_lock(lock, fcntl.LOCK_EX))
            if not (is_ours and _within(_HEARTBEAT_SECONDS + 1, lambda: not self._is_fresh_from_elsewhere())):
                raise MongeError(f"another job is training in {self.path}")
            if self.recipe_file.exists() and (changes := _changes(self.read_recipe(), recipe)):
                print(f"changed since the last attempt: {', '.join(changes.values())}", file=sys.stderr)
            Location.of(self.recipe_file).write(to_toml(recipe).encode())
            Location.of(self.data_file).write(json.dumps({"fingerprint": fingerprint}).encode())
            if recipe.checkpoint.url:
                owner = {"folder": str(self.path), "recipe": read_toml(self.recipe_file), "fingerprint": fingerprint}
                (Location.of(recipe.checkpoint.url) / _OWNER_NAME).write(json.dumps(owner).encode())
            yield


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


def _changes(saved: Recipe, recipe: Recipe) -> dict[str, str]:
    old, new = public_values(saved), public_values(recipe)
    return {key: f"{key} ({old.get(key)} → {new.get(key)})" for key in old | new if old.get(key) != new.get(key)}


def _check_same_recipe(saved: Recipe, recipe: Recipe, where: str) -> None:
    # A run that is planned by the clock has used up its schedule, however many steps it is allowed.
    safe = tuple(key for key in recipe.SAFE_CHANGES if key != "train.steps" or not recipe.train.max_seconds)
    if listing := ", ".join(text for key, text in _changes(saved, recipe).items() if not _is_safe(key, safe)):
        raise MongeError(f"{where} holds a run with another recipe: {listing}. Restore them, or choose another --out")


def _is_safe(key: str, safe: tuple[str, ...]) -> bool:
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in safe)
