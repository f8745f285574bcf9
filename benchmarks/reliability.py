"""Whether `fit` is stable with its defaults, and whether its error estimate ranks maps as their true error does.

The last line is a JSON object.
"""

import argparse
import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.stats import spearmanr

import monge_dist
from benchmarks.planted import l2_uvp
from benchmarks.w2 import W2Problem
from monge_dist.core.costs import shadow

COSTS = {
    "quadratic": ("quadratic", {}),
    "cosine": ("cosine", {}),
    "geodesic": ("geodesic", {"cost.damping": 0.99}),
    "pnorm 1.5": ("pnorm", {"cost.p": 1.5}),
    "n ≠ m": (shadow, {}),
}
BARE = {"candidates": ["network"], "column_rules": False}  # so that a bad network stays bad
SHAPES = [(1, 300), (3, 50_000), (40, 2000), (512, 1000)]  # width and rows
TRAININGS = [{"train.steps": 3}, {"train.steps": 25}, {"train.steps": 100}, {"train.steps": 400}]
TRAININGS += [{"train.steps": 100, "map.lr": 3e-4}, {"train.steps": 100, "map.width": 8}]


def clusters(rows: int, width: int, random: np.random.Generator) -> np.ndarray:
    centres = 2 * random.standard_normal((4, width)) + 1
    spread = random.standard_gamma(3, (rows, width)) * random.uniform(0.1, 0.8, width)
    return centres[random.integers(4, size=rows)] + spread


def short_runs(seconds: float) -> Iterator[str]:
    """How each run ended."""
    for seed, (name, (width, rows)) in enumerate((name, shape) for name in COSTS for shape in SHAPES):
        (cost, settings), random = COSTS[name], np.random.default_rng(seed)
        width = max(width, 2) if name in ("cosine", "geodesic") else width
        source, target = clusters(rows, width + 2 * (cost is shadow), random), clusters(rows, width, random)
        with TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()) as log:
            try:
                report = monge_dist.fit(source, target, cost, max_seconds=seconds, out=out, settings=settings).report
                ending, detail = "recovered" if "went back" in log.getvalue() else "clean", f"{report['mismatch']:.4f}"
            except monge_dist.MongeError as error:
                ending, detail = "refused", str(error)
        print(f"{name:<10} width {width:<4} rows {rows:<6} {ending:<10} mismatch {detail}", flush=True)
        yield ending


def estimates_and_errors(data: Path) -> Iterator[tuple[float, float]]:
    for width in (2, 8, 32):
        problem, generator = W2Problem(data / "w2-benchmark", width), torch.Generator().manual_seed(0)
        source, other, x = (problem.source(rows, generator) for rows in (200_000, 200_000, 16_384))
        target, true = problem.true_map(other), problem.true_map(x)
        for settings in TRAININGS:
            with contextlib.suppress(monge_dist.MongeError):  # a map too broken to be returned has no estimate
                transport = monge_dist.fit(source, target, settings=settings | BARE)
                estimate, error = transport.report["estimated_error_percent"], l2_uvp(transport(x), true)
                print(f"w2-{width:<3} estimate {estimate:<8.3g} true {error:<8.3g} {settings}", flush=True)
                yield estimate, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stability", "estimates"])
    parser.add_argument("--seconds", type=float, default=12, help="the budget of each short run")
    parser.add_argument("--data", type=Path, default=os.environ.get("MONGE_DIST_TEST_DATA"))
    options = parser.parse_args()
    if options.only != "stability" and options.data is None:
        parser.error("the estimates need --data, a folder that holds w2-benchmark/")
    result: dict[str, float] = {}
    if options.only != "estimates":
        endings = list(short_runs(options.seconds))
        result |= {ending: endings.count(ending) for ending in ("clean", "recovered", "refused")}
    if options.only != "stability":
        pairs = list(estimates_and_errors(options.data))
        result |= {"maps": len(pairs), "rank_correlation": round(spearmanr(pairs).statistic, 3)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
