"""The files of a frozen model: whether they are here and whole, and how they come here."""

import json
import sys
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from monge_dist.config.errors import MongeError
from monge_dist.pretrained.hub import cache_folder, reach_hub

DOWNLOAD_HINT = "where there is a network, run `monge-dist download` with the same recipe or run, keys and --site"


class NotDownloaded(MongeError):
    pass


@dataclass(frozen=True)
class Weights:
    name: str
    files: Callable[[], Iterable[Path]]  # never asks the network; raises OSError if they are not here
    fetch: Callable[[], object] | None = None  # None for the user's own files
    on_hub: bool = True  # where `fetch` gets them; only those are fetched unasked

    def check(self) -> None:
        try:
            for file in self.files():
                _check_whole(file)
        except (OSError, ValueError, KeyError, RuntimeError, TypeError, AttributeError) as error:
            if not self.fetch:
                raise MongeError(f"cannot use {self.name}: {_first_line(error)}") from error
            where = f" into {cache_folder()}" if self.on_hub else ""
            raise NotDownloaded(f"{self.name} has not been downloaded{where}") from error

    def download(self) -> None:
        try:
            return self.check()
        except NotDownloaded:
            assert self.fetch is not None
        print(f"downloading {self.name}", file=sys.stderr)
        try:
            self.fetch()
        except Exception as error:  # three libraries and their HTTP clients, each with kinds of its own
            raise MongeError(f"cannot download {self.name}: {_first_line(error)}") from error
        return self.check()

    def provide(self) -> None:
        """Download them if the hub answers. Either way, loading them will not wait for the network."""
        self.download() if self.fetch and self.on_hub and reach_hub() else self.check()


def safetensors_in(folder: Path) -> list[Path]:
    """The weights that diffusers or transformers would load, which are not those of a variant such as `.fp16`."""
    for stem in ("diffusion_pytorch_model", "model"):
        if (index := folder / f"{stem}.safetensors.index.json").is_file():
            return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
        if (file := folder / f"{stem}.safetensors").is_file():
            return [file]
    raise FileNotFoundError(f"{folder} has no weights in safetensors")


def _check_whole(file: Path) -> None:
    """Both formats say how long they are, so a cut is found without reading the weights."""
    with file.open("rb") as opened:
        start = opened.read(2)
    is_whole = bool(start) and (start != b"PK" or zipfile.is_zipfile(file))
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "numpy"):
                is_whole = True
        except SafetensorError:
            is_whole = False
    if not is_whole:
        raise MongeError(f"{file.resolve()} is cut short or damaged; remove it, and download it again")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
