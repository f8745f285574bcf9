"""`fit(epsilon=…)` on known entropic plans, beside POT's Sinkhorn in the same time. The last line is a JSON object.

The error is 100 · E‖mean − true mean‖² / Var(ρb), and `variance` the mean conditional variance over the true one.
"""

import argparse
import json
import time
import warnings
from itertools import product

import ot
import torch
from torch import Tensor

import monge_dist
from benchmarks.known_plans import KnownPlan
from monge_dist.config.loading import parse_overrides

_ROWS, _TEST_ROWS, _DRAWS = 500_000, 4096, 16
_MOST_SINKHORN_ROWS = 32_000  # its matrices then take 4 GB each


def _costs(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y).square_().div_(2)


def _potential(x: Tensor, y: Tensor, epsilon: float, start: Tensor) -> Tensor:
    """At y. With the `start` taken out of the costs, POT's fast form stays within fp32."""
    costs, even = _costs(x, y).sub_(start), torch.full((len(x),), 1 / len(x))
    costs -= costs.amin(dim=1, keepdim=True)
    costs -= (least := costs.amin(dim=0))
    with warnings.catch_warnings(action="ignore"):
        _, log = ot.sinkhorn(
            even, even, costs.clamp_(max=60 * epsilon), epsilon, numItermax=200, stopThr=1e-6, log=True
        )
    return start + least + epsilon * log["v"].log()


def sinkhorn_means(x: Tensor, y: Tensor, new: Tensor, epsilon: float, seconds: float) -> tuple[Tensor, int]:
    """On ever more rows, each started from the last, while the next would take no longer than `seconds` by itself."""
    rows, potential = 1000, torch.zeros(1000)
    for _ in range(10):
        potential = _potential(x[:rows], y[:rows], epsilon, potential)
    larger = 4 * rows
    while larger > 1.3 * rows:
        other = -epsilon * ((potential - _costs(x[:rows], y[:rows])) / epsilon).logsumexp(dim=1)
        start = [((other - _costs(piece, x[:rows])) / epsilon).logsumexp(dim=1) for piece in y[:larger].split(1024)]
        rows, started = larger, time.perf_counter()
        potential = _potential(x[:rows], y[:rows], epsilon, -epsilon * torch.cat(start))
        larger = min(round(rows * min(3, (seconds / (time.perf_counter() - started)) ** 0.5)), _MOST_SINKHORN_ROWS)
    return ((potential - _costs(new, y[:rows])) / epsilon).softmax(dim=1) @ y[:rows], rows


def measure(dim: int, epsilon: float, options: argparse.Namespace) -> dict[str, float]:
    plan, generator = KnownPlan(dim, epsilon, options.seed), torch.Generator().manual_seed(options.seed + 1)
    x, y, new = plan.source(_ROWS, generator), plan.target(_ROWS, generator), plan.source(_TEST_ROWS, generator)
    (mean, variance), settings = plan.moments(new), parse_overrides(options.set)

    def error(found: Tensor) -> float:
        return float(100 * (found - mean).square().sum(dim=1).mean() / y.var(dim=0).sum())

    transport = monge_dist.fit(x, y, epsilon=epsilon, max_seconds=options.seconds, settings=settings)
    spread = transport.sample(new, _DRAWS, seed=0).var(dim=1).sum(dim=1)
    found = {"error": error(transport.mean(new)), "variance": float(spread.mean() / variance.mean())}
    found |= {"bank": transport.description.stochastic.bank, "steps": transport.saved.step}
    if not options.alone:
        peer, found["sinkhorn_rows"] = sinkhorn_means(x, y, new, epsilon, options.seconds)
        found["sinkhorn_error"] = error(peer)
    return {key: float(f"{value:.4g}") for key, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 16, 64])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.1, 1, 10])
    parser.add_argument("--seconds", type=float, default=120, help="for each of the two")
    parser.add_argument("--seed", type=int, default=0, help="of the plans; the defaults were chosen on 1")
    parser.add_argument("--alone", action="store_true", help="leave out Sinkhorn")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a default")
    options, results = parser.parse_args(), {}
    for dim, epsilon in product(options.dims, options.epsilons):
        name, found = f"d={dim} ε={epsilon:g}", measure(dim, epsilon, options)
        results[name] = found
        print(f"{name:<12}", found, flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
