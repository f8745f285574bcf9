"""Scores of mapped captions against their true images. All work on unit vectors, in pieces of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

_PIECE_ENTRIES = 2**24


def paired_scores(mapped: Tensor, true: Tensor) -> dict[str, float]:
    """Cosine alone rewards a collapsed map, so the three always go together."""
    mapped, true = functional.normalize(mapped.float(), dim=-1), functional.normalize(true.float(), dim=-1)
    return {
        "cosine": float((mapped * true).sum(dim=-1).mean()),
        "recall_at_1": float((nearest(mapped, true).cpu() == torch.arange(len(true))).float().mean()),
        "energy": energy_distance(mapped, true),
    }


def nearest(queries: Tensor, candidates: Tensor) -> Tensor:
    """For each query, the candidate with the highest cosine."""
    candidates = functional.normalize(candidates, dim=-1)
    return torch.cat([(piece @ candidates.T).argmax(dim=1) for _, piece in _pieces(queries, candidates)])


def energy_distance(a: Tensor, b: Tensor) -> float:
    """2 E‖a − b‖ − E‖a − a'‖ − E‖b − b'‖. Every mean leaves out i = j, or true pairs would bias it low."""
    return 2 * _mean_distance(a, b) - _mean_distance(a, a) - _mean_distance(b, b)


def _mean_distance(a: Tensor, b: Tensor) -> float:
    total = 0.0
    for start, piece in _pieces(a, b):
        distances = torch.cdist(piece, b)
        distances.diagonal(start).zero_()
        total += float(distances.sum(dim=1).double().sum())
    return total / (len(a) * len(b) - min(len(a), len(b)))


def _pieces(rows: Tensor, against: Tensor) -> Iterator[tuple[int, Tensor]]:
    size = max(1, _PIECE_ENTRIES // len(against))
    return ((start, rows[start : start + size]) for start in range(0, len(rows), size))
