"""Scores of what a map draws for a caption: how well it foretells the image, its variety, its content, its copies."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.metrics.estimates import Estimate, Scores
from monge_dist.metrics.paired import PairedScorer, pieces

COPY_COSINE = 0.99


def draw_scores(draws: Tensor, true: Tensor) -> Scores:
    """Of `draws` [B, n, dim]. The energy score is E‖a − y‖ − ½ E‖a − a′‖, and lower is better."""
    draws, count = functional.normalize(draws, dim=2), draws.shape[1]
    apart = torch.cdist(draws, draws).sum(dim=(1, 2)) / (count * (count - 1)) if count > 1 else 0 * true[:, 0]
    misses = (draws - functional.normalize(true)[:, None]).norm(dim=2).mean(dim=1)
    return {"energy_score": Estimate.of_mean(misses - apart / 2), "spread": Estimate.of_mean(apart)}


def copy_scores(outputs: dict[str, Tensor], training: Iterable[Tensor]) -> dict[str, Scores]:
    """By map: the cosine of its unit vectors with the nearest `training` image, and how many are copies of it."""
    queries = torch.cat(list(outputs.values()))
    highest = queries.new_full((len(queries),), -1)
    for images in map(functional.normalize, training):
        highest = highest.maximum(torch.cat([(piece @ images.T).amax(dim=1) for _, piece in pieces(queries, images)]))
    return {
        name: {"nearest_training": Estimate.of_mean(own), "copies": Estimate.of_share(own > COPY_COSINE)}
        for name, own in zip(outputs, highest.split(list(map(len, outputs.values()))), strict=True)
    }


class ContentScorer:
    """How well the caption of the nearest real image, other than the prompt's own, agrees with the prompt.

    That is the cosine of their TF-IDF word vectors, so it owes nothing to the CLIP model that the map was trained on.
    """

    def __init__(self, captions: Sequence[str], images: PairedScorer) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.words, self.images = TfidfVectorizer(token_pattern=r"\w+").fit_transform(captions), images

    def __call__(self, mapped: Tensor) -> Scores:
        rows, true, owners = self.images.sample, self.images.true, self.images.owners
        nearest = [
            (piece @ true.T).masked_fill(owners[rows[start : start + len(piece)], None] == owners, -2).argmax(dim=1)
            for start, piece in pieces(functional.normalize(mapped[rows]), true)
        ]
        agreement = self.words[rows.numpy()].multiply(self.words[torch.cat(nearest).cpu().numpy()]).sum(axis=1)
        return {"content": Estimate.of_mean(torch.from_numpy(np.asarray(agreement).ravel()))}
