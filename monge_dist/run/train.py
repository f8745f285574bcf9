"""Check a run, claim its folder and start its ranks."""

import os
import shutil
import threading
from contextlib import nullcontext

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import launched_ranks
from monge_dist.config.signals import on_stop_signal
from monge_dist.run.launcher import launch
from monge_dist.run.plan import RunPlan


def train(plan: RunPlan, nproc: int | None = None) -> bool:
    """Returns whether the run finished, as against being stopped by a signal."""
    recipe, launched = plan.recipe, launched_ranks() if plan.joins_launcher else None
    if launched is not None and nproc is not None:
        raise MongeError("--nproc starts ranks itself; leave it out under torchrun or another launcher")
    gpus = gpu_count()
    ranks = launched or nproc or (max(1, gpus) if recipe.engine.kind in ("ddp", "deepspeed") else 1)
    if launched is None and 0 < gpus < ranks:
        raise MongeError(f"--nproc {ranks} is more than the {gpus} GPUs of this machine")
    if recipe.engine.precision == "fp16" and not gpus:
        raise MongeError("engine.precision=fp16 needs a GPU; choose auto, bf16 or fp32")
    if fault := recipe.check_ranks(ranks):
        raise MongeError(fault)
    owns_folder = launched is None or os.environ["RANK"] == "0"
    with plan.folder.claim(recipe, plan.inputs.fingerprint) if owns_folder else nullcontext():
        return train_here(plan) if launched or ranks == 1 else launch(plan, ranks)


def train_here(plan: RunPlan) -> bool:
    stop = threading.Event()
    with on_stop_signal(lambda _: stop.set()):  # before the slow imports, so that an early signal is not fatal
        from monge_dist.run.session import train_rank

        return train_rank(plan, stop)


def gpu_count() -> int:
    if not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
        return 0  # no driver, so spare the seconds that importing torch takes
    import torch

    return torch.cuda.device_count()
