"""Random numbers that are a function of a key."""

import hashlib

import numpy as np


def scrambled(keys: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's mixing function. The high bits are the best mixed."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


def uniform(keys: np.ndarray, salt: int, count: int) -> np.ndarray:
    """[count, keys], between 0 and 1."""
    return scrambled(scrambled(keys, salt) + np.arange(count, dtype=np.uint64)[:, None], salt) / 2.0**64


def vector_hashes(values: np.ndarray) -> np.ndarray:
    """By their bits, which no offset can blur."""
    words: np.ndarray = np.ascontiguousarray(values).view(
        np.uint16 if values.itemsize * values.shape[1] % 4 else np.uint32
    )
    factors: np.ndarray = np.random.default_rng(0).integers(2**64, size=(words.shape[1],), dtype=np.uint64)
    return np.einsum("ij,j->i", words, factors).view(np.int64)


def content_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def draw_keys(hashes: np.ndarray, seed: int) -> np.ndarray:
    """One for each row. Rows with equal hashes are numbered in order, so that a plan can split a repeated point."""
    order = np.argsort(hashes, kind="stable")
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return scrambled(scrambled(hashes, seed) + repeats, 1)
