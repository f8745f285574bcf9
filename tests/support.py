import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

from monge_dist.config.loading import flatten
from monge_dist.core.serialization import deserialize

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, "-m", "monge_dist"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def tiny(shards, *overrides):
    """Overrides that make `launch/products.toml` take milliseconds a round."""
    sizes = "map.width=24 map.head_width=8 map.updates=2 potential.width=16 train.batch=33 train.steps=4"
    return [f"data.shards={shards}", *sizes.split(), "engine.kind=auto", "engine.precision=fp32", *overrides]


def run_process(*command, timeout=240, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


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
