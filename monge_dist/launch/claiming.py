"""Which recipes and data may go on in a run folder, and taking it for one job."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import public_values, to_toml
from monge_dist.config.recipe import Recipe
from monge_dist.launch.checkpoint_owner import OWNER_NAME, other_user, owners_recipe, read_owner, write_owner
from monge_dist.launch.folder import MAP_NAME, RECIPE_NAME, TO_RESTORE_RECIPE, RunFolder
from monge_dist.training.checkpoints import Checkpoints

_RECORDS_CHECKPOINTS = "checkpoints"  # a record: from then on, each checkpoint has had its own


@contextmanager
def claim(folder: RunFolder, recipe: Recipe, fingerprint: str) -> Iterator[None]:
    check_accepts(folder, recipe, fingerprint)
    with folder.locked():
        check_accepts(folder, recipe, fingerprint)  # another job may have come and gone
        if folder.recipe_file.exists() and (changes := _changes(folder.read_recipe(), recipe)):
            print(f"changed since the last attempt: {', '.join(changes.values())}", file=sys.stderr)
        checkpoints = folder.checkpoints(recipe.checkpoint.url)
        _record_earlier(checkpoints, folder)
        data = json.dumps({"fingerprint": fingerprint}).encode()
        files = {RECIPE_NAME: to_toml(recipe).encode(), folder.data_file.name: data}
        if recipe.train.init and not (folder.init_file.exists() and checkpoints.newest_first()):
            from monge_dist.launch.map_files import read_map

            # A copy, since a resume must find the same map, wherever the original has gone.
            files[folder.init_file.name] = read_map(recipe.train.init).content()
        names = [*files, MAP_NAME, folder.progress_file.name]
        folder.claim(*names)
        folder.ledger.remove_drafts(*names)
        folder.write(files)
        place = checkpoints.folder
        only_reads = checkpoints.newest_first() and other_user(place, folder)
        if (recipe.checkpoint.url or not folder.holds(place)) and not only_reads:
            write_owner(place, folder, fingerprint)
            checkpoints.ledger.remove_drafts(OWNER_NAME)
        if inherited := ", ".join(checkpoints.of_others()):
            print(f"note: not saved from this folder, so never pruned: {inherited} in {place}", file=sys.stderr)
        yield


def check_accepts(folder: RunFolder, recipe: Recipe, fingerprint: str) -> None:
    """Refuse to touch a folder, or checkpoints elsewhere, that hold anything but this run."""
    folder.check_is_ours()
    checkpoints = folder.checkpoints(recipe.checkpoint.url)
    if checkpoints.folder.is_file():
        raise MongeError(f"{checkpoints.folder} is a file; checkpoint.url must name a folder")
    step = max((step for step, _ in checkpoints.newest_first()), default=0)
    if folder.recipe_file.exists():
        _check_goes_on(folder, recipe, fingerprint, step)
    elif folder.map_file.exists() or (step and folder.holds(checkpoints.folder)):
        raise MongeError(f"the run in {folder.path} has lost its {RECIPE_NAME}; {TO_RESTORE_RECIPE}")
    if recipe.checkpoint.url or not folder.holds(checkpoints.folder):
        _check_owner(folder, checkpoints, recipe, fingerprint, step)
    if recipe.train.steps < step:
        raise MongeError(f"{folder.path} is already at step {step}, past train.steps={recipe.train.steps}")


def recipe_so_far(folder: RunFolder, checkpoint_url: str | None) -> Recipe | None:
    """That of the run whose checkpoints this one would go on from, if there are any."""
    checkpoints = folder.checkpoints(checkpoint_url)
    if folder.path.is_file() or not checkpoints.newest_first():
        return None
    if checkpoint_url and (owner := read_owner(checkpoints.folder)):
        return owners_recipe(owner, checkpoints.folder)
    return folder.read_recipe() if folder.recipe_file.exists() else None


def _record_earlier(checkpoints: Checkpoints, folder: RunFolder) -> None:
    """Version 0.2.0 and earlier recorded none. Theirs are this folder's if it holds them, or if run.json names it."""
    if _RECORDS_CHECKPOINTS in folder.ledger.recorded():
        return
    place = checkpoints.folder
    if folder.recipe_file.exists() and (
        folder.holds(place) or ((owner := read_owner(place)) and RunFolder(owner.folder).identity == folder.identity)
    ):
        checkpoints.ledger.record(*checkpoints.of_others())
    folder.ledger.record(_RECORDS_CHECKPOINTS)


def _check_goes_on(folder: RunFolder, recipe: Recipe, fingerprint: str, step: int) -> None:
    """Without a checkpoint nothing was learned, so nothing can be lost."""
    saved = folder.read_recipe()
    if step:
        _check_same_recipe(saved, recipe, str(folder.path), "--out")
        folder.check_same_data(fingerprint)
    elif (before := folder.saved_checkpoints()) and before.newest_first():
        now = folder.checkpoints(recipe.checkpoint.url).folder
        raise MongeError(f"the run's checkpoints are in {before.folder}; copy them to {now}, or restore checkpoint.url")
    elif folder.map_file.exists() and not _needed_no_checkpoint(folder, saved, recipe, fingerprint):
        raise MongeError(f"{folder.path} holds a finished map and no checkpoint to go on from; choose another --out")


def _needed_no_checkpoint(folder: RunFolder, saved: Recipe, recipe: Recipe, fingerprint: str) -> bool:
    """A closed form is found again by the same command."""
    from monge_dist.launch.map_files import read_map

    if not read_map(folder.map_file).description.closed_form:
        return False
    _check_same_recipe(saved, recipe, str(folder.path), "--out")
    folder.check_same_data(fingerprint)
    return True


def _check_owner(folder: RunFolder, checkpoints: Checkpoints, recipe: Recipe, fingerprint: str, step: int) -> None:
    place = checkpoints.folder
    if (other := other_user(place, folder)) and other.is_live():
        raise MongeError(f"the job in {other.path} is saving to {place}; choose another checkpoint.url")
    owner = read_owner(place)
    if step and owner:
        _check_same_recipe(owners_recipe(owner, place), recipe, str(place), "checkpoint.url")
        if owner.fingerprint != fingerprint:
            raise MongeError(f"{place} holds a run on other data; choose another checkpoint.url")
    elif step and not folder.recipe_file.exists():
        raise MongeError(f"{place} holds another run's checkpoints; choose another checkpoint.url")
    if other and 0 < step < recipe.train.steps:  # at its last step a run only reads them
        raise MongeError(
            f"the checkpoints in {place} belong to the run in {other.path}. Go on there; or, to go on here, "
            "copy them to a new folder and add checkpoint.url=THAT_FOLDER"
        )


def _changes(saved: Recipe, recipe: Recipe) -> dict[str, str]:
    old, new = public_values(saved), public_values(recipe)
    return {key: f"{key} ({old.get(key)} → {new.get(key)})" for key in old | new if old.get(key) != new.get(key)}


def _check_same_recipe(saved: Recipe, recipe: Recipe, where: str, option: str) -> None:
    # A run that is planned by the clock has used up its schedule, however many steps it is allowed.
    safe = tuple(key for key in recipe.SAFE_CHANGES if key != "train.steps" or not recipe.train.max_seconds)
    if listing := ", ".join(text for key, text in _changes(saved, recipe).items() if not _is_safe(key, safe)):
        raise MongeError(
            f"{where} holds a run with another recipe: {listing}. Restore them, or choose another {option}"
        )


def _is_safe(key: str, safe: tuple[str, ...]) -> bool:
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in safe)
