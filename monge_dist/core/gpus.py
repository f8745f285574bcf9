"""The GPUs that a job can use. One that has GPUs and cannot use them is stopped, with torch's reason."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from monge_dist.config.errors import MongeError
from monge_dist.config.gpus import GPUS_VARIABLE, is_cpu_asked_for, why_gpus_are_due
from monge_dist.config.ranks import environment


@contextmanager
def usable_gpus(device: str | None = None) -> Iterator[int]:
    """How many GPUs the work inside has. `device` is `engine.device`, and holds for the processes that it starts."""
    count = gpu_count(device)
    with environment({GPUS_VARIABLE: str(count)}) if device in ("cpu", "cuda") else nullcontext():
        yield count


def gpu_count(device: str | None = None) -> int:
    """It takes none of their memory while they are sound, so a launcher may call it."""
    if device == "cpu" or (device != "cuda" and is_cpu_asked_for()):
        return 0
    why = "engine.device=cuda needs a GPU" if device == "cuda" else why_gpus_are_due()
    if not (why or shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
        return 0  # no driver, so spare the seconds that importing torch takes
    import torch

    if not (why or torch.cuda.is_available()):
        return 0
    with _stopping(why or "this machine has a GPU", has_key=device is not None) as doubts:
        if not torch.backends.cuda.is_built():
            raise RuntimeError(f"torch {torch.__version__} is a build for CPUs alone")
        torch.cuda.init()
        # torch only warns of a GPU that it has no kernels for, and some of those do work.
        for index in range(torch.cuda.device_count()) if doubts else ():
            _run_a_kernel(index)
        return torch.cuda.device_count()


def take_gpu(count: int) -> int:
    """Make this rank's GPU the current one. A launcher shows a rank all of its node's GPUs, or only its own."""
    import torch

    index = int(os.environ.get("LOCAL_RANK", 0)) % count
    with _stopping(f"this process was given GPU {index}", has_key=False):
        torch.cuda.set_device(index)
        _run_a_kernel(index)
    return index


def _run_a_kernel(index: int) -> None:
    import torch

    torch.ones(1, device=f"cuda:{index}").item()


@contextmanager
def _stopping(why: str, has_key: bool) -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        try:
            yield doubts
        except (RuntimeError, AssertionError) as error:
            reasons = [str(error).strip().partition("\n")[0], *(str(doubt.message) for doubt in doubts[:1])]
            if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) == "":
                reasons.append("CUDA_VISIBLE_DEVICES is empty, which hides every GPU")
            elif visible and "CUDA_VISIBLE_DEVICES" not in why:
                reasons.append(f"CUDA_VISIBLE_DEVICES is {visible}")
            said = ". ".join(" ".join(reason.split()).rstrip(".") for reason in reasons)
            way_out = "engine.device=cpu" if has_key else f"{GPUS_VARIABLE}=0 in the environment"
            raise MongeError(f"{why}, but CUDA does not work: {said}. To run on the CPU, set {way_out}") from error
