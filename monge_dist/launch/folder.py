"""The run folder: its files and its lock. `status` uses it, so it imports little."""

import fcntl
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import local_path, read_toml
from monge_dist.config.trust import needs_asking
from monge_dist.data.ownership import RECORDS_NAME, Ledger
from monge_dist.data.records import Damaged, parsing, read_record
from monge_dist.data.storage import Location, final_name
from monge_dist.launch import unrecorded
from monge_dist.launch.saved import Data, Outline, Progress
from monge_dist.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    from monge_dist.config.recipe import Recipe

MAP_NAME = "map.safetensors"
RECIPE_NAME = "recipe.toml"
TO_RESTORE_RECIPE = "put back a copy: the run's `train` command writes the same file into a new --out"
_TO_SKIP_DATA_CHECK = "if the data are as they were, remove it and go on"
_RUN = "run"  # the record that makes a folder a run's
_BEFORE_TRAINING = re.compile(r"\.lock|slurm|job\.sbatch|shards-[0-9a-f]{8}")  # `train` leaves these as they are
_LOCK_SECONDS = 2  # a killed job's processes take a moment to go, and `status` touches the lock too
_HEARTBEAT_SECONDS = 10


def read_outline(folder: Location) -> Outline | None:
    return read_record(folder / RECIPE_NAME, Outline, TO_RESTORE_RECIPE)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if "://" in (path := str(path).removeprefix("file://")):
            raise MongeError(f"a run folder must be a local or mounted path, not {path}; see checkpoint.url")
        self.path = Path(local_path(path))
        self.recipe_file = self.path / RECIPE_NAME
        self.data_file = self.path / "data.json"
        self.map_file = self.path / MAP_NAME
        self.init_file = self.path / "init.safetensors"
        self.progress_file = self.path / "progress.json"
        self.lock_file = self.path / ".lock"
        self.tensorboard = self.path / "tensorboard"
        self.slurm = self.path / "slurm"

    @property
    def location(self) -> Location:
        return Location.of(self.path)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.location, self._unrecorded_files)

    @property
    def identity(self) -> int | None:
        """A move within its file system keeps this, as another mount does. A copy has its own."""
        return self.path.stat().st_ino if os.path.exists(self.path) else None

    def read_outline(self) -> Outline:
        if not (outline := read_outline(self.location)):
            cause = "has not started to train" if self.slurm.is_dir() else "is not a run folder"
            raise MongeError(f"{self.path} {cause}: it has no {RECIPE_NAME}")
        return outline

    def read_tables(self) -> dict[str, Any]:
        """The saved recipe, with only its outline checked."""
        self.read_outline()
        return read_toml(self.recipe_file)

    def read_recipe(self) -> "Recipe":
        from monge_dist.config.loading import parse_recipe

        tables = self.read_tables()
        with parsing(self.location / RECIPE_NAME, TO_RESTORE_RECIPE):
            return parse_recipe(tables)

    def read_progress(self) -> Progress | None:
        """None also if it is damaged, as after a power cut: the next job writes it anew."""
        with suppress(Damaged):
            return read_record(Location.of(self.progress_file), Progress, "")
        return None

    def holds(self, place: Location) -> bool:
        """Whether a copy of this folder would have its own `place`, which a link to elsewhere does not give it."""
        return place.is_local and Path(os.path.realpath(place.path)).is_relative_to(os.path.realpath(self.path))

    def checkpoints(self, url: str | None, keep: int = 1) -> Checkpoints:
        """Of those outside the folder, a copy of it owns none, since the records carry the original's identity."""
        place = Location.of(url or self.path / "checkpoints")
        records = "checkpoints" if self.holds(place) else f"checkpoints-{self.identity}"
        return Checkpoints(Ledger(place, kept_in=self.location / RECORDS_NAME / records), keep)

    def saved_checkpoints(self) -> Checkpoints | None:
        """Where the saved recipe puts them, unless only the user can vouch for that URL."""
        url = self.read_outline().checkpoint.url
        return None if needs_asking(url) else self.checkpoints(url)

    def is_run(self) -> bool:
        return _RUN in self.ledger.recorded() or unrecorded.is_run(self.path)

    def check_is_ours(self) -> None:
        self.check_is_no_file()
        drafts = {name for name in self.location.sizes() if final_name(name) != name}
        others = {name for name in self.ledger.sort()[1] - drafts if not _BEFORE_TRAINING.fullmatch(name)}
        if self.is_run():
            # `rm RUN/*` leaves the records, and the user may have put a recipe of their own there since.
            is_emptied = self.recipe_file.exists() and not self.data_file.exists()
            others = {RECIPE_NAME} if is_emptied and not unrecorded.is_saved_recipe(self.recipe_file) else set()
        if others:
            raise MongeError(
                f"{self.path} holds other files ({min(others)}); --out must be a run, or a new or empty folder, "
                f"such as {self.path / 'run'}"
            )

    def claim(self, *names: str) -> None:
        """Before these are written in the folder."""
        self.ledger.claim(*names)
        self.ledger.record(_RUN)

    def write(self, files: Mapping[str, bytes]) -> None:
        self.claim(*files)
        self._put(files)

    def check_is_no_file(self) -> None:
        if self.path.is_file():
            raise MongeError(f"{self.path} is a file; --out must name a folder")

    def write_report(self, files: Mapping[str, bytes]) -> None:
        """The folder need not be a run's, and does not become one."""
        self.ledger.claim(*files)
        self._put(files)

    def _put(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self.location / name).write(content)

    def has_data(self, fingerprint: str) -> bool:
        data = read_record(Location.of(self.data_file), Data, _TO_SKIP_DATA_CHECK)
        if not (data or self.is_run()):
            raise MongeError(f"{self.path} is not a run folder: it has no {self.data_file.name}")
        return not data or data.fingerprint == fingerprint

    def check_same_data(self, fingerprint: str) -> None:
        if not self.has_data(fingerprint):
            raise MongeError(f"the data or the cost differ from those that the run in {self.path} was trained on")

    def _unrecorded_files(self) -> list[str]:
        return [] if _RUN in self.ledger.recorded() else unrecorded.files_of_run(self.path)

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
        if not (progress := self.read_progress()) or progress.state != "running":
            return False
        return progress.host != socket.gethostname() and abs(time.time() - progress.time) < _HEARTBEAT_SECONDS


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
