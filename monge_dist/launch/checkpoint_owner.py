"""Whose the checkpoints outside a run folder are. They outlive the folder, and a copy of it points to them too."""

import json
from contextlib import suppress

from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse_recipe
from monge_dist.config.recipe import Recipe
from monge_dist.data.records import parsing, read_record
from monge_dist.data.storage import Location
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.saved import Owner

OWNER_NAME = "run.json"
_ADVICE = "remove it if it was this run's, or else choose another checkpoint.url"


def read_owner(place: Location) -> Owner | None:
    return read_record(place / OWNER_NAME, Owner, _ADVICE)


def owners_recipe(owner: Owner, place: Location) -> Recipe:
    with parsing(place / OWNER_NAME, _ADVICE):
        return parse_recipe(owner.recipe)


def write_owner(place: Location, folder: RunFolder, fingerprint: str) -> None:
    owner = Owner(folder=str(folder.path), recipe=folder.read_tables(), fingerprint=fingerprint)
    (place / OWNER_NAME).write(json.dumps(owner.model_dump()).encode())


def other_user(place: Location, folder: RunFolder) -> RunFolder | None:
    """Another run folder that is still there, and keeps its checkpoints in `place`."""
    if folder.holds(place):
        return None
    owner = read_owner(place)
    candidates = [*([place.parent.path] if place.is_local else []), *([owner.folder] if owner else [])]
    for path in candidates:
        with suppress(MongeError, OSError, ValueError):  # it is lost, moved, or on another machine
            other = RunFolder(path)
            theirs = other.identity != folder.identity and other.is_run() and other.saved_checkpoints()
            if theirs and theirs.folder.identity == place.identity:
                return other
    return None
