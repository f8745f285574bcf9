"""What the benchmarks share: a trainer on a recipe, and whole commands with their time and memory."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monge_dist.training.loop import Trainer

PROGRAM = [sys.executable, "-m", "monge_dist"]


def data_parser(description: str) -> argparse.ArgumentParser:
    parser, given = argparse.ArgumentParser(description=description), os.environ.get("MONGE_DIST_TEST_DATA")
    parser.add_argument("--data", type=Path, default=given, required=not given, help="the folder of real data sets")
    return parser


@contextmanager
def trainer_for(name: str, overrides: Sequence[str]) -> Iterator["Trainer"]:
    from monge_dist.config.loading import load_recipe
    from monge_dist.engines.world import join_world
    from monge_dist.launch.folder import RunFolder
    from monge_dist.launch.plan import RunPlan
    from monge_dist.launch.preflight import open_inputs
    from monge_dist.launch.session import open_trainer
    from monge_dist.training.monitor import Monitor

    recipe = load_recipe(name, overrides)
    with TemporaryDirectory() as scratch, join_world(recipe.engine) as world:
        folder = RunFolder(scratch)
        with open_trainer(RunPlan(recipe, folder, open_inputs(recipe, folder), is_kept=False), world) as (trainer, _):
            trainer.monitor = Monitor()
            yield trainer


def timed(*command: object, may_fail: bool = False) -> dict[str, float]:
    """A whole process: its seconds, and the peak memory in MB of it or any one child."""
    with TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if process.returncode and not may_fail:
            output.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output.read()[-2000:]}")
    return {"seconds": round(seconds, 2), "peak_mb": round(usage.ru_maxrss / 1024)}
