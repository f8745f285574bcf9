"""The scores and charts of maps' outputs on the same held-out pairs, beside the unpaired baselines."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monge_dist.apps.text_to_image.training import embedding_problem
from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, rechunk
from monge_dist.data.batches import to_tensor
from monge_dist.data.manifest import PartName
from monge_dist.data.shard_reader import ShardSet
from monge_dist.metrics import charts
from monge_dist.metrics.baselines import KERNEL_ROWS, gaussian_map, kernel_map
from monge_dist.metrics.draws import COPY_COSINE, ContentScorer, copy_scores, draw_scores
from monge_dist.metrics.estimates import Estimate, Scores, values_of
from monge_dist.metrics.paired import PairedScorer
from monge_dist.metrics.report import Report

_SETTINGS = {"gaussian": 0.1, "kernel": 0.1}  # the covariances' shrinkage, and the kernel regression's ridge
_SWEEPS = {"gaussian": (0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9), "kernel": (0.0001, 0.01, 0.1, 1, 10)}
_CHECKED_OUTPUTS = 500  # of each map, for copies
_CHECKED_IMAGES = {"cpu": 100_000, "cuda": 4_000_000}


class Comparison:
    """It writes into the report `found`. Outputs are draws [pairs, n, dim], and a deterministic map has one."""

    def __init__(self, pairs: Rows, shards: ShardSet, device: torch.device, found: Report) -> None:
        self.shards, self.found = shards, found
        self.texts, self.images = (functional.normalize(to_tensor(pairs[side], device)) for side in ("text", "image"))
        self.scorer, self.content = PairedScorer(self.images), None
        if "caption" in pairs:
            with found.attempt("content"):
                self.content = ContentScorer(np.asarray(pairs["caption"]).tolist(), self.scorer)

    def score(self, draws: Tensor) -> Scores:
        first = functional.normalize(draws[:, 0])
        scores = self.scorer(first) | draw_scores(draws, self.images) | (self.content(first) if self.content else {})
        return scores | {"cosine_unrelated": Estimate.of_mean((first * self.texts.roll(1, 0)).sum(dim=1))}

    def compare(self, mapped: dict[str, Tensor], sweep: bool) -> dict[str, Tensor]:
        """Returns each map's first draws, and the baselines', as unit vectors."""
        found, images, baselines, unpaired = self.found, self.images, self._unpaired_baselines(), {}
        for name, baseline in baselines.items():
            with found.attempt(name):
                unpaired[name] = baseline(_SETTINGS[name])[:, None]
        ours = {name: draws for name, draws in mapped.items() if name.startswith("ours")}
        all_draws = ours | {"identity": self.texts[:, None]} | unpaired | mapped
        for name, draws in (all_draws | {"true": images[:, None]}).items():
            with found.attempt(f"the scores of {name}"):
                found.scores[name] = self.score(draws)
        outputs = {name: functional.normalize(draws[:, 0]) for name, draws in all_draws.items()}
        with found.attempt("copies"):
            self._look_for_copies(outputs | {"true": images})
        found.facts |= {
            "held_out_pairs": len(images),
            "gaussian_shrink": _SETTINGS["gaussian"],
            "kernel_ridge": _SETTINGS["kernel"],
        }
        found.notes.append("“identity” is the raw text embedding, and “true” the image's own. ± gives a 95 % interval.")

        curves = {name: [scores] for name, scores in found.scores.items() if name not in ("identity", "true")}
        for name, values in _SWEEPS.items() if sweep else ():
            with found.attempt(f"the sweep of {name}"):
                curves[name] = [self.scorer(baselines[name](value)) for value in values]
                swept = [{"setting": value} | values_of(s) for value, s in zip(values, curves[name], strict=True)]
                found.details.setdefault("sweep", {})[name] = swept
        self._draw(outputs, curves)
        return outputs

    def _look_for_copies(self, outputs: dict[str, Tensor]) -> None:
        device, part = self.images.device, self.shards.part("image", ["image"])
        if not len(part):
            raise MongeError(f"{self.shards} has no training images")
        parts = [part, self.shards.part("pairs", ["image"])] if self.shards.manifest.kept_pairs else [part]
        most = _CHECKED_IMAGES[device.type]
        chunks = rechunk((rows for own in parts for rows in own.spread_blocks(most)), 4096)
        checked = {name: output[:_CHECKED_OUTPUTS] for name, output in outputs.items()}
        for name, scores in copy_scores(checked, (to_tensor(rows["image"], device) for rows in chunks)).items():
            self.found.scores.setdefault(name, {}).update(scores)
        which = "a training image" if len(part) <= most else f"one of about {most:,} training images"
        self.found.notes.append(f"A copy has a cosine above {COPY_COSINE} with {which}.")

    def _draw(self, outputs: dict[str, Tensor], curves: dict[str, list[Scores]]) -> None:
        clouds = {name: output.cpu().numpy() for name, output in outputs.items()}
        cosines = {
            title: {name: (output * others).sum(dim=1).cpu().numpy() for name, output in outputs.items()}
            for title, others in (("the true image", self.images), ("an unrelated caption", self.texts.roll(1, 0)))
        }
        self.found.draw(
            "pca",
            "Each map's outputs over the true images, in grey, on those images' two principal axes.",
            lambda: charts.principal_plane(self.images.cpu().numpy(), clouds),
        )
        self.found.draw(
            "cosines",
            "Each map's output against its own image, and another caption.",
            lambda: charts.cosine_histograms(cosines),
        )
        self.found.draw(
            "tradeoff",
            "A map that averages images gains cosine and loses the distribution.",
            lambda: charts.cosine_against_energy(curves),
        )

    def _unpaired_baselines(self) -> dict[str, Callable[[float], Tensor]]:
        """Each maps the texts, given its setting."""
        moments, texts = cache(lambda: embedding_problem(self.shards).moments), self.texts

        @cache
        def sample(side: PartName) -> Tensor:
            rows = self.shards.part(side, [side]).scattered_sample(KERNEL_ROWS)
            return functional.normalize(to_tensor(rows[side], texts.device))

        return {
            "gaussian": lambda shrink: finite(gaussian_map(*moments(), shrink, texts)),
            "kernel": lambda ridge: finite(kernel_map(sample("text"), sample("image"), ridge, texts)),
        }


def finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise MongeError("its output is not finite")
    return output
