import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.planted import l2_uvp
from monge_dist.config.loading import flatten
from monge_dist.config.ranks import loopback_environment
from monge_dist.core.ragged import concatenate
from monge_dist.core.serialization import deserialize
from monge_dist.data.shard_reader import ShardSet

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, "-m", "monge_dist"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MONGE_DIST_GPUS": "0", "OMP_NUM_THREADS": "1"}
# Sorting, or a column's rule, would solve `bend` for a network that has learned nothing.
BARE = {"candidates": ["network"], "column_rules": False}


def tiny(shards, *overrides):
    """Overrides that make `launch/products.toml` take milliseconds a round."""
    sizes = "map.width=24 map.head_width=8 map.updates=2 potential.width=16 train.batch=33 train.steps=4"
    return [
        f"data.shards={shards}",
        *sizes.split(),
        "engine.kind=auto",
        "candidates=network",
        "engine.precision=fp32",
        *overrides,
    ]


def normal(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim))


def bend(x):
    """The gradient of a convex function, so it is the Monge map onto its own image. A linear map errs by 7 %."""
    return x + 2 * np.tanh(2 * x) * (np.arange(x.shape[1]) % 2 == 0)


def error(transport, x, true):
    return l2_uvp(transport(x).double(), torch.as_tensor(true))


def run_process(*command, timeout=900, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result.stdout if check else result.stdout + result.stderr


def wait_for(condition, explain=str, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def run_on_ranks(count, jobs, folder):
    """See rank_jobs.py."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-m", "tests.rank_jobs", folder / "jobs.json"]
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            subprocess.Popen(command, cwd=ROOT, env=ON_CPU | loopback_environment(r, count, meeting))
            for r in range(count)
        ]
        try:
            assert [rank.wait(timeout=300) for rank in ranks] == [0] * count
        finally:
            for rank in ranks:
                rank.kill()


def last_checkpoint(run):
    """Its values, by dotted path."""
    file = max((run / "checkpoints").glob("*.safetensors"))
    return dict(flatten(_text_keys(deserialize("checkpoint", file.read_bytes(), str(file)))))


def _text_keys(value):
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(key): _text_keys(item) for key, item in value.items()} if isinstance(value, dict) else value


def relative_error(found, expected, containing):
    """Over all tensors whose path contains the given text."""
    keys = [key for key, value in expected.items() if containing in key and torch.is_tensor(value)]
    assert keys
    a, b = (torch.cat([state[key].flatten().double() for key in keys]) for state in (found, expected))
    return float((a - b).where(a != b, 0).norm() / b.where(b.isfinite(), 0).norm())


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return path


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def photo(number):
    return Image.fromarray(np.random.default_rng(number).integers(0, 255, (6, 5, 3), np.uint8)).resize((50, 40))


def read(url, part):
    return concatenate(list(ShardSet(str(url)).part(part).blocks()))
