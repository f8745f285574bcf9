"""What a shard set says about itself. `docs/shards.md` describes the format."""

import hashlib
import json
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"

PartName = Literal["text", "image", "test"]
PART_NAMES: tuple[PartName, ...] = ("text", "image", "test")

Extent = tuple[int, int, int]
"""Offset, size and CRC-32 of one tar member's content."""


class Shard(BaseModel):
    name: str = Field(pattern=r"^[\w-]+\.tar$")
    rows: int
    size: int
    sha256: str
    index: Extent


class Part(BaseModel):
    fields: list[str] = []
    shards: list[Shard] = []

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    clip: ClipId | None
    block_rows: int
    widths: dict[str, int]
    norms: dict[str, float]
    parts: dict[PartName, Part]
    skipped: dict[str, int] = {}

    @staticmethod
    def read(folder: Location) -> "Manifest":
        location = folder / MANIFEST_NAME
        if not location.exists():
            raise MongeError(f"{folder} is not a shard set: it has no {MANIFEST_NAME}; make one with `shards build`")
        try:
            content = json.loads(location.read())
            if content["format_version"] > FORMAT_VERSION:
                raise MongeError(f"{location} has format version {content['format_version']}; upgrade monge-dist")
            return Manifest.model_validate(content)
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise MongeError(f"{location} is damaged: {error}") from error

    def write(self, folder: Location) -> None:
        (folder / MANIFEST_NAME).write(self.model_dump_json(indent=1).encode())

    @property
    def fingerprint(self) -> str:
        """Changes with the content of any shard, and not with where the set is kept."""
        checksums = "".join(shard.sha256 for name in PART_NAMES for shard in self.parts[name].shards)
        return hashlib.sha256(checksums.encode()).hexdigest()
