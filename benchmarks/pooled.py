"""The pooled map on `clip-products`: how it scales with the batch, and how soon it is good. The last line is JSON."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from benchmarks.harness import data_parser, trainer_for
from monge_dist.config.build import BuildSpec
from monge_dist.evaluation.estimates import values_of
from monge_dist.evaluation.metrics import PairedScorer
from monge_dist.run.build import build

GOOD_COSINE, GOOD_ENERGY = 0.875, 0.001
PUBLISHED = "start.kind=none data.noise=0 data.target_noise=0 map.updates=10 map.lr=1e-4 potential.lr=1e-4 "
PUBLISHED += "train.batch=225 train.schedule=constant train.warmup=0 train.ema=0.999 train.steps=1000000 "
PUBLISHED += "optimizer.betas=[0.9,0.999] optimizer.weight_decay=0.01 optimizer.clip=0.5"


class Products:
    def __init__(self, data: Path, scratch: str) -> None:
        text, image = (str(data / f"clip-products/train_{side}.npy") for side in ("text", "image"))
        build(BuildSpec(text_emb=text, image_emb=image, unpaired=True), scratch)
        self.settings = [f"data.shards={scratch}", "engine.kind=single"]
        self.x, y = (torch.from_numpy(np.load(data / f"clip-products/test_{side}.npy")) for side in ("text", "image"))
        self.scorer = PairedScorer(y)

    def score(self, transport: nn.Module) -> dict[str, float]:
        scores = values_of(self.scorer(transport.cpu()(self.x)))
        return {name: float(f"{scores[name]:.3g}") for name in ("cosine", "recall_at_1", "energy")}

    def train(self, *overrides: str) -> dict[str, float]:
        with trainer_for("embeddings", [*self.settings, *overrides]) as trainer:
            trainer.run()
            return self.score(trainer.result()[0]["map"])

    def seconds_until_good(self, overrides: list[str], limit: float) -> dict[str, object]:
        """From the start of set-up. Scoring, after each tenth more of the rounds so far, is not counted."""
        started, scoring = time.perf_counter(), 0.0
        with trainer_for("embeddings", [*self.settings, *overrides]) as trainer:
            while True:
                for _ in range(max(2, trainer.step // 10)):
                    trainer.run_round()
                    trainer.progress = trainer.step / trainer.recipe.train.steps
                paused = time.perf_counter()
                seconds, scores = paused - started - scoring, self.score(trainer.average.network["map"])
                is_good = scores["cosine"] >= GOOD_COSINE and scores["energy"] <= GOOD_ENERGY
                if is_good or seconds > limit or trainer.progress >= 1:
                    return {"reached": is_good, "seconds": round(seconds, 1), "rounds": trainer.step} | scores
                scoring += time.perf_counter() - paused


def batch_scaling(products: Products) -> dict[str, dict[str, float]]:
    """Every run sees the same number of samples, at the rates times the batch's growth to some power."""
    results = {}
    for growth, power in [(1, 0), *((growth, power) for growth in (4, 16) for power in (0, 0.5, 1))]:
        rates = [f"map.lr={1e-3 * growth**power}", f"potential.lr={6e-4 * growth**power}"]
        name = f"{growth}× batch, power {power}"
        results[name] = products.train(f"train.batch={256 * growth}", f"train.steps={640 // growth}", *rates)
        print(name, results[name], flush=True)
    return results


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("what", choices=["batch", "time"])
    parser.add_argument("--limit", type=float, default=300, help="seconds after which the published settings give up")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        products = Products(options.data, scratch)
        if options.what == "batch":
            print(json.dumps(batch_scaling(products)))
            return
        products.seconds_until_good([], 0)  # the imports, which both would pay
        ours, published = (products.seconds_until_good(more, options.limit) for more in ([], PUBLISHED.split()))
        print(
            json.dumps(
                {"ours": ours, "published": published, "ratio": round(published["seconds"] / ours["seconds"], 1)}
            )
        )


if __name__ == "__main__":
    main()
