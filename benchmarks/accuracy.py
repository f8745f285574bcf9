"""L2-UVP of `monge_dist.fit` with its defaults, on problems whose Monge map is known.

Problems: w2-D for the public benchmark at width D, `skewed` and `sphere`. The last line is a JSON object.
"""

import argparse
import json
import os
import time
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional

import monge_dist
from benchmarks.planted import Problem, SkewedProblem, SphereProblem, gaussian_map, l2_uvp
from benchmarks.w2 import W2Problem
from monge_dist.config.loading import parse_overrides

PROBLEMS = [*(f"w2-{2**power}" for power in range(1, 8)), "skewed", "sphere"]
TEST_ROWS = 16_384


def open_problem(name: str, data: Path | None) -> Problem:
    if not name.startswith("w2-"):
        return {"skewed": SkewedProblem, "sphere": SphereProblem}[name]()
    if data is None:
        raise SystemExit(f"{name} needs the benchmark's files: pass --data, a folder that holds w2-benchmark/")
    return W2Problem(data / "w2-benchmark", int(name.removeprefix("w2-")))


def measure(name: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    problem, generator = open_problem(name, options.data), torch.Generator().manual_seed(seed)
    rows = options.rows or (200_000 if name == "sphere" else 1_000_000)
    source, target = problem.source(rows, generator), problem.true_map(problem.source(rows, generator))
    x = problem.source(TEST_ROWS, generator)
    true, baseline = problem.true_map(x), gaussian_map(source, target, x)
    started = time.perf_counter()
    transport = monge_dist.fit(
        source,
        target,
        "cosine" if name == "sphere" else "quadratic",
        max_seconds=options.seconds or (90 if name == "skewed" else 300),
        seed=seed,
        settings=parse_overrides(options.set),
    )
    return {
        "seconds": time.perf_counter() - started,
        "steps": transport.saved.step,
        "l2_uvp": l2_uvp(transport(x), true),
        "estimate": transport.report["estimated_error_percent"],
        "gaussian_map": l2_uvp(functional.normalize(baseline) if name == "sphere" else baseline, true),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--seconds", type=float, help="the budget of each fit (default: 300, and 90 for skewed)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each row is their median")
    parser.add_argument("--rows", type=int, help="samples a side (default: a million, and 200,000 for sphere)")
    parser.add_argument("--data", type=Path, default=os.environ.get("MONGE_DIST_TEST_DATA"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a default")
    options = parser.parse_args()
    results = {}
    for name in options.problems:
        runs = [measure(name, seed, options) for seed in options.seeds]
        results[name] = {key: float(f"{median(run[key] for run in runs):.3g}") for key in runs[0]}
        print(f"{name:<8}", *(f"{key} {value:<8}" for key, value in results[name].items()), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
