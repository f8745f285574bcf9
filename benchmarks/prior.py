"""The recipe `prior` on two ranks, scored on held-out pairs. The last line is a JSON object.

products: `clip-products`, beside the recipe `embeddings`
coco:     `clip-coco`
pairs:    `clip-products` with 200 of its held-out pairs added, scored on the other 1,800
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import PROGRAM, data_parser, timed

_SCORES = ("cosine", "recall_at_1", "energy", "energy_score", "coverage", "nearest_training", "copies")
_PAIRS = 200


def _files(folder: Path, part: str) -> list[object]:
    return [word for side in ("text", "image") for word in (f"--{side}-emb", folder / f"{part}_{side}.npy")]


def _run(recipe: str, out: Path, shards: list[Path], test: list[object], *overrides: str) -> dict:
    words = [f"data.shards={json.dumps(list(map(str, shards)))}", *overrides]
    found: dict = timed(*PROGRAM, "train", recipe, "--out", out, "--nproc", 2, *words)
    timed(*PROGRAM, "evaluate", out, *test)
    print(out.name, found, flush=True)
    for name, scores in json.loads((out / "report.json").read_text())["scores"].items():
        found[name] = {key: float(f"{scores[key]:.4g}") for key in _SCORES}
        print(f"  {name:<18}", found[name], flush=True)
    return found


def measure(part: str, data: Path, scratch: Path) -> dict:
    folder, shards = data / ("clip-coco" if part == "coco" else "clip-products"), [scratch / "shards"]
    timed(*PROGRAM, "shards", "build", *_files(folder, "train"), "--unpaired", "--out", shards[0])
    if part != "pairs":
        recipes = ["prior", "embeddings"] if part == "products" else ["prior"]
        return {recipe: _run(recipe, scratch / recipe, shards, _files(folder, "test")) for recipe in recipes}
    for side in ("text", "image"):
        for name, rows in zip(("added", "left"), np.split(np.load(folder / f"test_{side}.npy"), [_PAIRS]), strict=True):
            np.save(scratch / f"{name}_{side}.npy", rows)
    shards.append(scratch / "pairs")
    timed(
        *PROGRAM, "shards", "build", *_files(scratch, "added"), "--held-out", 0, "--pairs", _PAIRS, "--out", shards[1]
    )
    counts, test = {"unpaired": 0, "both": _PAIRS}, _files(scratch, "left")
    found = {name: _run("prior", scratch / name, shards, test, f"data.pairs={count}") for name, count in counts.items()}
    return found | {"pairs": _run("prior", scratch / "alone", shards[1:], test, "pair_share=1", "train.steps=60")}


def main() -> None:
    parser, parts = data_parser(__doc__), ["products", "coco", "pairs"]
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options, results = parser.parse_args(), {}
    for part in options.parts:
        with TemporaryDirectory() as scratch:
            results[part] = measure(part, options.data, Path(scratch))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
