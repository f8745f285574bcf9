"""Two ranks against one, a rank's start with a long manifest, and a prediction of the round's time on many GPUs."""

import argparse
import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import synthetic
from benchmarks.harness import PROGRAM, timed, trainer_for
from monge_dist.data.manifest import Manifest
from monge_dist.data.storage import Location
from monge_dist.run.launcher import launch

# Assumptions of the prediction, for nodes of 8 H100s. None was measured.
SUSTAINED_FLOPS = 400e12  # in bf16
LINK_BYTES_PER_SECOND = {"within a node": 300e9, "between nodes": 45e9}
SECONDS_PER_HOP = 5e-6
HOST_SECONDS_PER_UPDATE = 8e-3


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
    """A whole one-round `train`. The shards are links to one of 90 blocks, as many as 512 MB of tokens has."""
    results = {}
    for count in (10, 10_000):
        synthetic.write_synthetic_shards(shards := folder / str(count), 90 * 256, 16)
        manifest = Manifest.read(Location.of(shards))
        for name in ("text", "image"):
            (first,) = manifest.parts[name].shards
            copies = [first.model_copy(update={"name": f"{name}-{n}.tar"}) for n in range(count // 2)]
            for copy in copies:
                os.link(shards / first.name, shards / copy.name)
            manifest.parts[name].shards = copies
        manifest.write(Location.of(shards))
        settings = [f"data.shards={shards}", "train.steps=1", "engine.kind=single"]
        results[count] = timed(*PROGRAM, "train", "products", "--out", folder / f"run-{count}", *settings)
    return results


def prediction(folder: Path) -> str:
    """Compute, then a ring all-reduce of each update's gradient, with no overlap; or the host, if that is slower."""
    from benchmarks.throughput import round_flops

    with trainer_for("cc3m", [f"data.shards={folder / 'shards'}", "engine.kind=single"]) as trainer:
        phases, flops = trainer.task.phases, round_flops(trainer) / trainer.recipe.train.batch
        sizes = {name: sum(p.numel() for p in network.parameters()) for name, network in trainer.task.networks.items()}
    sent, updates = 2 * sum(p.updates * sizes[p.network] for p in phases), sum(p.updates for p in phases)
    stored = sum(shard.size for shard in Manifest.read(Location.of(folder / "shards")).parts["text"].shards) / 8000
    lines = [
        f"A round: {flops / 1e9:.1f} GFLOP and {updates * stored / 1e3:.0f} KB read for each row of the batch, "
        f"and {sent / 1e6:.0f} MB of bf16 gradients."
    ]
    lines += [
        "",
        "| GPUs | Round, 225 a GPU | Captions a second | Round, 2,048 a GPU | Captions a second |",
        "|---" * 5 + "|",
    ]
    for gpus in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        speed = LINK_BYTES_PER_SECOND["within a node" if gpus <= 8 else "between nodes"]
        exchange = 2 * (gpus - 1) * (sent / gpus / speed + updates * SECONDS_PER_HOP)
        cells = [str(gpus)]
        for batch in (225, 2048):
            seconds = max(batch * flops / SUSTAINED_FLOPS + exchange, updates * HOST_SECONDS_PER_UPDATE)
            cells += [f"{1000 * seconds:.0f} ms", f"{float(f'{phases[0].updates * batch * gpus / seconds:.2g}'):,.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    measurements = {"ranks": two_ranks, "manifest": long_manifest, "prediction": prediction}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measurements)
    measure = measurements[parser.parse_args().what]
    with TemporaryDirectory() as scratch:
        synthetic.write_synthetic_shards(Path(scratch, "shards"), 8000, 768)
        result = measure(Path(scratch))
    sys.stdout.write(f"{result if isinstance(result, str) else json.dumps(result)}\n")


if __name__ == "__main__":
    main()
