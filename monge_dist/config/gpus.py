"""Whether a job is meant to run on GPUs, by its environment alone."""

import os
import re
from glob import glob

GPUS_VARIABLE = "MONGE_DIST_GPUS"  # the batch script's count of GPUs; 0 is a job for CPUs
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NONE_VISIBLE = ("", "-1", "NoDevFiles")  # the last is how an older Slurm says it
_SLURM_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
_DEVICE_FILES = "/dev/nvidia[0-9]*"


def is_cpu_asked_for() -> bool:
    return os.environ.get(GPUS_VARIABLE) == "0" or (os.environ.get(_VISIBLE) in _NONE_VISIBLE and not _allocation())


def why_gpus_are_due() -> str | None:
    """What shows that this job has GPUs, whether or not torch can use them."""
    if is_cpu_asked_for():
        return None
    if name := _allocation() or (_VISIBLE in os.environ and _VISIBLE):
        return f"this job was given GPUs ({name}={os.environ[name]})"
    # A job that Slurm keeps from a node's GPUs still sees their files.
    files = [file for file in sorted(glob(_DEVICE_FILES)) if os.access(file, os.R_OK | os.W_OK)]
    return f"this machine has a GPU ({files[0]})" if files else None


def _allocation() -> str | None:
    """The variable that tells of it. A count may name the model too, as in `h100:2`."""
    counts = (name for name in (GPUS_VARIABLE, *_SLURM_COUNTS) if re.search(r"[1-9]\d*$", os.environ.get(name, "")))
    return next(counts, None) or next(filter(os.environ.get, _SLURM_LISTS), None)
