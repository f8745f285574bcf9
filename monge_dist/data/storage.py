"""Files at any fsspec URL."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from monge_dist.config.errors import MongeError, redact
from monge_dist.config.paths import expand_builtin

PARTIAL_SUFFIX = ".partial"


@dataclass(frozen=True)
class Location:
    fs: fsspec.AbstractFileSystem
    path: str

    @staticmethod
    def of(url: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(url, Location):
            return url
        try:
            return Location(*fsspec.url_to_fs(expand_builtin(os.fspath(url))))
        except (ValueError, ImportError) as error:
            raise MongeError(f"cannot open {redact(str(url))}: {error}") from error

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else redact(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def sizes(self) -> dict[str, int]:
        """The size of every entry of this folder, by name, from one listing."""
        self.fs.invalidate_cache(self.path)
        if not self.fs.isdir(self.path):
            return {}
        return {Location(self.fs, entry["name"]).name: entry["size"] for entry in self.fs.ls(self.path, detail=True)}

    def open(self) -> IO[bytes]:
        try:
            return self.fs.open(self.path, "rb")
        except FileNotFoundError as error:
            raise MongeError(f"{self} does not exist") from error

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.fs.cat_file(self.path, start=start, end=end)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Write a file that appears whole or not at all."""
        with suppress(FileExistsError):
            self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        partial = Location(self.fs, f"{self.path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        try:
            with self.fs.open(partial.path, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            self.fs.mv(partial.path, self.path)
        except BaseException:
            partial.remove()
            raise

    def write(self, content: bytes) -> None:
        with self.writing() as file:
            file.write(content)
