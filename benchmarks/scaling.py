"""Two ranks against one, and a rank's start with a long manifest."""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import synthetic
from benchmarks.harness import PROGRAM, timed, trainer_for
from monge_dist.launch.launcher import launch


def _time_rounds(overrides: list[str], result: Path) -> bool:
    with trainer_for("cc3m", overrides) as trainer:
        trainer.run_round()
        started = time.perf_counter()
        for _ in range(2):
            trainer.run_round()
        if trainer.world.is_main:
            result.write_text(str(2 * trainer.recipe.train.batch / (time.perf_counter() - started)))
    return True


def two_ranks(folder: Path) -> dict[str, float]:
    """At the published sizes, with one thread and 225 captions for each rank."""
    os.environ["OMP_NUM_THREADS"], speeds = "1", []
    for ranks in (1, 2):
        overrides = [f"data.shards={folder / 'shards'}", f"train.batch={225 * ranks}", "map.updates=2"]
        launch(partial(_time_rounds, overrides, folder / "speed"), ranks)
        speeds.append(float((folder / "speed").read_text()))
    return {"two_ranks_vs_one": round(speeds[1] / speeds[0], 2)}


def long_manifest(folder: Path) -> dict[int, dict[str, float]]:
    """A whole one-round `train`."""
    results = {}
    for count in (10, 10_000):
        synthetic.write_linked_shards(shards := folder / str(count), count // 2, 16)
        settings = [f"data.shards={shards}", "train.steps=1", "engine.kind=single"]
        results[count] = timed(*PROGRAM, "train", "products", "--out", folder / f"run-{count}", *settings)
    return results


def main() -> None:
    measurements = {"ranks": two_ranks, "manifest": long_manifest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measurements)
    measure = measurements[parser.parse_args().what]
    with TemporaryDirectory() as scratch:
        synthetic.write_synthetic_shards(Path(scratch, "shards"), 8000, 768)
        result = measure(Path(scratch))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
