"""Which rows become the source side, the target side and the held-out pairs.

The plan is made in a few passes over the rows' hashes, and its size does not grow with their number. No held-out pair
shares its caption or its image with a training row, and no image serves on both training sides.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from monge_dist.config.errors import MongeError
from monge_dist.core.hashing import content_hash, scrambled, vector_hashes
from monge_dist.core.ragged import Rows, row_count

SOURCE, TARGET, TEST, PAIRS, LEFT_OUT = 0, 1, 2, 3, -1
MOST_HELD_OUT_BY_DEFAULT = 10_000
_LEAST_CANDIDATES = 100_000
_HISTOGRAM_SHIFT = np.uint64(44)

Hashes = Callable[[], Iterator[np.ndarray]]
"""Gives [2, rows] arrays: the captions' hashes and the images', with 0 for a side that a row lacks."""


def row_hashes(rows: Rows) -> np.ndarray:
    hashes = np.zeros((2, row_count(rows)), np.int64)
    captions = np.asarray(rows.get("caption", np.full(row_count(rows), "")))
    if "text" in rows and (captions == "").any():
        hashes[0] = vector_hashes(np.asarray(rows["text"]))
    # Equal for captions that CLIP's tokenizer reads alike.
    worded = np.flatnonzero(captions != "")
    hashes[0, worded] = [content_hash(" ".join(caption.lower().split()).encode()) for caption in captions[worded]]
    if "photo" in rows:
        hashes[1] = list(map(content_hash, np.asarray(rows["photo"])))
    elif "image" in rows:
        hashes[1] = vector_hashes(np.asarray(rows["image"]))
    return hashes


@dataclass(frozen=True)
class Split:
    seed: int
    test: np.ndarray  # the held-out pairs' hashes, each row sorted
    is_drawn: bool  # from the training input, and not given apart
    lone_images: np.ndarray  # sorted
    boundary: int = 0  # of the images' places in a random order: the pairs below it give their caption

    @staticmethod
    def plan(hashes: Hashes, held_out: int | None, seed: int, given: np.ndarray | None = None) -> "Split":
        """Fewer than `held_out` pairs are held out if repeats leave no other way. `given` are held out instead."""
        pairs = sum(chunk.shape[1] for chunk in _pairs(hashes))
        if held_out is None:
            held_out = min(pairs // 10, MOST_HELD_OUT_BY_DEFAULT)
        elif held_out > max(pairs - 2, 0):
            raise MongeError(f"--held-out {held_out} leaves nothing to train on: there are {pairs} usable pairs")
        test = np.sort(_draw_test(hashes, held_out, seed) if given is None else given[:, given.all(axis=0)], axis=1)
        lone = [np.zeros(0, np.int64), *(images[captions == 0] for captions, images in (hashes() if pairs else ()))]
        split = Split(seed, test, given is None, np.unique(np.concatenate(lone)), boundary=2**20)

        counts, training = np.zeros(2**20, np.int64), 0
        for chunk in _pairs(hashes):
            parts = split.parts(chunk)
            np.add.at(counts, split._places(chunk[1, parts == SOURCE]), 1)
            training += int(np.isin(parts, (SOURCE, TARGET)).sum())
        boundary = int(np.searchsorted(np.cumsum(counts), training // 2, side="right")) if training else 0
        return Split(seed, test, split.is_drawn, split.lone_images, boundary)

    def parts(self, hashes: np.ndarray, is_test: bool = False) -> np.ndarray:
        (captions, images), paired = hashes, hashes.all(axis=0)
        if is_test:
            return np.where(paired, TEST, LEFT_OUT)
        gives_caption = (self._places(images) < self.boundary) & ~_among(images, self.lone_images)
        parts = np.where((captions != 0) & (gives_caption | ~paired), SOURCE, TARGET)
        repeats = _among(captions, self.test[0]) | _among(images, self.test[1])
        return np.where(repeats, np.where(paired & self.is_drawn, TEST, LEFT_OUT), parts)

    def pair_limit(self, hashes: Hashes, count: int) -> int:
        """Below which `pair_places` lie the most training pairs that are no more than `count`."""
        counts = np.zeros(2**22, np.int64)
        for chunk in _pairs(hashes):
            np.add.at(counts, self.pair_places(chunk[:, np.isin(self.parts(chunk), (SOURCE, TARGET))]), 1)
        if not counts.any():
            raise MongeError("--pairs needs images with captions, besides those that are held out")
        return int(np.searchsorted(np.cumsum(counts), count, side="right"))

    def pair_places(self, hashes: np.ndarray) -> np.ndarray:
        return (scrambled(scrambled(hashes[0], self.seed) + hashes[1].astype(np.uint64), 0) >> np.uint64(42)).astype(
            int
        )

    def _places(self, images: np.ndarray) -> np.ndarray:
        return (scrambled(images, 2 * self.seed) >> _HISTOGRAM_SHIFT).astype(np.int64)


def _pairs(hashes: Hashes) -> Iterator[np.ndarray]:
    return (chunk[:, chunk.all(axis=0)] for chunk in hashes())


def _among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _draw_test(hashes: Hashes, most: int, seed: int) -> np.ndarray:
    """Whole groups of pairs that are linked by repeats, the smallest first, from a bounded number of candidates."""
    room, cutoff = max(_LEAST_CANDIDATES, 5 * most), np.uint64(2**64 - 1)
    pool = np.zeros((2, 0), np.int64)
    for chunk in _pairs(hashes):
        pool = np.concatenate([pool, chunk[:, scrambled(chunk[1], 2 * seed + 1) < cutoff]], axis=1)
        if pool.shape[1] > 2 * room:
            keys = scrambled(pool[1], 2 * seed + 1)
            cutoff = np.partition(keys, room)[room]
            pool = pool[:, keys < cutoff]
    if not (count := pool.shape[1]):
        return pool
    (known, captions), images = np.unique(pool[0], return_inverse=True), np.unique(pool[1], return_inverse=True)[1]
    is_outside_too = np.zeros(len(known), bool)
    for chunk in _pairs(hashes):
        outside = chunk[0, scrambled(chunk[1], 2 * seed + 1) >= cutoff]
        is_outside_too[np.searchsorted(known, outside[_among(outside, known)])] = True

    links = coo_array((np.ones(count, bool), (captions, count + images)), shape=(2 * count, 2 * count))
    _, groups, sizes = np.unique(
        connected_components(links, False)[1][captions], return_inverse=True, return_counts=True
    )
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[~np.isin(order, groups[is_outside_too[captions]])]
    order = order[np.argsort(sizes[order], kind="stable")]
    return pool[:, np.isin(groups, order[np.cumsum(sizes[order]) <= most])]
