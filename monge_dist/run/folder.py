"""The run folder: its files, its lock, and which recipes may go on in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse_recipe, public_values, read_toml, to_toml
from monge_dist.config.recipe import Recipe
from monge_dist.data.storage import PARTIAL_SUFFIX, Location
from monge_dist.training.checkpoints import Checkpoints

MAP_NAME = "map.safetensors"
_LOCK_NAME = ".lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise MongeError(f"a run folder must be a local or mounted path, not {path}")
        self.path = Path(path).expanduser().absolute()
        self.recipe_file = self.path / "recipe.toml"
        self.data_file = self.path / "data.json"
        self.map_file = self.path / MAP_NAME
        self.tensorboard = self.path / "tensorboard"

    def read_recipe(self) -> Recipe:
        if not self.recipe_file.is_file():
            raise MongeError(f"{self.path} is not a run folder: it has no {self.recipe_file.name}")
        return parse_recipe(read_toml(self.recipe_file))

    def checkpoints(self, recipe: Recipe) -> Checkpoints:
        return Checkpoints(Location.of(self.path / "checkpoints"), recipe.checkpoint.keep)

    def check_accepts(self, recipe: Recipe, fingerprint: str) -> None:
        """Refuse to touch a folder that holds anything but this run."""
        if self.path.is_file():
            raise MongeError(f"{self.path} is a file; --out must name a folder")
        if not self.recipe_file.exists():
            names = Location.of(self.path).sizes()
            if others := sorted(name for name in names if name != _LOCK_NAME and not name.endswith(PARTIAL_SUFFIX)):
                raise MongeError(f"{self.path} holds other files ({others[0]}); --out must be new, empty or a run")
            return
        saved = self.read_recipe()
        checkpoints = self.checkpoints(saved).newest_first()
        if not checkpoints:
            if self.map_file.exists():
                raise MongeError(
                    f"{self.path} holds a finished map and no checkpoint to go on from; choose another --out"
                )
            return  # nothing was learned, so nothing can be lost
        old, new = public_values(saved), public_values(recipe)
        # A run that is planned by the clock has used up its schedule, however many steps it is allowed.
        safe = tuple(key for key in recipe.SAFE_CHANGES if key != "train.steps" or not recipe.train.max_seconds)
        changed = [key for key in old | new if old.get(key) != new.get(key) and not key.startswith(safe)]
        if changed:
            listing = ", ".join(f"{key} ({old.get(key)} → {new.get(key)})" for key in changed)
            raise MongeError(
                f"{self.path} holds a run with another recipe: {listing}. Restore them, or choose another --out"
            )
        self.check_same_data(fingerprint)
        if recipe.train.steps < checkpoints[0][0]:
            raise MongeError(
                f"{self.path} is already at step {checkpoints[0][0]}, past train.steps={recipe.train.steps}"
            )

    def check_same_data(self, fingerprint: str) -> None:
        if json.loads(self.data_file.read_text())["fingerprint"] != fingerprint:
            raise MongeError(f"the data or the cost differ from those that the run in {self.path} was trained on")

    @contextmanager
    def claim(self, recipe: Recipe, fingerprint: str) -> Iterator[None]:
        """Hold the folder for one job. The system drops the lock when the process ends, however it ends."""
        self.check_accepts(recipe, fingerprint)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_NAME).acquire(blocking=False)
        except Timeout as error:
            raise MongeError(f"another job is training in {self.path}") from error
        with lock:
            Location.of(self.recipe_file).write(to_toml(recipe).encode())
            Location.of(self.data_file).write(json.dumps({"fingerprint": fingerprint}).encode())
            yield
