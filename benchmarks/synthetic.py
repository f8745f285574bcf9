"""Shards of random encodings, with the caption lengths of CC3M."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monge_dist.core.ragged import Ragged, Rows
from monge_dist.data.manifest import Manifest, PartName
from monge_dist.data.shard_writer import BLOCK_ROWS, writing_shard_set
from monge_dist.data.storage import Location

_CHUNK_ROWS = 1024


def caption_lengths(rows: int, random: np.random.Generator) -> np.ndarray:
    tokens, captions = np.loadtxt(Path(__file__).with_name("cc3m_token_counts.csv"), int, delimiter=",").T
    return random.choice(tokens, rows, p=captions / captions.sum())


def embeddings(rows: int, width: int, random: np.random.Generator) -> np.ndarray:
    """In a cone, as CLIP's are."""
    return (1 + random.standard_normal((rows, width), dtype=np.float32)).astype(np.float16)


def captions(rows: int, width: int, random: np.random.Generator) -> Rows:
    lengths = caption_lengths(rows, random)
    return {
        "text": embeddings(rows, width, random),
        "tokens": Ragged(embeddings(lengths.sum(), width, random), lengths),
    }


def write_synthetic_shards(folder: Path, rows: int, width: int, pairs: int = 0, **sizes: int) -> None:
    random = np.random.default_rng(0)
    with writing_shard_set(Location.of(folder), clip=None, **sizes) as writer:
        for start in range(0, rows, _CHUNK_ROWS):
            count = min(_CHUNK_ROWS, rows - start)
            writer.add("text", captions(count, width, random))
            writer.add("image", {"image": -embeddings(count, width, random)})
        if pairs:
            writer.add("test", captions(pairs, width, random) | {"image": -embeddings(pairs, width, random)})


def write_linked_shards(folder: Path, count: int, width: int, parts: Sequence[PartName] = ("text", "image")) -> None:
    """Each of `parts` has `count` links to one shard of 90 blocks, as many as 512 MB of tokens has."""
    write_synthetic_shards(folder, 90 * BLOCK_ROWS, width)
    manifest = Manifest.read(Location.of(folder))
    for name in parts:
        (first,) = manifest.parts[name].shards
        copies = [first.model_copy(update={"name": f"{name}-{number}.tar"}) for number in range(count)]
        for copy in copies:
            os.link(folder / first.name, folder / copy.name)
        manifest.parts[name].shards = copies
    manifest.write(Location.of(folder))
