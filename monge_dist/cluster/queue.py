"""Slurm's commands."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from monge_dist.config.errors import MongeError

ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "OUT_OF_MEMORY",
    "DEADLINE",
    "BOOT_FAIL",
)
_SECONDS_TO_ANSWER = 10


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise MongeError("sbatch is not on the PATH; run this on a login node, or pass --dry-run")


def submit(script: Path, environment: Mapping[str, str], after: str | None = None) -> str:
    """Returns the job's id. With `after`, it starts only once that job has succeeded, and is dropped if that fails."""
    dependency = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    command = ["sbatch", "--parsable", *dependency, str(script)]
    result = subprocess.run(command, env=os.environ | dict(environment), capture_output=True, text=True)
    if result.returncode:
        raise MongeError(f"sbatch refused {script}: {result.stderr.strip()}")
    return result.stdout.split()[-1].partition(";")[0]


def job_state(job: str) -> str | None:
    """None if Slurm is absent, or has forgotten the job."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
