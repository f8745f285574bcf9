"""Check a run, claim its folder and start its ranks. This process imports torch only if it is a rank itself."""

import os
import shutil
import threading
from contextlib import nullcontext

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import launched_ranks
from monge_dist.config.recipe import Recipe
from monge_dist.config.signals import on_stop_signal
from monge_dist.run.folder import RunFolder
from monge_dist.run.launcher import launch
from monge_dist.run.preflight import preflight


def train(recipe: Recipe, folder: RunFolder, nproc: int | None = None) -> bool:
    """Returns whether the run finished, as against being stopped by a signal."""
    if (ranks := launched_ranks()) is not None:
        if nproc is not None:
            raise MongeError("--nproc starts ranks itself; leave it out under torchrun or another launcher")
        with folder.claim(recipe, preflight(recipe, ranks)) if os.environ["RANK"] == "0" else nullcontext():
            return train_here(recipe, folder)
    fingerprint = preflight(recipe, nproc or 1)
    gpus = gpu_count()
    ranks = nproc or (1 if recipe.engine.kind == "single" else max(1, gpus))
    if 0 < gpus < ranks:
        raise MongeError(f"--nproc {ranks} is more than the {gpus} GPUs of this machine")
    if recipe.engine.precision == "fp16" and not gpus:
        raise MongeError("engine.precision=fp16 needs a GPU; choose auto, bf16 or fp32")
    if fault := recipe.check_ranks(ranks):
        raise MongeError(fault)
    with folder.claim(recipe, fingerprint):
        return train_here(recipe, folder) if ranks == 1 else launch(recipe, folder, ranks)


def train_here(recipe: Recipe, folder: RunFolder) -> bool:
    stop = threading.Event()
    with on_stop_signal(lambda _: stop.set()):  # before the slow imports, so that an early signal is not fatal
        from monge_dist.run.session import train_rank

        return train_rank(recipe, folder, stop)


def gpu_count() -> int:
    if not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
        return 0  # no driver, so spare the seconds that importing torch takes
    import torch

    return torch.cuda.device_count()
