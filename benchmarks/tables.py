"""`monge_dist.fit` with its defaults on ordinary tables. The last line is a JSON object.

planted: its error and its estimate, against the best closed form in hindsight
real:    the sliced Wasserstein distance to held-out target rows, against POT's transports
special: dry days, a wide table, and a steep map under `pnorm`
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ot
from sklearn.datasets import load_breast_cancer, load_digits

import monge_dist
from benchmarks.harness import data_parser, timed
from benchmarks.planted_tables import SETS, Planted, closed_forms, names_of, planted
from monge_dist.config.loading import parse_overrides

_WIDE = """
import numpy as np, monge_dist
x, y, new = np.random.default_rng(0).standard_normal((3, 2000, 4096), np.float32)
assert float((monge_dist.fit(x, y + 1)(new) - (new + 1)).square().mean()) < 0.01
"""


def _fit(x: np.ndarray, y: np.ndarray, options: argparse.Namespace, **more: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return monge_dist.fit(x, y, settings=parse_overrides(options.set), **more), time.perf_counter() - started


def on_planted(options: argparse.Namespace) -> dict[str, Any]:
    misses: dict[str, list[str]] = {"twice": [], "quarter": [], "3x": [], "10x": [], "interval": []}
    counts = dict.fromkeys(misses, 0)
    for name in filter(re.compile(options.only).search, names_of(options.problems)):
        problem = planted(name, options.problems, options.data)
        best, form = min((problem.error(mapped), form) for form, mapped in closed_forms(problem))
        transport, seconds = _fit(problem.x, problem.y, options)
        error, report = problem.error(transport(problem.new).numpy()), transport.report
        estimate, low, high = (report.get(f"estimated_error_{key}", np.nan) for key in ("percent", "low", "high"))
        (rows, dim), ratio = problem.x.shape, max(error / estimate, estimate / error)
        is_bent = name.endswith(("bent", "columns")) and rows >= 10_000 and 1 < dim <= 100
        checks = {"twice": error <= 2 * best + 0.5, "interval": low <= error <= high}
        checks |= {"quarter": error <= best / 4} if is_bent else {}
        checks |= {"3x": ratio <= 3, "10x": ratio <= 10} if max(error, estimate) > 1 else {}
        for check, passed in checks.items():
            counts[check] += 1
            misses[check] += [name] * (not passed)
        failed = " ".join(check for check, passed in checks.items() if not passed)
        print(
            f"{name:<26} {seconds:4.0f} s  error {error:<7.3g} best {best:<7.3g} estimate {estimate:<7.3g}",
            f"({low:.2g} to {high:.2g})  {report.get('winner')} | {form}  {failed and f'MISSED {failed}'}",
            flush=True,
        )
    return {check: {"of": counts[check], "missed": missed} for check, missed in misses.items()}


def _climate(data: Path, name: str) -> np.ndarray:
    return np.loadtxt(data / f"climate/{name}.csv", delimiter=",", skiprows=1)


def real_tables(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    yield "cells", np.load(data / "cells/day_2.npy"), np.load(data / "cells/day_4.npy")
    yield "climate", _climate(data, "gcm_c"), _climate(data, "rcm_c")
    cells = np.loadtxt(data / "sachs/sachs.tsv", skiprows=1)
    proteins, flags = cells[:, :11], cells[:, 11:]
    yield "sachs", proteins[(flags[:, 0] == 1) & (flags.sum(axis=1) == 1)], proteins[flags[:, 7] == 1]
    blood = np.loadtxt(data / "hematopoiesis/mouse_hematopoiesis.csv", delimiter=",", skiprows=1)
    yield "hematopoiesis", blood[blood[:, 0] == 0, 1:], blood[blood[:, 0] == 2, 1:]
    digits, cancer = load_digits(), load_breast_cancer()
    yield "digits", digits.data[digits.target < 5], digits.data[digits.target >= 5]
    yield "breast cancer", cancer.data[cancer.target == 1], cancer.data[cancer.target == 0]


def _peers(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> dict[str, np.ndarray]:
    peers = {
        "linear": ot.da.LinearTransport(reg=1e-3),
        "emd": ot.da.EMDTransport(max_iter=10**7),
        "sinkhorn": ot.da.SinkhornTransport(reg_e=0.01, norm="max", method="sinkhorn"),
    }
    # Each batch is one call, since POT's EMD and Sinkhorn transports redo their work for every batch.
    return {name: peer.fit(Xs=x, Xt=y).transform(Xs=new, batch_size=len(new)) for name, peer in peers.items()}


def _one_split(x: np.ndarray, y: np.ndarray, seed: int, options: argparse.Namespace) -> dict[str, float]:
    random = np.random.default_rng(seed)
    (x, new), (y, held) = (np.split(random.permutation(s.astype(float)), [round(0.7 * len(s))]) for s in (x, y))
    transport, seconds = _fit(x, y, options, seed=seed)
    outputs = {"ours": transport(new).numpy(), "floor": y[: len(new)]} | _peers(x, y, new)
    spreads = np.where(y.std(axis=0) > 0, y.std(axis=0), 1)
    found = {
        name: float(ot.sliced_wasserstein_distance(rows / spreads, held / spreads, n_projections=500, seed=0))
        for name, rows in outputs.items()
    }
    exact = ot.emd2([], [], ot.dist(new, held), numItermax=10**7)
    print(f"  split {seed}: {transport.report.get('winner')}", file=sys.stderr)
    return found | {"cost_ratio": np.square(outputs["ours"] - new).sum(axis=1).mean() / exact, "seconds": seconds}


def on_real(options: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for name, x, y in real_tables(options.data):
        if re.search(options.only, name):
            splits = [_one_split(x, y, seed, options) for seed in options.seeds]
            found = {key: float(np.mean([split[key] for split in splits])) for key in splits[0]}
            ours, floor, peer = found["ours"], found["floor"], min(found[key] for key in ("linear", "emd", "sinkhorn"))
            is_met = (ours - floor <= (peer - floor) / 2 or ours <= 1.1 * floor) and found["cost_ratio"] <= 1.05
            results[name] = {key: round(value, 4) for key, value in found.items()} | {"met": is_met}
            print(f"{name:<14}", results[name], flush=True)
    return results


def on_special(options: argparse.Namespace) -> dict[str, Any]:
    source, target, later, truth = (_climate(options.data, name) for name in ("gcm_c", "rcm_c", "gcm_p", "rcm_p"))
    rain = _fit(source, target, options)[0](later)[:, 0].numpy()
    results: dict[str, Any] = {
        f"% of days up to {most} mm": [round(100 * float(np.mean(v <= most)), 1) for v in (rain, truth[:, 0])]
        for most in (0, 0.1)
    }
    results |= {"least_rain": float(rain.min()), "2000x4096": timed(sys.executable, "-c", _WIDE)}
    for p, dim in ((1.2, 1), (1.5, 1), (1.2, 8), (1.5, 8)):
        x, other, new = np.random.default_rng(dim).standard_normal((3, 5000, dim))
        problem = Planted("stretch", x, 1 + 10 * other, new, 1 + 10 * new)
        transport, _ = _fit(problem.x, problem.y, options, cost=monge_dist.Cost.of("pnorm", p=p))
        results[f"pnorm {p}, dimension {dim}"] = round(problem.error(transport(new).numpy()), 3)
    return results


def main() -> None:
    parts = {"planted": on_planted, "real": on_real, "special": on_special}
    parser = data_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--problems", choices=SETS, default="development", help="`final` is not for choosing settings")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the problems' names")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="of the real tables' splits")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a default")
    options = parser.parse_args()
    print(json.dumps({name: parts[name](options) for name in options.parts}))


if __name__ == "__main__":
    main()
