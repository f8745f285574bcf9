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


def sized_cases(folder: Path, scale: float) -> Iterator[Case]:
    points = [save_random(folder / f"{name}.npy", 2000 * scale, 2, bend=bend) for name, bend in (("a", 0), ("b", 0.5))]
    yield "fit, 2,000 points", [*PROGRAM, "fit", *points, "--out", folder / "fitted"]
    yield "monge_dist.fit, the same", [sys.executable, "-c", _FIT, *points]
    rows = save_random(folder / "rows.npy", 1e6 * scale, 2)
    yield "apply, 1 M rows", [*PROGRAM, "apply", folder / "fitted", rows, "--out", folder / "mapped.npy"]
    yield "monge_dist.load, and the same rows", [sys.executable, "-c", _BARE_NETWORK, folder / "fitted", rows]
    yield "both monotone networks and inverses, 10,000 points", [sys.executable, "-c", _MONOTONE, int(1e4 * scale)]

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
    results: dict[str, dict] = {}
    for size in parser.parse_args().sizes:
        with TemporaryDirectory() as scratch:
            for name, command in (
                sized_cases(Path(scratch), SIZES[size]) if size in SIZES else fixed_cases(Path(scratch))
            ):
                found = results.setdefault(name, {})[size] = timed(*command, may_fail=name == "a recipe error")
                print(f"{name:<52} {size:<8} {found['seconds']:>7.2f} s {found['peak_mb']:>6} MB", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
