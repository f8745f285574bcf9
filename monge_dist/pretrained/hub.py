"""The Hugging Face hub, and doing without it on a machine that has no network."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ANSWER_SECONDS = 4
_answered: set[str] = set()


def reach_hub() -> bool:
    """If it does not answer, this process and its children use the cache alone.

    Left to themselves, the libraries would wait for every file's time-out, and for a missing file several times.
    """
    from huggingface_hub import constants, get_session

    if not constants.HF_HUB_OFFLINE and constants.ENDPOINT not in _answered:
        try:
            get_session().head(constants.ENDPOINT, timeout=_ANSWER_SECONDS, follow_redirects=False)
            _answered.add(constants.ENDPOINT)
        except Exception:  # the kinds depend on the hub library's choice of HTTP client
            constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"
    return not constants.HF_HUB_OFFLINE


@contextmanager
def cache_alone() -> Iterator[None]:
    """For libraries that have no `local_files_only`."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def is_on_hub(name: str) -> bool:
    return not (Path(name).is_absolute() or Path(name).is_dir())


def cached_file(name: str, file: str) -> Path:
    """Of a model's folder or hub name. It never asks the network."""
    if not is_on_hub(name):
        return Path(name, file)
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(found := try_to_load_from_cache(name, file), str):
        raise FileNotFoundError(f"{file} is not in the cache")
    return Path(found)


def cache_folder() -> str:
    from huggingface_hub import constants

    return constants.HF_HUB_CACHE
