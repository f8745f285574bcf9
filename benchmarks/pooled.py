"""The pooled map on `clip-products`: how it scales with the batch, and how soon it is good. The last line is JSON."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.harness import data_parser, trainer_for
from monge_dist.config.build import BuildSpec
from monge_dist.config.loading import load_recipe
from monge_dist.config.scaling import LEAST_STEPS, raised_rates, settings_for_gpus
from monge_dist.launch.build import build
from monge_dist.metrics.estimates import values_of
from monge_dist.metrics.paired import PairedScorer

GOOD_COSINE, GOOD_ENERGY = 0.875, 0.001
PUBLISHED = "start.kind=none data.noise=0 data.target_noise=0 map.updates=10 map.lr=1e-4 potential.lr=1e-4 "
PUBLISHED += "train.batch=225 train.schedule=constant train.warmup=0 train.ema=0.999 train.steps=1000000 "
PUBLISHED += "optimizer.betas=[0.9,0.999] optimizer.weight_decay=0.01 optimizer.clip=0.5"
HELD_OUT, AXES = 2000, 48
MINIATURE = "engine.kind=single engine.precision=fp32 map.width=64 potential.width=64"
# The batch, the steps and a multiple of the rates: those of `embeddings`, and many small steps as `cc3m` takes.
# From the small batch, a growth of 256 is affordable.
SCHEDULES = {"short": (256, 600, 1.0), "long": (256, 2400, 0.25), "long-small": (32, 2400, 0.25)}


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


class Miniature:
    """The training rows alone, on their leading principal axes, so that large batches are cheap and no pair is seen."""

    def __init__(self, data: Path, scratch: str) -> None:
        random, sides = torch.Generator().manual_seed(0), []
        for side in ("text", "image"):
            rows = functional.normalize(torch.from_numpy(np.load(data / f"clip-products/train_{side}.npy")).float())
            sides.append(rows[torch.randperm(len(rows), generator=random)])
        axes = torch.linalg.svd(torch.cat([rows[HELD_OUT:] for rows in sides]), full_matrices=False).Vh[:AXES].T
        x, y = (functional.normalize(rows @ axes) for rows in sides)
        np.save(text := f"{scratch}/text.npy", x[HELD_OUT:].numpy())
        np.save(image := f"{scratch}/image.npy", y[HELD_OUT:].numpy())
        build(BuildSpec(text_emb=text, image_emb=image, unpaired=True), f"{scratch}/shards")
        self.settings = [f"data.shards={scratch}/shards", *MINIATURE.split()]
        self.x, self.scorer = x[:HELD_OUT], PairedScorer(y[:HELD_OUT])

    def energy(self, batch: int, steps: int, rate: float) -> float:
        """`rate` is a multiple of the recipe's rates."""
        recipe = load_recipe("embeddings", self.settings)
        values = {"train.batch": batch, "train.steps": steps, **raised_rates(recipe, (), rate)}
        with trainer_for("embeddings", [*self.settings, *_words(values)]) as trainer:
            trainer.run()
            return float(f"{self.scorer(trainer.result()[0]['map'].cpu()(self.x))['energy'].value:.2g}")


def compare_rules(miniature: Miniature, schedule: str, growths: list[int]) -> dict[str, float]:
    """The steps fall by some power of the growth, or stop at `LEAST_STEPS`. The rates rise by its root, or by all."""
    (batch, steps, rate), results = SCHEDULES[schedule], {}
    for growth in growths:
        root, capped = growth**0.5, min(growth**0.5, steps / LEAST_STEPS)
        trials = [*((growth**power, root) for power in (1, 0.75, 0.5)), (capped, capped)]
        trials += [(growth, growth)] * (steps / growth >= LEAST_STEPS)
        for fewer, faster in dict.fromkeys(trials):
            name = f"{growth}× batch, {math.ceil(steps / fewer)} steps, {faster:g}× rates"
            results[name] = miniature.energy(batch * growth, math.ceil(steps / fewer), rate * faster)
            print(name, results[name], flush=True)
    return results


def follow_rule(products: Products, counts: list[int]) -> dict[int, dict[str, float]]:
    """What so many GPUs would learn, computed in one process."""
    recipe, results = load_recipe("embeddings", products.settings), {}
    for gpus in counts:
        settings = settings_for_gpus(recipe, (), gpus)
        results[gpus] = settings | products.train(*_words(settings))
        print(gpus, results[gpus], flush=True)
    return results


def _words(values: Mapping[str, float]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("what", choices=["batch", "rules", "gpus", "time"])
    parser.add_argument("--growths", type=int, nargs="+", default=[1, 8], help="of the batch, or numbers of GPUs")
    parser.add_argument("--schedule", choices=SCHEDULES, default="short", help="for `rules`")
    parser.add_argument("--limit", type=float, default=300, help="seconds after which the published settings give up")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.what == "rules":
            print(json.dumps(compare_rules(Miniature(options.data, scratch), options.schedule, options.growths)))
            return
        products = Products(options.data, scratch)
        if options.what == "batch":
            print(json.dumps(batch_scaling(products)))
            return
        if options.what == "gpus":
            print(json.dumps(follow_rule(products, options.growths)))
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
