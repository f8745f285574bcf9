"""Conditional and unbalanced maps, with `fit`'s defaults. The last line is a JSON object.

dose:     a planted response, at doses between the trained ones, against a linear map fitted to that very dose
sachs:    one map from the control to eight treatments, against eight fits
cells:    day 4, foretold from days 3 and 7
clusters: five whose shares reverse
growth:   the masses on `hematopoiesis`, against POT's unbalanced solver
updates:  the time of an update, against a plain map's
"""

import argparse
import json
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import ot
import torch
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr

import monge_dist
from benchmarks.harness import data_parser
from benchmarks.planted import gaussian_map, l2_uvp
from monge_dist.config.loading import parse_overrides
from monge_dist.launch.fit import plan_fit

Fit = Callable[..., Any]


def response(x: np.ndarray, dose: Any, seed: int = 0) -> np.ndarray:
    """The gradient of a convex function at every dose. Its steps grow and move with the dose, and not linearly."""
    random, dose = np.random.default_rng([seed, 1]), np.reshape(dose, (-1, 1))
    directions = np.linalg.qr(random.standard_normal((x.shape[1],) * 2))[0][: -(-x.shape[1] // 2)]
    steps = (0.5 + 2 * dose) * np.tanh(3 * (x @ directions.T + dose - 0.5))
    return x + np.sqrt(0.2 + dose) * random.standard_normal(x.shape[1]) + steps @ directions


def reversing_clusters(rows: int, dim: int, seed: int) -> tuple[np.ndarray, ...]:
    """Each side's rows, the source's clusters, the centres, and each cluster's true growth."""
    random, shares = np.random.default_rng(seed), np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    centres = 8 * np.linalg.qr(random.standard_normal((dim, 5)))[0].T
    own, theirs = (random.choice(5, rows, p=p) for p in (shares, shares[::-1]))
    x, y = (centres[labels] + random.standard_normal((rows, dim)) for labels in (own, theirs))
    return x, y + 0.3, own, centres + 0.3, shares[::-1] / shares


def energy(a: Any, b: np.ndarray) -> float:
    a, b = np.asarray(a, float)[:3000], b[:3000]
    return float(2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean())


def dose(fit: Fit, options: argparse.Namespace) -> dict:
    random, found = np.random.default_rng(options.seed), {}
    x, other, new, fresh = random.standard_normal((4, 30_000, 8))
    for name, doses in {"six doses": random.integers(6, size=30_000) / 5, "any dose": random.random(30_000)}.items():
        transport = fit(x, response(other, doses, options.seed), target_condition=doses, max_seconds=90)
        for between in (0.1, 0.3, 0.5, 0.7, 0.9):
            true, target = (torch.tensor(response(rows, between, options.seed)) for rows in (new, fresh))
            linear = l2_uvp(gaussian_map(torch.tensor(x), target, torch.tensor(new)), true)
            found[f"{name}, at {between}"] = {"ours": l2_uvp(transport(new, between), true), "linear": linear}
    return found


def sachs(fit: Fit, options: argparse.Namespace) -> dict:
    table = np.loadtxt(options.data / "sachs/sachs.tsv", skiprows=1)
    flags, kinds = np.unique(table[:, 11:], axis=0, return_inverse=True)
    control = next(n for n, own in enumerate(flags) if own[0] == own.sum() == 1)
    found = {}
    for most, splits in ((None, 3), (50, 10)):
        results = []
        for split in range(splits):
            random = np.random.default_rng([options.seed, split])
            rows = {kind: random.permutation(table[kinds == kind, :11]) for kind in range(len(flags))}
            parts = {kind: np.split(own, [round(0.7 * len(own))]) for kind, own in rows.items()}
            (x, new), started = parts.pop(control), time.perf_counter()
            targets = {f"treatment {kind}": (own[:most], held) for kind, (own, held) in parts.items()}
            labels = [name for name, (own, _) in targets.items() for _ in own]
            joint = fit(x, np.concatenate([own for own, _ in targets.values()]), target_condition=labels)
            middle = time.perf_counter()
            apart = {name: fit(x, own) for name, (own, _) in targets.items()}
            seconds = middle - started, time.perf_counter() - middle
            errors = [(energy(joint(new, n), held), energy(apart[n](new), held)) for n, (_, held) in targets.items()]
            results.append([*np.mean(errors, axis=0), *seconds])
        names = ("energy", "energy_apart", "seconds", "seconds_apart")
        found[f"{most or 'all'} rows"] = dict(zip(names, np.mean(results, axis=0).tolist(), strict=True))
    return found


def cells(fit: Fit, options: argparse.Namespace) -> dict:
    random = np.random.default_rng(options.seed)
    days = {day: random.permutation(np.load(options.data / f"cells/day_{day}.npy")) for day in (2, 3, 4, 7)}
    new, x = np.split(days[2], [2000])
    labels = np.repeat([3, 7], [len(days[3]), len(days[7])])
    transport = fit(x, np.concatenate([days[3], days[7]]), target_condition=labels)
    early, late = (gaussian_map(*map(torch.tensor, (x, days[day], new))) for day in (3, 7))
    outputs = {"ours": transport(new, 4), "day 3": days[3], "day 7": days[7], "linear": early.lerp(late, 0.25)}
    return {"energy": {name: energy(rows, days[4]) for name, rows in outputs.items()}}


def clusters(fit: Fit, options: argparse.Namespace) -> dict:
    found = {}
    for rows, dim in ((2000, 10), (20_000, 10), (5000, 50)):
        x, y, labels, centres, growth = reversing_clusters(2 * rows, dim, options.seed)
        transport, new, labels = fit(x[:rows], y[:rows], unbalanced=True), x[rows:], labels[rows:]
        masses = np.bincount(labels, transport.mass(new)) / np.bincount(labels)
        stay = np.mean(cdist(transport(new), centres).argmin(axis=1) == labels)
        found[f"{rows} x {dim}"] = {"stay": stay, "worst_mass_error": np.abs(masses / growth - 1).max()}
    return found


def growth(fit: Fit, options: argparse.Namespace) -> dict:
    table = np.loadtxt(options.data / "hematopoiesis/mouse_hematopoiesis.csv", delimiter=",", skiprows=1)
    found = {}
    for first, second in ((0, 1), (1, 2), (0, 2)):
        x, y = (table[table[:, 0] == time, 1:] for time in (first, second))
        transport = fit(x, y, unbalanced=True)
        tau, (a, b) = transport.description.tau, (np.full(len(side), 1 / len(side)) for side in (x, y))
        plan = ot.sinkhorn_unbalanced(a, b, ot.dist(x, y) / 2, tau / 20, tau, reg_type="kl", stopThr=1e-4)
        masses = plan @ (b / plan.sum(axis=0)) / a
        found[f"{first} to {second}"] = {"tau": tau, "rank_correlation": spearmanr(transport.mass(x), masses)[0]}
    return found


def updates(_: Fit, options: argparse.Namespace) -> dict:
    from monge_dist.engines.world import World
    from monge_dist.launch.session import open_trainer

    random, found = np.random.default_rng(0), {}
    (x, y), doses = random.standard_normal((2, 30_000, 8)), random.integers(8, size=30_000)
    kinds: dict[str, tuple[dict, dict]] = {
        "plain": ({}, {}),
        "conditional": ({"target_condition": doses}, {}),
        "unbalanced": ({}, {"unbalanced": True}),
    }
    for name, solver in {"two_way": {}, "saddle": {"objective": "saddle"}, "entropic": {"epsilon": 2}}.items():
        sizes, seconds = {"map.width": 64, "potential.width": 64, "train.batch": 512}, dict.fromkeys(kinds, np.inf)
        for kind, (data, keys) in [*kinds.items()] * 2:
            settings = sizes | solver | keys | {"candidates": ["network"], "log.trackers": []}
            with TemporaryDirectory() as out:
                plan, _ = plan_fit({"source": x, "target": y} | data, None, settings, out, time.time(), True)
                with open_trainer(plan, World(torch.device("cpu"))) as (trainer, _):
                    for rounds in (16, 80):
                        started = time.perf_counter()
                        for _ in range(rounds):
                            trainer.run_round()
                    seconds[kind] = min(seconds[kind], time.perf_counter() - started)
        found[name] = {kind: own / seconds["plain"] for kind, own in seconds.items()}
    return found


def main() -> None:
    parts = {part.__name__: part for part in (dose, sachs, cells, clusters, growth, updates)}
    parser = data_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=0, help="of the samples; the defaults were chosen on 1")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a default")
    options, results = parser.parse_args(), {}

    def fit(*sides: Any, **keys: Any) -> Any:
        return monge_dist.fit(*sides, **keys, settings=parse_overrides(options.set))

    for name in options.parts:
        rows = parts[name](fit, options).items()
        results[name] = {row: {key: float(f"{value:.4g}") for key, value in own.items()} for row, own in rows}
        for row, own in results[name].items():
            print(f"{name:<9}{row:<20}", own, flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
