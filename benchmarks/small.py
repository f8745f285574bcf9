"""`monge_dist.fit` with its defaults on 2,000 points in two dimensions: its time and its error. It prints JSON.

With --against CHECKOUT, that copy of the project takes turns with this one on the same problems.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks.harness import data_parser

ROWS = 2000
_FIT = """
import json, sys, time
started = time.perf_counter()
import numpy as np, monge_dist
seconds, errors = [], []
for file in sys.argv[1:]:
    given = np.load(file)
    transport = monge_dist.fit(given["x"], given["y"])
    seconds.append(time.perf_counter() - started)
    misses = np.square(transport(given["new"]).numpy() - given["true"]).sum(axis=1)
    errors.append(100 * float(misses.mean() / given["true"].var(axis=0).sum()))
    started = time.perf_counter()
print(json.dumps([seconds, errors]))
"""


def write_problems(folder: Path, data: Path, seed: int) -> list[Path]:
    import numpy as np
    import torch

    from benchmarks.planted import SkewedProblem
    from benchmarks.w2 import W2Problem

    def normal(rows: int, generator: torch.Generator) -> torch.Tensor:
        return torch.randn(rows, 2, generator=generator)

    problems = {
        "linear": (normal, lambda x: x @ torch.tensor([[1.5, -0.7], [-0.7, 1]])),
        "bent": (normal, lambda x: x + 2 * torch.tanh(2 * x) * torch.tensor([1, 0])),
        "radial": (normal, lambda x: x / x.norm(dim=1, keepdim=True).sqrt()),
    }
    for name, problem in (("w2", W2Problem(data / "w2-benchmark", 2)), ("skewed", SkewedProblem(2, seed))):
        problems[name] = problem.source, problem.true_map
    generator = torch.Generator().manual_seed(seed)
    for name, (source, true_map) in problems.items():
        x, other, new = (source(rows, generator) for rows in (ROWS, ROWS, 10 * ROWS))
        np.savez(folder / name, x=x.numpy(), y=true_map(other).numpy(), new=new.numpy(), true=true_map(new).numpy())
    return [folder / f"{name}.npz" for name in problems]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    options = parser.parse_args()
    checkouts = {"ours": Path(__file__).parents[1]} | ({"against": options.against} if options.against else {})
    found: dict[str, list] = {name: [] for name in checkouts}
    for seed in options.seeds:
        with TemporaryDirectory() as folder:
            command = [sys.executable, "-P", "-c", _FIT, *write_problems(Path(folder), options.data, seed)]
            for name, checkout in checkouts.items():
                output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)})
                found[name].append(json.loads(output))
    for name, runs in found.items():
        summary = {
            "first_seconds": mean(seconds[0] for seconds, _ in runs),  # imports included
            "later_seconds": mean(mean(seconds[1:]) for seconds, _ in runs),
            "error": mean(mean(errors) for _, errors in runs),
        }
        by_problem = [round(mean(errors), 3) for errors in zip(*(errors for _, errors in runs), strict=True)]
        print(json.dumps({name: {key: round(value, 3) for key, value in summary.items()} | {"errors": by_problem}}))


if __name__ == "__main__":
    main()
