"""Slurm's commands."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from monge_dist.cluster.inherited import inherited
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
    """Returns the job's id. With `after`, it starts once that job has ended, and goes on only if that succeeded.

    `afterok` cannot say so: newer versions of Slurm end a job that has had a grace time as PREEMPTED, even with exit
    code 0 and after a requeue. The script gets the other job's id, and looks for the mark that it left.
    """
    words = [f"--dependency=afterany:{after}", str(script), after] if after else [str(script)]
    result = subprocess.run(["sbatch", "--parsable", *words], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise MongeError(f"sbatch refused {script}: {result.stderr.strip()}")
    return result.stdout.split()[-1].partition(";")[0]


def job_state(job: str) -> str | None:
    """None if Slurm is absent, or has forgotten the job."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
    try:
        variables = inherited(os.environ)
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
