"""Paths and URLs as recipes spell them, and the project's own files."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from monge_dist.config.errors import MongeError, redact

PACKAGE_FOLDER = Path(__file__).parents[1]
_BUILTIN = "builtin:"
EXAMPLE = "example:"
IN_MEMORY = "python:"  # stands in a saved recipe for an object that was passed to `fit`


def shipped_folder(name: str) -> Path:
    """A top-level folder of the project, which a wheel carries inside the package."""
    in_wheel = PACKAGE_FOLDER / "shipped" / name
    return in_wheel if in_wheel.is_dir() else PACKAGE_FOLDER.parent / name


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise MongeError(f"{path} is not valid TOML: {error}") from error


def expand_builtin(url: str) -> str:
    """`builtin:shards` and `builtin:decoder` are the demo's files, wherever the package is installed."""
    name = url.lower()
    return str(PACKAGE_FOLDER / "demo_assets" / name.removeprefix(_BUILTIN)) if name.startswith(_BUILTIN) else url


def absolute(url: str) -> str:
    """The same place, whatever the working directory."""
    if "://" in url or url.startswith((_BUILTIN, EXAMPLE, IN_MEMORY)):
        return url
    if url.lower().startswith((_BUILTIN, EXAMPLE)):
        return url.lower()
    if "\0" in url:
        raise ValueError("a path cannot hold a null character")
    return local_path(url)


def absolute_unless_on_hub(name: str) -> str:
    """`owner/model` is a name on the Hugging Face hub, unless it begins with a folder that is here."""
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(name.partition("/")[0])
    return name if is_on_hub else absolute(name)


def local_path(path: str | os.PathLike[str]) -> str:
    """Absolute, with each `..` taken as the system takes it, also after a link or a folder that is yet to be made."""
    first = (path := os.fspath(path)).partition("/")[0]
    if ":" in first and redact(path) != path and not os.path.exists(first):  # it would be saved, password and all
        raise MongeError(f"{path} has a user and a host but no scheme; add one, or ./ if it is a local path")
    found = Path("/")
    for part in Path(os.path.expanduser(path)).absolute().parts[1:]:
        if part == ".." and found.is_symlink():
            found = Path(os.path.realpath(found))
        found = found.parent if part == ".." else found / part
    return str(found)
