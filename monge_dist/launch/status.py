"""Where a run stands, from its files and from Slurm. Nothing here is slow to import."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from monge_dist.cluster import queue
from monge_dist.data.records import read_record
from monge_dist.data.storage import Location
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.saved import Jobs

_LONGEST_SECONDS = 10**11


def jobs_file(folder: RunFolder) -> Path:
    return folder.slurm / "jobs.json"


def submitted_jobs(folder: RunFolder) -> dict[str, str]:
    advice = "see with squeue that no job of this run is queued, and remove it"
    jobs = read_record(Location.of(jobs_file(folder)), Jobs, advice)
    return {str(name): job for name, job in (jobs or {}).items()}


def run_status(folder: RunFolder) -> dict[str, Any]:
    jobs = {name: {"id": job, "state": queue.job_state(job)} for name, job in submitted_jobs(folder).items()}
    if jobs and not folder.recipe_file.exists():
        return {"state": "not started", "step": 0, "jobs": jobs}
    recipe, progress = folder.read_outline(), folder.read_progress()
    checkpoints = folder.saved_checkpoints()
    step, newest = next(iter(checkpoints.newest_first() if checkpoints else ()), (0, None))
    state = progress.state if progress else "finished" if folder.map_file.exists() else "running"
    reached = progress.step if progress else step
    if state == "finished" and 0 < reached < recipe.train.steps and not recipe.train.max_seconds:
        state = "running"  # it was extended, and killed before its first round
    if folder.is_live():
        state = "running"
    elif state == "running" and jobs.get("train", {}).get("state") != "RUNNING":  # a lock may not span the nodes
        state = "interrupted"
    return {
        "state": state,
        "step": reached,
        "steps": recipe.train.steps,
        "samples_per_second": progress and progress.samples_per_second,
        "seconds_left": progress and progress.seconds_left,
        "seconds_since_update": progress and round(time.time() - progress.time),
        "last_checkpoint": newest and {"step": step, "file": str(newest)},
        "best_step": progress and progress.best_step,
        "jobs": jobs,
    }


def describe(status: dict[str, Any]) -> str:
    lines = {"state": status["state"]}
    if "steps" in status:
        lines["step"] = f"{status['step']} of {status['steps']}"
        if speed := status["samples_per_second"]:
            lines["speed"] = f"{speed:,.0f} samples a second"
        if status["seconds_left"] is not None:
            lines["time left"] = str(timedelta(seconds=round(min(status["seconds_left"], _LONGEST_SECONDS))))
        if status["seconds_since_update"] is not None:
            lines["updated"] = f"{timedelta(seconds=status['seconds_since_update'])} ago"
        last = status["last_checkpoint"]
        lines["last checkpoint"] = f"step {last['step']}, {last['file']}" if last else "none"
        if status["best_step"]:
            lines["best checkpoint"] = f"step {status['best_step']}"
    for name, job in status["jobs"].items():
        lines[f"{name} job"] = f"{job['id']} {job['state'] or 'not in the queue'}"
    return "\n".join(f"{name:<16} {text}" for name, text in lines.items())
