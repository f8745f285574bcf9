"""A short test of an allocation: each node's devices, the all-reduce bandwidth and the speed of reading shards."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch

from monge_dist.config.specs import EngineSpec
from monge_dist.core.ragged import Ragged, Rows
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import PARALLEL_READS
from monge_dist.engines.world import World, join_world

_SECONDS = 5  # of each measurement
_GRADIENT_VALUES = 18_400_000  # as many as the published map has


def check(shards: str | None) -> bool:
    with join_world(EngineSpec(timeout=60)) as world:
        own = {
            "node": os.environ.get("SLURMD_NODENAME", socket.gethostname()),
            "device": _device_name(world.device),
            "all_reduce": _all_reduce_bandwidth(world) if world.size > 1 else 0,
            "read": _read_speed(ShardSet(shards), world) if shards else 0,
        }
        ranks = [json.loads(content) for content in world.gather(json.dumps(own).encode())]
        if world.is_main:
            for node, members in groupby(enumerate(ranks), lambda member: member[1]["node"]):
                numbers, found = zip(*members, strict=True)
                reading = f"; reads shards at {sum(rank['read'] for rank in found) / 1e6:,.0f} MB/s" if shards else ""
                print(f"node {node}{reading}")
                for number, rank in zip(numbers, found, strict=True):
                    print(f"  rank {number}: {rank['device']}")
            if world.size > 1:
                slowest = min(rank["all_reduce"] for rank in ranks)
                print(f"all-reduce bus bandwidth over {world.size} ranks: {slowest / 1e9:.3g} GB/s")
    return True


def _device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU, {torch.get_num_threads()} threads"
    properties = torch.cuda.get_device_properties(device)
    return f"{device}, {properties.name}, {properties.total_memory / 2**30:.0f} GiB"


def _all_reduce_bandwidth(world: World) -> float:
    """Bytes a second through each rank's link, as nccl-tests counts them."""
    values = world.sum(torch.zeros(_GRADIENT_VALUES, device=world.device))
    world.total(0)
    started, repeats = time.perf_counter(), 0
    while repeats < 100 and not world.total(time.perf_counter() - started > _SECONDS)[0]:
        world.sum(values)
        repeats += 1
    world.total(0)  # waits for the device
    return repeats * values.nbytes * 2 * (world.size - 1) / world.size / (time.perf_counter() - started)


def _read_speed(shards: ShardSet, world: World) -> float:
    """Bytes a second, with all ranks reading at once, each its own blocks."""
    parts = shards.manifest.parts
    reader = shards.part(max(parts, key=lambda name: sum(shard.size for shard in parts[name].shards)))
    blocks = np.random.default_rng(0).permutation(len(reader.block_sizes))
    own = blocks[world.rank % len(blocks) :: world.size].tolist()
    started, total = time.perf_counter(), 0
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        while own and time.perf_counter() - started < _SECONDS:
            total += sum(map(_size, pool.map(reader.read_block, own[:PARALLEL_READS])))
            own = own[PARALLEL_READS:]
    return total / (time.perf_counter() - started)


def _size(rows: Rows) -> int:
    return sum((column.values if isinstance(column, Ragged) else column).nbytes for column in rows.values())
