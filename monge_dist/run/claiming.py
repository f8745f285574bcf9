"""Which recipes and data may go on in a run folder, and taking it for one job."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse_recipe, public_values, to_toml
from monge_dist.config.recipe import Recipe
from monge_dist.data.storage import Location
from monge_dist.run.folder import RunFolder

_OWNER_NAME = "run.json"  # beside checkpoints that are kept outside their run folder


@contextmanager
def claim(folder: RunFolder, recipe: Recipe, fingerprint: str) -> Iterator[None]:
    check_accepts(folder, recipe, fingerprint)
    with folder.locked():
        if folder.recipe_file.exists() and (changes := _changes(folder.read_recipe(), recipe)):
            print(f"changed since the last attempt: {', '.join(changes.values())}", file=sys.stderr)
        Location.of(folder.recipe_file).write(to_toml(recipe).encode())
        Location.of(folder.data_file).write(json.dumps({"fingerprint": fingerprint}).encode())
        if recipe.checkpoint.url:
            owner = {"folder": str(folder.path), "recipe": folder.read_tables(), "fingerprint": fingerprint}
            (Location.of(recipe.checkpoint.url) / _OWNER_NAME).write(json.dumps(owner).encode())
        yield


def check_accepts(folder: RunFolder, recipe: Recipe, fingerprint: str) -> None:
    """Refuse to touch a folder, or checkpoints elsewhere, that hold anything but this run."""
    folder.check_is_ours()
    checkpoints = folder.checkpoints(recipe.checkpoint.url)
    step = max((step for step, _ in checkpoints.newest_first()), default=0)
    if folder.recipe_file.exists():
        _check_goes_on(folder, recipe, fingerprint, step)
    if recipe.checkpoint.url:
        _check_owner(folder, checkpoints.folder, recipe, fingerprint, step)
    if recipe.train.steps < step:
        raise MongeError(f"{folder.path} is already at step {step}, past train.steps={recipe.train.steps}")


def recipe_so_far(folder: RunFolder, checkpoint_url: str | None) -> Recipe | None:
    """That of the run whose checkpoints this one would go on from, if there are any."""
    checkpoints = folder.checkpoints(checkpoint_url)
    if folder.path.is_file() or not checkpoints.newest_first():
        return None
    if checkpoint_url and (owner := checkpoints.folder / _OWNER_NAME).exists():
        return parse_recipe(json.loads(owner.read())["recipe"])
    return folder.read_recipe() if folder.recipe_file.exists() else None


def _check_goes_on(folder: RunFolder, recipe: Recipe, fingerprint: str, step: int) -> None:
    """Without a checkpoint nothing was learned, so nothing can be lost."""
    saved = folder.read_recipe()
    if step:
        _check_same_recipe(saved, recipe, str(folder.path))
        folder.check_same_data(fingerprint)
    elif (url := saved.checkpoint.url) != recipe.checkpoint.url and (before := folder.checkpoints(url)).newest_first():
        raise MongeError(f"the run's checkpoints are in {before.folder}; copy them, or restore checkpoint.url")
    elif folder.map_file.exists():
        raise MongeError(f"{folder.path} holds a finished map and no checkpoint to go on from; choose another --out")


def _check_owner(folder: RunFolder, checkpoints: Location, recipe: Recipe, fingerprint: str, step: int) -> None:
    if not (checkpoints / _OWNER_NAME).exists():
        if step and not folder.recipe_file.exists():
            raise MongeError(f"{checkpoints} holds another run's checkpoints; choose another checkpoint.url")
        return
    owner = json.loads((checkpoints / _OWNER_NAME).read())
    if owner["folder"] != str(folder.path) and RunFolder(owner["folder"]).is_live():
        raise MongeError(f"the job in {owner['folder']} is saving to {checkpoints}; choose another checkpoint.url")
    if step:
        _check_same_recipe(parse_recipe(owner["recipe"]), recipe, str(checkpoints))
        if owner["fingerprint"] != fingerprint:
            raise MongeError(f"{checkpoints} holds a run on other data; choose another checkpoint.url")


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
