"""Shards from stored image embeddings, and either text embeddings or captions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from monge_dist.config.errors import MongeError
from monge_dist.core.encoder import Encoder
from monge_dist.core.ragged import Rows, rechunk, row_count, take
from monge_dist.data.captions import count_captions, read_captions
from monge_dist.data.manifest import PartName
from monge_dist.data.shard_writer import ShardSetWriter
from monge_dist.data.split import IMAGE, TEST, TEXT, caption_hash, content_hash, split_rows
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, check_embeddings

_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Side:
    """One column of the input, which can be read more than once."""

    origin: str
    field: str
    rows: int
    chunks: Callable[[], Iterator[np.ndarray]]

    @staticmethod
    def of_embeddings(table: Table, field: str) -> "Side":
        def chunks() -> Iterator[np.ndarray]:
            return (c if c.dtype == np.float16 else c.astype(np.float32, copy=False) for c in check_embeddings(table))

        return Side(table.origin, field, table.count_rows(), chunks)

    @staticmethod
    def of_captions(location: Location) -> "Side":
        def chunks() -> Iterator[np.ndarray]:
            return (np.array(chunk, dtype=object) for chunk in read_captions(location))

        return Side(str(location), "caption", count_captions(location), chunks)

    def read(self) -> Iterator[Rows]:
        return rechunk(({self.field: chunk} for chunk in self.chunks()), _CHUNK_ROWS)

    def hashes(self) -> np.ndarray:
        hash_row = caption_hash if self.field == "caption" else content_hash
        return np.fromiter((hash_row(row) for chunk in self.chunks() for row in chunk), np.int64)


def split_pairs(texts: Side, images: Side, held_out: int | None, seed: int) -> np.ndarray:
    if texts.rows != images.rows:
        raise MongeError(
            f"{texts.origin} has {texts.rows} rows and {images.origin} has {images.rows}; "
            "pairs need equal numbers, and two independent sets need --unpaired"
        )
    return split_rows(texts.hashes(), images.hashes(), held_out, seed)


def write_arrays(
    texts: Side, images: Side, parts: np.ndarray | None, encoder: Encoder | None, writer: ShardSetWriter
) -> None:
    """`parts` splits the pairs. Without it the sides are independent, and all rows serve for training."""
    for part, rows in _unpaired(texts, images) if parts is None else _paired(texts, images, parts):
        if not row_count(rows):
            continue
        if encoder is not None and "caption" in rows:
            rows |= encoder.encode_captions(np.asarray(rows["caption"]).tolist())
        writer.add(part, rows)


def _unpaired(texts: Side, images: Side) -> Iterator[tuple[PartName, Rows]]:
    # Images first: a bad row among them is then found before the captions are encoded.
    yield from (("image", rows) for rows in _with_progress(images))
    yield from (("text", rows) for rows in _with_progress(texts))


def _paired(texts: Side, images: Side, parts: np.ndarray) -> Iterator[tuple[PartName, Rows]]:
    for number, (text, image) in enumerate(zip(_with_progress(texts), images.read(), strict=True)):
        chosen = parts[number * _CHUNK_ROWS :][:_CHUNK_ROWS]
        yield "text", take(text, np.flatnonzero(chosen == TEXT))
        yield "image", take(image, np.flatnonzero(chosen == IMAGE))
        yield "test", take(text | image, np.flatnonzero(chosen == TEST))


def _with_progress(side: Side) -> Iterator[Rows]:
    with tqdm(desc=side.field, total=side.rows, unit=" rows", disable=None) as bar:
        for rows in side.read():
            yield rows
            bar.update(row_count(rows))
