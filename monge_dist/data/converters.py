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
from monge_dist.core.ragged import Column, Ragged, Rows, row_count, segment_indices, take
from monge_dist.data.manifest import PIXEL_PARTS, Manifest
from monge_dist.data.photos import BadPhoto, decode_photo, to_thumbnail
from monge_dist.data.shard_writer import empty_manifest
from monge_dist.data.sources.unit import IMAGE_SIDE, TEXT_SIDE, Tally
from monge_dist.data.split import SOURCE, TARGET, TEST, row_hashes

Tokens = Literal["encodings", "ids", "none"]
_PHOTOS_AT_ONCE = 64
_CHECKED_ROWS = 32
_LEAST_AGREEMENT = 0.9  # between a stored text embedding and the model's own
_LEAST_PAIR_COSINE = 0.06  # true pairs have 0.2 or more in one model's space, and about 0 across two


@dataclass
class ClipConverter:
    clip: ClipId | None
    tokens: Tokens
    load_encoder: Callable[[], Encoder] = field(repr=False)
    runs_clip: bool = field(default=True, repr=False)  # as far as the first rows tell
    is_checked: bool = field(default=False, repr=False)

    hashes = staticmethod(row_hashes)

    @cached_property
    def encoder(self) -> Encoder:
        return self.load_encoder()

    @property
    def temperature(self) -> float | None:
        return self.encoder.temperature if "encoder" in vars(self) else None

    def manifest(self) -> Manifest:
        return empty_manifest(self.clip)

    def convert(self, part: int, rows: Rows, skipped: Tally, changed: Tally) -> Iterator[Rows]:
        if not self.is_checked and "caption" in rows and {"text", "image"} & rows.keys():
            self._check_stored(take(rows, np.flatnonzero(np.asarray(rows["caption"]) != "")[:_CHECKED_ROWS]))
        unused = {SOURCE: IMAGE_SIDE, TARGET: TEXT_SIDE}.get(part, ())
        rows = {name: column for name, column in rows.items() if name not in unused}
        for piece in self._with_images(rows, part == TEST, skipped) if "photo" in rows else [rows]:
            yield self._with_text(piece, skipped, changed) if "caption" in piece else piece

    def _with_images(self, rows: Rows, with_thumbnails: bool, skipped: Tally) -> Iterator[Rows]:
        encoder = self.encoder

        def prepare(photo: Image.Image) -> tuple[object, str]:
            return encoder.prepare_image(photo), to_thumbnail(photo) if with_thumbnails else ""

        # Threads beside a model on the CPU only take its cores.
        for piece, prepared in _decoded(rows, prepare, skipped, in_threads=encoder.device.type != "cpu"):
            pixels, thumbnails = zip(*prepared, strict=True)
            piece["image"] = encoder.encode_images(pixels)
            yield piece | ({"thumbnail": np.array(thumbnails, dtype=object)} if with_thumbnails else {})

    def _with_text(self, rows: Rows, skipped: Tally, changed: Tally) -> Rows:
        if isinstance(tokens := rows.get("tokens"), Ragged) and self.clip and all(np.asarray(rows["caption"])):
            # Padding has encodings that are not zero, and `generate` will feed the map none.
            lengths = np.minimum(tokens.lengths, self.encoder.tokenize(np.asarray(rows["caption"]).tolist())[0].lengths)
            return rows | {"tokens": Ragged(tokens.values[segment_indices(tokens.starts, lengths)], lengths)}
        if "text" in rows and (self.tokens == "none" or "tokens" in rows):
            return rows
        worded = np.flatnonzero(np.asarray(rows["caption"]) != "")
        skipped["no caption to take tokens from"] += row_count(rows) - len(worded)
        if not row_count(rows := take(rows, worded)):
            return rows
        ids, cut = self.encoder.tokenize(np.asarray(rows["caption"]).tolist())
        changed["caption fills the model's context, and is cut there"] += cut
        needs_tower = "text" not in rows or self.tokens == "encodings"
        rows = (self.encoder.encode_ids(ids) if needs_tower else {}) | rows | {"token_ids": ids}
        unused = {"encodings": ["token_ids"], "ids": ["tokens"], "none": ["tokens", "token_ids"]}[self.tokens]
        return {name: column for name, column in rows.items() if name not in unused}

    def _check_stored(self, rows: Rows) -> None:
        """Refuse embeddings that are from another model than the one that is named."""
        if not (self.clip and row_count(rows)):
            return
        field, least = ("text", _LEAST_AGREEMENT) if "text" in rows else ("image", _LEAST_PAIR_COSINE)
        ours = _directions(self.encoder.encode_captions(np.asarray(rows["caption"]).tolist())["text"])
        stored = _directions(rows[field])
        # The second bound is known only for published weights, and for vectors that lie in a cone as embeddings do.
        is_telling = field == "text" or (self.clip.pretrained and np.linalg.norm(stored.mean(axis=0)) > 0.4)
        if is_telling and (cosine := np.median((ours * stored).sum(axis=1))) < least:
            raise MongeError(
                f"the stored {field} embeddings are not from the CLIP model {self.clip}, or not of these captions: "
                f"their cosine with its text embeddings is {cosine:.2f}; see --clip and --pretrained"
            )
        self.is_checked = True


def _directions(column: Column) -> np.ndarray:
    values = np.asarray(column, np.float32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


@dataclass
class PixelConverter:
    """Photos alone, as central squares. Both training sides are disjoint halves of them."""

    side: int
    grey: bool
    temperature = None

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


def _decoded(
    rows: Rows, prepare: Callable[[Image.Image], Any], skipped: Tally, in_threads: bool = True
) -> Iterator[tuple[Rows, list]]:
    """The rows whose photos decode, a few at a time. Any threads prepare the next few meanwhile."""

    def attempt(content: bytes) -> Any:
        try:
            return prepare(decode_photo(content))
        except BadPhoto as fault:
            return fault

    photos, others = np.asarray(rows["photo"]), {name: column for name, column in rows.items() if name != "photo"}
    starts = range(0, len(photos), _PHOTOS_AT_ONCE)
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        apply: Callable[..., Iterator] = pool.map if in_threads else map
        begun = (apply(attempt, photos[start : start + _PHOTOS_AT_ONCE]) for start in starts)
        for start, (results, _) in zip(starts, pairwise(chain(begun, [iter(())])), strict=True):
            found: dict[int, Any] = dict(enumerate(results, start))
            skipped.update(str(result) for result in found.values() if isinstance(result, BadPhoto))
            if good := {row: result for row, result in found.items() if not isinstance(result, BadPhoto)}:
                yield take(others, np.array(list(good))), list(good.values())
