"""What a shard set says about itself. `docs/shards.md` describes the format."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.data.records import read_record
from monge_dist.data.storage import Location

FORMAT_VERSION = 3  # of a set that keeps pairs. Any other has version 2, which earlier releases read
MANIFEST_NAME = "manifest.json"

PartName = Literal["text", "image", "source", "target", "test", "pairs"]
CLIP_PARTS: tuple[PartName, ...] = ("text", "image", "test")
PIXEL_PARTS: tuple[PartName, ...] = ("source", "target", "test")

_NUMERIC_FIELDS = {"text", "image", "tokens", "token_ids", "pixels"}

_Count = Annotated[int, Field(ge=0, lt=2**48)]
_Size = Annotated[int, Field(gt=0, lt=2**31)]

Extent = tuple[_Count, _Count, _Count]
"""Offset, size and CRC-32 of one tar member's content."""


class Shard(BaseModel):
    name: str = Field(pattern=r"^[\w-]+\.tar$")
    rows: _Size
    size: _Count
    sha256: str = Field(pattern=r"^\w+$")
    index: Extent


class Part(BaseModel):
    fields: list[str] = []
    shards: list[Shard] = []

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


class Manifest(BaseModel, serialize_by_alias=True):
    format_version: int = 2
    clip: ClipId | None
    block_rows: _Size
    dims: dict[str, _Size] = Field(alias="widths")
    norms: dict[str, float]
    parts: dict[PartName, Part]
    pixels: tuple[_Size, _Size, _Size] | None = None  # channels, height and width, in a set of images
    temperature: float | None = Field(None, gt=0, allow_inf_nan=False)  # of the CLIP model, if the build ran it
    skipped: dict[str, int] = {}
    changed: dict[str, int] = {}

    @staticmethod
    def joined(pieces: Iterable["Manifest"]) -> "Manifest":
        """Of several writers' shards. A part keeps the fields that all its shards have."""
        first, *others = pieces
        whole = first.model_copy(deep=True)
        for piece in others:
            for field, dim in piece.dims.items():
                whole.note_dim(field, dim)
            for name, part in piece.parts.items():
                own = whole.parts.setdefault(name, Part())
                if name in piece.norms:
                    share = part.rows / (part.rows + own.rows)
                    whole.norms[name] = (1 - share) * whole.norms.get(name, 0) + share * piece.norms[name]
                if part.shards:
                    for field in set(own.fields or part.fields) ^ set(part.fields):
                        whole.changed[f"{field} is left out of the part {name}, since only some inputs have it"] = 1
                    own.fields = [field for field in own.fields or part.fields if field in part.fields]
                    own.shards += part.shards
            whole.temperature = whole.temperature or piece.temperature
            whole.skipped = dict(Counter(whole.skipped) + Counter(piece.skipped))
            whole.changed = dict(Counter(whole.changed) + Counter(piece.changed))
        return whole

    def note_dim(self, field: str, dim: int) -> None:
        if self.dims.setdefault(field, dim) != dim:
            raise MongeError(f"the input has {field} embeddings of dimensions {self.dims[field]} and {dim}")

    @property
    def shards(self) -> list[Shard]:
        return [shard for part in self.parts.values() for shard in part.shards]

    @property
    def kept_pairs(self) -> int:
        return self.parts["pairs"].rows if "pairs" in self.parts else 0

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, for which you must upgrade monge-dist")
        return version

    @model_validator(mode="after")
    def _parts_are_described(self) -> Self:
        if self.parts.keys() - {"pairs"} != set(names := PIXEL_PARTS if self.pixels else CLIP_PARTS):
            raise ValueError(f"its parts are not {', '.join(names)}")
        for name, part in self.parts.items():
            needed = {"pixels"} if self.pixels else {"text", "image"} if name in ("test", "pairs") else {name}
            dims = _NUMERIC_FIELDS.intersection(part.fields)
            has_norm = self.pixels or name in ("test", "pairs") or name in self.norms
            if part.shards and not (needed <= set(part.fields) and dims <= self.dims.keys() and has_norm):
                raise ValueError(f"the part {name} lacks a field, a dimension or its norm")
        return self

    @staticmethod
    def stored(folder: Location) -> "Manifest | None":
        return read_record(folder / MANIFEST_NAME, Manifest, "restore it, or build the shards again in a new folder")

    @staticmethod
    def read(folder: Location) -> "Manifest":
        if manifest := Manifest.stored(folder):
            return manifest
        if any(name.endswith(".scan") for name in folder.sizes()):
            raise MongeError(f"the build in {folder} is not finished; its command, run again, finishes it")
        raise MongeError(f"{folder} is not a shard set: it has no {MANIFEST_NAME}; make one with `shards build`")

    def write(self, folder: Location) -> None:
        (folder / MANIFEST_NAME).write(self.model_dump_json(indent=1).encode())

    @property
    def fingerprint(self) -> str:
        """Changes with the content of any shard, and not with where the set is kept."""
        checksums = "".join(shard.sha256 for shard in self.shards)
        return hashlib.sha256(checksums.encode()).hexdigest()


def is_shard_set(url: str | os.PathLike[str]) -> bool:
    return not (place := Location.of(url)).is_file() and (place / MANIFEST_NAME).exists()
