"""The time and peak memory of every command and public call, each in a new process, on inputs of three sizes.

The inputs are random. `generate` downloads OpenAI's ViT-B/32. The last line is a JSON object.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import PROGRAM, timed

SIZES = {"small": 0.1, "usual": 1, "tenfold": 10}
_BARE_NETWORK = """
import sys, numpy, torch, monge_dist
transport = monge_dist.load(sys.argv[1])
with torch.no_grad():
    for piece in torch.from_numpy(numpy.load(sys.argv[2])).split(2048):
        transport(piece)
"""
_FIT = "import sys, numpy, monge_dist; monge_dist.fit(*map(numpy.load, sys.argv[1:]))"
_MONOTONE = """
import sys, torch, monge_dist
with torch.no_grad():
    for network in (monge_dist.CascadedMGN(8), monge_dist.ModularMGN(8)):
        network.inverse(network(torch.randn(int(sys.argv[1]), 8)))
"""

_TO_ANNDATA = """
import sys, anndata, numpy
cells = anndata.AnnData(numpy.load(sys.argv[1]))
cells.obs["day"] = numpy.arange(len(cells)) % 3
cells.X += cells.obs[["day"]].to_numpy()
cells.write_h5ad(sys.argv[2])
"""
_CALL = """
import sys, numpy, torch, monge_dist
T, x = monge_dist.load(sys.argv[1]), numpy.load(sys.argv[2])
with torch.no_grad():
    {}
"""

Case = tuple[str, list[object]]


def save_random(file: Path, rows: float, width: int, dtype: type = np.float32, bend: float = 0) -> Path:
    """In pieces: a child's peak memory starts from this process's."""
    random, rows = np.random.default_rng(list(file.name.encode())), int(rows)
    with file.open("wb") as stream:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, rows, step := 2**20 // width):
            values = random.standard_normal((min(step, rows - start), width), np.float32)
            stream.write((1 + values + bend * values[:, ::-1] ** 2).astype(dtype).tobytes())
    return file


def table_cases(folder: Path, scale: float) -> Iterator[Case]:
    points = [save_random(folder / f"{name}.npy", 2000 * scale, 2, bend=bend) for name, bend in (("a", 0), ("b", 0.5))]
    yield "fit, 2,000 points", [*PROGRAM, "fit", *points, "--out", folder / "fitted"]
    yield "monge_dist.fit, the same", [sys.executable, "-c", _FIT, *points]
    rows = save_random(folder / "rows.npy", 1e6 * scale, 2)
    yield "apply, 1 M rows", [*PROGRAM, "apply", folder / "fitted", rows, "--out", folder / "mapped.npy"]
    yield "monge_dist.load, and the same rows", [sys.executable, "-c", _BARE_NETWORK, folder / "fitted", rows]
    yield "both monotone networks and inverses, 10,000 points", [sys.executable, "-c", _MONOTONE, int(1e4 * scale)]
    yield "apply --inverse", [*PROGRAM, "apply", folder / "fitted", rows, "--inverse", "--out", folder / "mapped.npy"]

    np.save(doses := folder / "doses.npy", np.arange(int(2000 * scale)) % 4)
    for name, fitting, applying, call in (
        ("epsilon", ["--epsilon", 0.1], ["--samples", 2], "T.sample(x, 2)"),
        ("conditions", ["--target-condition", doses], ["--condition", 1.5], "T(x, condition=1.5)"),
        ("unbalanced", ["--unbalanced"], [], "T.mass(x)"),
    ):
        yield f"fit, {name}", [*PROGRAM, "fit", *points, *fitting, "--out", folder / name]
        yield f"apply, {name}", [*PROGRAM, "apply", folder / name, rows, *applying, "--out", folder / "mapped.npy"]
        yield call, [sys.executable, "-c", _CALL.format(call), folder / name, rows]


def cell_cases(folder: Path, scale: float) -> Iterator[Case]:
    cells, run = folder / "cells.h5ad", folder / "days"
    timed(sys.executable, "-c", _TO_ANNDATA, save_random(folder / "cells.npy", 6000 * scale, 50), cells)
    sides = [cells, cells, "--source-where", "day=0", "--target-condition", "day"]
    yield "fit, .h5ad of 6,000 cells by 50", [*PROGRAM, "fit", *sides, "--out", run]
    yield "apply, the same", [*PROGRAM, "apply", run, cells, "--condition", 1.5, "--out", folder / "later.h5ad"]


def shard_cases(folder: Path, scale: float) -> Iterator[Case]:
    text, image = (save_random(folder / f"{side}.npy", 1e5 * scale, 768, np.float16) for side in ("text", "image"))
    shards, run = folder / "shards", folder / "run"
    build = ["shards", "build", "--text-emb", text, "--image-emb", image, "--held-out", int(1000 * scale)]
    yield "shards build, 100,000 pairs of width 768", [*PROGRAM, *build, "--out", shards]
    yield "shards inspect", [*PROGRAM, "shards", "inspect", shards]
    yield "shards verify", [*PROGRAM, "shards", "verify", shards]
    yield "check", [*PROGRAM, "check", shards]
    recipe = ["embeddings", "--out", run, f"data.shards={shards}", "train.steps=20"]
    yield "submit --dry-run", [*PROGRAM, "submit", *recipe, "--dry-run"]
    yield "train, 20 rounds", [*PROGRAM, "train", *recipe]
    yield "status", [*PROGRAM, "status", run]
    yield "evaluate, 1,000 pairs", [*PROGRAM, "evaluate", run]
    yield "train prior, 20 rounds", [*PROGRAM, "train", "prior", "--out", folder / "prior", *recipe[3:]]
    yield "evaluate the prior", [*PROGRAM, "evaluate", folder / "prior"]


def fixed_cases(folder: Path) -> Iterator[Case]:
    yield "--help", [*PROGRAM, "--help"]
    yield "a recipe error", [*PROGRAM, "train", "cc3m", "--out", folder / "none", "train.stepz=1"]
    yield "demo", [*PROGRAM, "demo", "--out", folder / "demo"]
    for count in (1, 100):
        captions = [f"red star number {number}" for number in range(count)]
        yield (
            f"generate, {count} captions",
            [*PROGRAM, "generate", folder / "demo", *captions, "--out", folder / "made"],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=["fixed", *SIZES], default=["fixed", *SIZES])
    groups = {"tables": table_cases, "cells": cell_cases, "shards": shard_cases}
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    options = parser.parse_args()
    results: dict[str, dict] = {}
    for size in options.sizes:
        with TemporaryDirectory() as scratch:
            sized = (case for group in options.groups for case in groups[group](Path(scratch), SIZES[size]))
            for name, command in sized if size in SIZES else fixed_cases(Path(scratch)):
                found = results.setdefault(name, {})[size] = timed(*command, may_fail=name == "a recipe error")
                print(f"{name:<52} {size:<8} {found['seconds']:>7.2f} s {found['peak_mb']:>6} MB", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
