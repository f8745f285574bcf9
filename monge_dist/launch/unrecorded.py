"""Version 0.2.0 and earlier kept no record of what they wrote. Their files are told by their content."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import read_toml

_DATA = re.compile(rb'\{"fingerprint": ?"([0-9a-f]{64}|gradient field)[^"]*"\}')
_IN_EVERY_SCRIPT = b"\nstep=$!\nwhile wait $step; code=$?; kill -0 $step 2>/dev/null; do"
_OF_EVERY_RECIPE = {"task", "map", "potential", "start", "train", "optimizer", "engine", "checkpoint", "log"}
_MOST_BYTES = 2**26


def is_run(folder: Path) -> bool:
    """A job took the lock, saved the recipe, and then the data's fingerprint."""
    has_data = bool(_DATA.fullmatch(_content(folder / "data.json")))
    return has_data or ((folder / ".lock").is_file() and is_saved_recipe(folder / "recipe.toml"))


def files_of_run(folder: Path) -> list[str]:
    if not is_run(folder):
        return []
    names = ["recipe.toml", "data.json", "progress.json", "map.safetensors"]
    if b'"diagnosis":' in _content(folder / "report.json"):
        page = _content(folder / "report.html")
        figures = [file.name for file in folder.glob("*.png") if base64.b64encode(_content(file)) in page]
        names += ["report.json", "report.html", *figures]
    if any(folder.glob("pictures/000-*.png")):  # the demo's
        names.append("pictures")
    return [name for name in names if (folder / name).exists()]


def files_of_job(file: Path) -> list[str]:
    """Its name, if it is a batch script or that script's copy of the recipe."""
    return [file.name] if _IN_EVERY_SCRIPT in _content(file) or is_saved_recipe(file) else []


def is_saved_recipe(file: Path) -> bool:
    """It has every table, and no comment."""
    with suppress(MongeError):
        content = _content(file)
        return content.startswith(b"task = ") and b"\n#" not in content and read_toml(file).keys() >= _OF_EVERY_RECIPE
    return False


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() and file.stat().st_size < _MOST_BYTES else b""
