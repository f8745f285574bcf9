"""Kill a two-rank run at random moments, and check that it ends bit for bit where an unbroken one does."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.synthetic import write_synthetic_shards

_SIZES = "map.width=24 map.head_width=8 map.updates=2 potential.width=16 train.batch=33 log.score_every=100000"
_ROUNDS_PER_KILL = 10


def survives(folder: Path, engine: list[str], kills: int, seed: int = 0) -> tuple[bool, Counter[str]]:
    """Whether the last checkpoints and the maps are the same bytes, and in which states the kills found the run."""
    write_synthetic_shards(folder / "shards", rows=700, width=16, pairs=40)
    steps = _ROUNDS_PER_KILL * kills
    settings = [
        *_SIZES.split(),
        *engine,
        f"data.shards={folder / 'shards'}",
        f"train.steps={steps}",
        "checkpoint.every=2",
    ]

    def start(name: str) -> subprocess.Popen:
        command = [sys.executable, "-m", "monge_dist", "train", "products", "--nproc", "2", "--out", folder / name]
        return subprocess.Popen([*command, *settings], stdout=subprocess.PIPE, text=True, start_new_session=True)

    def wait_until_training(job: subprocess.Popen) -> None:
        if "training with" not in job.stdout.readline():
            raise SystemExit("the run did not start")
        if "engine.compile=true" in engine and not any("are in use" in job.stdout.readline() for _ in range(2)):
            raise SystemExit("the run did not take the compiled path")

    with start("unbroken") as job:
        wait_until_training(job)
        job.communicate()

    chance, saved, moments = random.Random(seed), folder / "killed" / "checkpoints", Counter()
    start_up = 0.0  # of the latest start, since the first of all also fills the compiler's cache
    for number in range(kills):
        started = time.monotonic()
        with start("killed") as job:
            moment = ("in a save", "training", "starting")[number % 3]
            if moment == "starting":
                time.sleep(chance.uniform(0, start_up))
            else:
                wait_until_training(job)
                start_up = time.monotonic() - started
                goal = _newest(saved)[0] + chance.randrange(1, _ROUNDS_PER_KILL)
                while job.poll() is None and _newest(saved)[0] < goal:
                    time.sleep(0.005)
                if moment == "training":
                    time.sleep(chance.uniform(0, 0.1))
                while moment == "in a save" and job.poll() is None and not any(saved.glob("*.partial")):
                    pass
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
                moments[moment] += 1
    with start("killed") as job:
        job.communicate()
    ends = {
        (_newest(run / "checkpoints"), (run / "map.safetensors").read_bytes())
        for run in (folder / "unbroken", saved.parent)
    }
    return len(ends) == 1 and _newest(saved)[0] == steps, moments


def _newest(checkpoints: Path) -> tuple[int, str]:
    """Its step and its name, which holds its checksum."""
    name = max((file.name for file in checkpoints.glob("*.safetensors")), default="step-0")
    return int(name.split("-")[1]), name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--engines", nargs="+", default=["ddp", "deepspeed"])
    parser.add_argument("--compile", action="store_true", help="take the compiled path, as a GPU does")
    options = parser.parse_args()
    for engine in options.engines:
        with TemporaryDirectory() as folder:
            settings = [f"engine.kind={engine}", f"engine.zero_stage={2 * (engine == 'deepspeed')}"]
            settings += ["engine.compile=true"] * options.compile
            is_same, moments = survives(Path(folder), settings, options.kills)
        print(json.dumps({"engine": engine, "identical": is_same, "kills": moments}), flush=True)
        if not is_same:
            sys.exit(1)


if __name__ == "__main__":
    main()
