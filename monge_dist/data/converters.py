"""What `shards build` makes of captions and photos: CLIP encodings, or pixels."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import usable_cores
from monge_dist.core.encoder import Encoder
from monge_dist.core.ragged import Rows, row_count, take
from monge_dist.data.manifest import PIXEL_PARTS, Manifest
from monge_dist.data.photos import BadPhoto, decode_photo, to_thumbnail
from monge_dist.data.shard_writer import empty_manifest
from monge_dist.data.sources.unit import IMAGE_SIDE, TEXT_SIDE, Tally
from monge_dist.data.split import SOURCE, TARGET, TEST, row_hashes

Tokens = Literal["encodings", "ids", "none"]
_PHOTOS_AT_ONCE = 64
_LEAST_AGREEMENT = 0.9


@dataclass
class ClipConverter:
    clip: ClipId | None
    tokens: Tokens
    load_encoder: Callable[[], Encoder] = field(repr=False)
    checked_text: bool = field(default=False, repr=False)

    hashes = staticmethod(row_hashes)

    @cached_property
    def encoder(self) -> Encoder:
        return self.load_encoder()

    def manifest(self) -> Manifest:
        return empty_manifest(self.clip)

    def convert(self, part: int, rows: Rows, skipped: Tally, changed: Tally) -> Iterator[Rows]:
        unused = {SOURCE: IMAGE_SIDE, TARGET: TEXT_SIDE, TEST: ()}[part]
        rows = {name: column for name, column in rows.items() if name not in unused}
        for piece in self._with_images(rows, part == TEST, skipped) if "photo" in rows else [rows]:
            yield self._with_text(piece, changed) if "caption" in piece and self.clip else piece

    def _with_images(self, rows: Rows, with_thumbnails: bool, skipped: Tally) -> Iterator[Rows]:
        encoder = self.encoder

        def prepare(photo: Image.Image) -> tuple[object, str]:
            return encoder.prepare_image(photo), to_thumbnail(photo) if with_thumbnails else ""

        for piece, prepared in _decoded(rows, prepare, skipped):
            pixels, thumbnails = zip(*prepared, strict=True)
            piece["image"] = encoder.encode_images(pixels)
            yield piece | ({"thumbnail": np.array(thumbnails, dtype=object)} if with_thumbnails else {})

    def _with_text(self, rows: Rows, changed: Tally) -> Rows:
        if "text" in rows and not self.checked_text:
            self._check_stored_text(take(rows, slice(16)))
        if "text" in rows and (self.tokens == "none" or "tokens" in rows):
            return rows
        ids, cut = self.encoder.tokenize(np.asarray(rows["caption"]).tolist())
        changed["caption fills the model's context, and is cut there"] += cut
        needs_tower = "text" not in rows or self.tokens == "encodings"
        rows = (self.encoder.encode_ids(ids) if needs_tower else {}) | rows | {"token_ids": ids}
        unused = {"encodings": ["token_ids"], "ids": ["tokens"], "none": ["tokens", "token_ids"]}[self.tokens]
        return {name: column for name, column in rows.items() if name not in unused}

    def _check_stored_text(self, rows: Rows) -> None:
        ours = self.encoder.encode_captions(np.asarray(rows["caption"]).tolist())["text"]
        a, b = (np.asarray(values, np.float32) for values in (ours, rows["text"]))
        agreement = np.median((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
        if agreement < _LEAST_AGREEMENT:
            raise MongeError(
                f"the stored text embeddings are not from the CLIP model {self.clip}, or not of these captions: "
                f"their cosine with its own is {agreement:.2f}; see --clip and --pretrained"
            )
        self.checked_text = True


@dataclass
class PixelConverter:
    """Photos alone, as central squares. Both training sides are disjoint halves of them."""

    side: int
    grey: bool

    def manifest(self) -> Manifest:
        return empty_manifest(None, PIXEL_PARTS, pixels=(1 if self.grey else 3, self.side, self.side))

    def hashes(self, rows: Rows) -> np.ndarray:
        if "photo" not in rows:
            return np.zeros((2, row_count(rows)), np.int64)
        return row_hashes({"photo": rows["photo"]})[[1, 1]]

    def convert(self, part: int, rows: Rows, skipped: Tally, changed: Tally) -> Iterator[Rows]:
        def prepare(photo: Image.Image) -> np.ndarray:
            square = ImageOps.fit(
                photo.convert("L") if self.grey else photo, (self.side,) * 2, Image.Resampling.LANCZOS
            )
            return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1).ravel()

        if "photo" not in rows:
            skipped["no image"] += row_count(rows)
            return
        for piece, prepared in _decoded(rows, prepare, skipped):
            yield {"key": piece["key"], "pixels": np.stack(prepared)}


def _decoded(rows: Rows, prepare: Callable[[Image.Image], Any], skipped: Tally) -> Iterator[tuple[Rows, list]]:
    """The rows whose photos decode, a few at a time. Threads prepare the next few meanwhile."""

    def attempt(content: bytes) -> Any:
        try:
            return prepare(decode_photo(content))
        except BadPhoto as fault:
            return fault

    photos, others = np.asarray(rows["photo"]), {name: column for name, column in rows.items() if name != "photo"}
    starts = range(0, len(photos), _PHOTOS_AT_ONCE)
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        begun = (pool.map(attempt, photos[start : start + _PHOTOS_AT_ONCE]) for start in starts)
        for start, (results, _) in zip(starts, pairwise(chain(begun, [iter(())])), strict=True):
            found: dict[int, Any] = dict(enumerate(results, start))
            skipped.update(str(result) for result in found.values() if isinstance(result, BadPhoto))
            if good := {row: result for row, result in found.items() if not isinstance(result, BadPhoto)}:
                yield take(others, np.array(list(good))), list(good.values())
