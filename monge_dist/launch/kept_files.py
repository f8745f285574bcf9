"""What `apply` never writes over, though the user names it: its input, the run's own files and its training data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import expand_builtin
from monge_dist.config.trust import is_plain
from monge_dist.data.shard_folder import holds_shards
from monge_dist.data.storage import Location, expand
from monge_dist.launch.checkpoint_owner import read_owner
from monge_dist.launch.folder import MAP_NAME, RunFolder, read_outline
from monge_dist.launch.saved import Outline
from monge_dist.training.checkpoints import is_checkpoint


def check_replaceable(map_file: Location, inputs: Sequence[str], outputs: Sequence[Location]) -> None:
    """`map_file` is the exported map or the checkpoint that is applied."""
    by_identity = {file.identity: file for file in outputs}
    is_local = all(file.is_local for file in outputs)
    runs = dict(_runs_around(map_file))
    kept = {"is being read": [map_file], "is the run's map": [folder / MAP_NAME for folder in runs]}
    if existing := [file for file in outputs if file.exists()]:  # only then is it worth listing the data
        kept["is being read"] += _files_in(inputs, is_local)
        kept["the run was trained on"] = _files_in([url for run in runs.values() for url in _data(run)], is_local)
        kept["is a checkpoint"] = [file for file in existing if is_checkpoint(file)]
    for cause, files in kept.items():
        if clash := next((by_identity[file.identity] for file in files if file.identity in by_identity), None):
            raise MongeError(f"--out would overwrite {clash}, which {cause}; choose another")


def run_folder_of(run: str) -> RunFolder:
    """`run` is that folder, or a map or a checkpoint of it."""
    if not (file := Location.of(run)).is_file():
        return RunFolder(run)
    if not (folder := next((folder for folder, _ in _runs_around(file) if folder.is_local), None)):
        raise MongeError(f"{file} is in no run folder, and `evaluate` needs the run's recipe; `apply` takes it alone")
    return RunFolder(folder.path)


def _runs_around(file: Location) -> Iterator[tuple[Location, Outline]]:
    """The folders and recipes of the run that this file is part of, as far as they can still be told."""
    real = Location.of(Path(file.path).resolve()) if file.is_local else file
    for folder in dict.fromkeys([file.parent, real.parent]):
        with suppress(MongeError, OSError, ValueError):
            if is_checkpoint(real) and (owner := read_owner(folder)):
                yield RunFolder(owner.folder).location, Outline.model_validate(owner.recipe)
        with suppress(MongeError, OSError):
            if outline := read_outline(run := folder.parent if is_checkpoint(real) else folder):
                yield run, outline


def _data(run: Outline) -> Iterator[str]:
    """A saved recipe spells every place in full, but for a table of weights or conditions."""
    values: dict[str, Any] = run.evaluate | run.decoder | run.data
    for key, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            url = expand_builtin(item) if isinstance(item, str) and key != "cache" else ""
            is_place = url.startswith("/") or "://" in url or key.endswith(("_weights", "_condition"))
            if url and is_place and is_plain(url):
                yield url


def _files_in(patterns: Sequence[str], only_local: bool) -> list[Location]:
    """A table beside shards is no part of their set."""
    files: list[Location] = []
    for pattern in patterns:
        if only_local and "://" in pattern and "file://" not in pattern:
            continue
        with suppress(MongeError, OSError, ValueError):  # data that are gone cannot be overwritten
            for place in expand([pattern]):
                if place.is_file():
                    files.append(place)
                elif not holds_shards(place, place.sizes()):
                    files += place.files_below()
    return files
