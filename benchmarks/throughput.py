"""Captions a second through T's updates: `launch/cc3m.toml` in the real trainer, beside two plain loops.

Every figure is K1 × batch over the time of a whole round, f's update included. The trainer takes the
compiled path, as it does on a GPU; `plain_*` are the same trainer without it, which is the default on a CPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import synthetic
from benchmarks.harness import trainer_for
from benchmarks.loading import loader_rows_per_second
from benchmarks.overhead import launches_per_update, profiled_kernels, syncs_per_round
from benchmarks.padded import PaddedTransformer
from monge_dist.config.clip import DEFAULT_CLIP
from monge_dist.config.recipe import Recipe
from monge_dist.core.costs import cosine
from monge_dist.core.layout import Layout
from monge_dist.core.points import Captions
from monge_dist.data.batches import to_tensor, transfer
from monge_dist.distributions.captions import lay_out
from monge_dist.training.loop import Trainer
from monge_dist.training.tally import Tally

WIDTH = 768
CONTEXT = 77
PUBLISHED_POSITIONS = 155
# A full batch of the published recipe takes minutes on a CPU. These rows already fill its matrix products.
CPU_BASELINE_POSITIONS = 3000


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def plain_round_seconds(
    networks: dict[str, nn.Module], recipe: Recipe, positions: int, dtype: torch.dtype, tower: nn.Module | None
) -> float:
    """One update of each network in a plain loop on data that is already on the device, scaled up to a round."""
    transport, potential = (deepcopy(networks[name]).requires_grad_() for name in ("map", "potential"))
    transport.network = PaddedTransformer(transport.network, positions)
    device = next(transport.parameters()).device
    rows = recipe.train.batch if device.type == "cuda" else min(recipe.train.batch, CPU_BASELINE_POSITIONS // positions)
    random = np.random.default_rng(0)
    (arrays,) = transfer([lay_out(synthetic.captions(rows, WIDTH, random))], device)
    x = Captions(arrays["text"].float(), arrays["tokens"], arrays["starts"], arrays["lasts"])
    y = to_tensor(synthetic.embeddings(rows, WIDTH, random), device)
    ids = torch.randint(49_408, (rows, CONTEXT), device=device)

    def gradient(trained: nn.Module) -> None:
        for network in (transport, potential):
            network.requires_grad_(network is trained).zero_grad()
        with torch.no_grad():
            for _ in range(2 if tower else 0):
                tower(ids)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            mapped = transport(x)
            loss = (
                cosine(x.pooled, mapped) - potential(mapped)
                if trained is transport
                else potential(mapped) - potential(y)
            )
        loss.mean().backward()

    def update_seconds(trained: nn.Module) -> float:
        optimizer = torch.optim.AdamW(trained.parameters(), lr=recipe.map.lr)

        def step() -> None:
            nn.utils.clip_grad_norm_(trained.parameters(), recipe.optimizer.clip)
            optimizer.step()

        repeats = 10 if device.type == "cuda" else 2
        per_row = seconds(lambda: gradient(trained), device, repeats) / rows
        return per_row * recipe.train.batch + seconds(step, device, repeats)

    return recipe.map.updates * update_seconds(transport) + recipe.potential.updates * update_seconds(potential)


def text_tower(device: torch.device) -> nn.Module:
    """ViT-L/14's, with random weights: they take the same time."""
    config = open_clip.get_model_config(DEFAULT_CLIP)
    tower = open_clip.model._build_text_tower(config["embed_dim"], config["text_cfg"], quick_gelu=True)
    return tower.to(device).eval()


def useful_round_flops(trainer: Trainer) -> float:
    """Of one plain round's layers, as torch counts them, without attention and without the grid's empty places."""
    with FlopCounterMode(display=False) as counter:
        trainer.run_round()
    flops = sum(count for name, count in counter.get_flop_counts()["Global"].items() if name != torch.ops.aten.bmm)
    if trainer.recipe.map.kind != "transformer":
        return flops
    random = np.random.default_rng(0)
    batches = [synthetic.caption_lengths(trainer.recipe.train.batch, random) for _ in range(100)]
    return flops * (np.array(batches) + 1).sum() / sum(Layout.of(lengths, spare=1).starts.size for lengths in batches)


def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The best of several matrix products, since a CPU's kernels do not suit every shape."""

    def rate(rows: int, inner: int, columns: int) -> float:
        a, b = (torch.randn(count, inner, device=device).to(dtype) for count in (rows, columns))
        return 2 * rows * inner * columns / min(seconds(lambda: a @ b.T, device, 3) for _ in range(3))

    side = 8192 if device.type == "cuda" else 2048
    return max(rate(side, side, side), rate(2 * side, WIDTH, 4 * WIDTH), rate(side // 2, side // 2, side // 2))


def measure(folder: Path, overrides: list[str]) -> dict[str, object]:
    on_gpu, loader_speeds = torch.cuda.is_available(), loader_rows_per_second(folder / "loader")
    # On a GPU, enough rows for several windows of blocks, so that the loader keeps reading.
    synthetic.write_synthetic_shards(folder / "shards", 50_000 if on_gpu else 8_000, WIDTH)
    settings = [f"data.shards={folder / 'shards'}", "engine.compile=true", *overrides]
    with trainer_for("cc3m", settings) as trainer, profiled_kernels():
        recipe, device, rounds = trainer.recipe, trainer.world.device, 50 if on_gpu else 1

        def round_seconds() -> float:
            return seconds(lambda: [trainer.run_round() for _ in range(rounds)], device, 3) / rounds

        flops, plain = useful_round_flops(trainer), round_seconds()
        trainer.monitor.say = partial(print, file=sys.stderr)
        trainer.speed_up()
        trainer.tally = Tally()
        ours = round_seconds()
        host = {
            "data_wait_share": round(trainer.tally.means()["speed/data_wait_share"], 4),
            "syncs_per_round": syncs_per_round(trainer),
            "launches_per_update": launches_per_update(trainer),
            "is_compiled": bool(trainer.engine.fast),
        }
        networks, dtype, engine = trainer.task.networks, trainer.engine.dtype, str(trainer.engine)
    peak = peak_flops(dtype, device)
    # bf16 without the hardware for it is many times slower than fp32, and would flatter the ratio.
    padded = plain_round_seconds(networks, recipe, CONTEXT, dtype, None)
    published = plain_round_seconds(networks, recipe, PUBLISHED_POSITIONS - 1, torch.float32, text_tower(device))
    captions = recipe.map.updates * recipe.train.batch
    return {
        "captions_per_second": round(captions / ours, 1),
        "vs_published": round(published / ours, 2),
        "vs_padded": round(padded / ours, 2),
        "share_of_peak_flops": round(flops / ours / peak, 3),
        **host,
        "loader_rows_per_second": loader_speeds,
        "plain_captions_per_second": round(captions / plain, 1),
        "plain_vs_padded": round(padded / plain, 2),
        "plain_share_of_peak_flops": round(flops / plain / peak, 3),
        "gflop_per_caption": round(flops / captions / 1e9, 3),
        "published_captions_per_second": round(captions / published, 2),
        "padded_captions_per_second": round(captions / padded, 2),
        "engine": engine,
        "device": torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys to override")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        result = measure(Path(folder), arguments.overrides)
    print(json.dumps(result) if arguments.json else "\n".join(f"{name:<30} {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
