"""Scores of mapped captions against their true images. All work on unit vectors, in pieces of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.core.hashing import vector_hashes
from monge_dist.metrics.estimates import Estimate, Scores

MOST_COMPARED_ROWS = 10_000  # a random sample of a larger set, so that the time grows only in step with its size
_NEIGHBOURS = 5
_PIECE_ENTRIES = 2**22


class PairedScorer:
    """Cosine alone rewards a collapsed map, so the scores always go together."""

    def __init__(self, true: Tensor) -> None:
        self.true = functional.normalize(true.float())
        # A photo with several captions is one candidate.
        _, firsts, owners = np.unique(vector_hashes(self.true.cpu().numpy()), return_index=True, return_inverse=True)
        self.candidates, self.owners = self.true[torch.from_numpy(firsts)], torch.from_numpy(owners).to(true.device)
        self.sample = torch.randperm(len(true), generator=torch.Generator().manual_seed(0))[:MOST_COMPARED_ROWS]
        sampled, neighbours = self.true[self.sample], min(_NEIGHBOURS, len(self.sample) - 1)
        found = [(d.sum(dim=1), d.topk(neighbours + 1, largest=False)[0][:, -1]) for d in _distances(sampled, sampled)]
        self.distances_within, self.radii = map(torch.cat, zip(*found, strict=True))

    def __call__(self, mapped: Tensor) -> Scores:
        mapped = functional.normalize(mapped.to(self.true))
        scores = {"cosine": Estimate.of_mean((mapped * self.true).sum(dim=1))}
        ranks = self._ranks(mapped[self.sample])
        scores |= {f"recall_at_{k}": Estimate.of_share(ranks < k) for k in (1, 5, 10)}
        return scores | self._distribution_scores(mapped[self.sample], self.true[self.sample])

    def _ranks(self, queries: Tensor) -> Tensor:
        """How many of all the images are nearer to each query than its own."""
        ranks = []
        for start, piece in pieces(queries, self.candidates):
            cosines, own = piece @ self.candidates.T, self.owners[self.sample[start : start + len(piece)]]
            ranks.append((cosines > cosines.gather(1, own[:, None])).sum(dim=1))
        return torch.cat(ranks)

    def _distribution_scores(self, a: Tensor, b: Tensor) -> Scores:
        """Precision and coverage as Naeem et al. (2020) define them. The energy distance leaves out i = j."""
        across, is_covered = a.new_zeros(len(a), dtype=torch.float64), a.new_zeros(len(b), dtype=torch.bool)
        is_realistic = []
        for start, piece in pieces(a, b):
            distances = torch.cdist(piece, b)
            inside = distances <= self.radii
            is_realistic.append(inside.any(dim=1))
            is_covered |= inside.any(dim=0)
            distances.diagonal(start).zero_()  # true pairs would bias the energy distance low
            across[start : start + len(piece)] += distances.sum(dim=1)
            across += distances.sum(dim=0)
        within = torch.cat([distances.sum(dim=1) for distances in _distances(a, a)])
        energy = Estimate.of_mean((across - within - self.distances_within) / (len(a) - 1))
        return {
            "energy": Estimate(energy.value, 2 * (energy.margin or 0)),  # each row counts twice in a U-statistic
            "precision": Estimate.of_share(torch.cat(is_realistic)),
            "coverage": Estimate.of_share(is_covered),
        }


def nearest(queries: Tensor, candidates: Tensor) -> Tensor:
    """For each query, the candidate with the highest cosine."""
    candidates = functional.normalize(candidates, dim=-1)
    return torch.cat([(piece @ candidates.T).argmax(dim=1) for _, piece in pieces(queries, candidates)])


def sliced_wasserstein(a: Tensor, b: Tensor, directions: int = 256) -> float:
    """Between [N, d] and [M, d]: the root mean square, over random directions, of the Wasserstein-2 distance."""
    rows = min(len(a), len(b))
    lines = functional.normalize(torch.randn(directions, a.shape[1], generator=torch.Generator().manual_seed(0)))
    a, b = ((lines @ side[:rows].float().cpu().T).sort().values for side in (a, b))
    return float((a - b).square().mean().sqrt())


def _distances(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    for start, piece in pieces(a, b):
        distances = torch.cdist(piece, b)
        distances.diagonal(start).zero_()
        yield distances


def pieces(rows: Tensor, against: Tensor) -> Iterator[tuple[int, Tensor]]:
    size = max(64, _PIECE_ENTRIES // len(against))
    return ((start, rows[start : start + size]) for start in range(0, len(rows), size))
