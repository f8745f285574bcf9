"""Which rows of a paired set become captions, images and held-out pairs."""

import hashlib

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from monge_dist.config.errors import MongeError
from monge_dist.data.manifest import PART_NAMES

TEXT, IMAGE, TEST = (PART_NAMES.index(name) for name in ("text", "image", "test"))
MOST_HELD_OUT_BY_DEFAULT = 10_000


def content_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def caption_hash(caption: str) -> int:
    """Equal for captions that CLIP's tokenizer reads alike."""
    return content_hash(" ".join(caption.lower().split()).encode())


def split_rows(caption_hashes: np.ndarray, image_hashes: np.ndarray, held_out: int | None, seed: int) -> np.ndarray:
    """The part of each row, as an index into `PART_NAMES`.

    No held-out pair shares its caption or its image with a training row, and no image serves on both training
    sides. Fewer than `held_out` pairs are held out if repeats leave no other way.
    """
    count = len(caption_hashes)
    if held_out is None:
        held_out = min(count // 10, MOST_HELD_OUT_BY_DEFAULT)
    elif held_out > max(count - 2, 0):
        raise MongeError(f"--held-out {held_out} leaves nothing to train on: there are {count} usable pairs")
    random = np.random.default_rng(seed)
    captions = np.unique(caption_hashes, return_inverse=True)[1]
    images = np.unique(image_hashes, return_inverse=True)[1]

    links = coo_array((np.ones(count, bool), (captions, count + images)), shape=(2 * count, 2 * count))
    groups = connected_components(links, directed=False)[1][captions]
    parts = np.full(count, IMAGE, dtype=np.int8)
    parts[_draw_groups(groups, held_out, random, small_first=True)] = TEST

    training = np.flatnonzero(parts != TEST)
    parts[training[_draw_groups(images[training], len(training) // 2, random, small_first=False)]] = TEXT
    return parts


def _draw_groups(groups: np.ndarray, most: int, random: np.random.Generator, small_first: bool) -> np.ndarray:
    """A mask of whole groups, drawn at random, with at most `most` rows in all."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = random.permutation(len(sizes))
    order = order[sizes[order] <= most]
    if small_first:
        order = order[np.argsort(sizes[order], kind="stable")]
    return np.isin(members, order[np.cumsum(sizes[order]) <= most])
