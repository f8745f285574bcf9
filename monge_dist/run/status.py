"""Where a run stands, from its files and from Slurm. Nothing here is slow to import."""

import json
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from monge_dist.cluster import queue
from monge_dist.run.folder import RunFolder


def jobs_file(folder: RunFolder) -> Path:
    return folder.slurm / "jobs.json"


def submitted_jobs(folder: RunFolder) -> dict[str, str]:
    return json.loads(file.read_text()) if (file := jobs_file(folder)).is_file() else {}


def run_status(folder: RunFolder) -> dict[str, Any]:
    jobs = {name: {"id": job, "state": queue.job_state(job)} for name, job in submitted_jobs(folder).items()}
    if jobs and not folder.recipe_file.exists():
        return {"state": "not started", "step": 0, "jobs": jobs}
    recipe, progress = folder.read_tables(), folder.read_progress()
    step, newest = next(iter(folder.checkpoints(recipe["checkpoint"].get("url")).newest_first()), (0, None))
    state = progress.get("state", "finished" if folder.map_file.exists() else "running")
    if folder.is_live():
        state = "running"
    elif state == "running" and jobs.get("train", {}).get("state") != "RUNNING":  # a lock may not span the nodes
        state = "interrupted"
    return {
        "state": state,
        "step": progress.get("step", step),
        "steps": recipe["train"]["steps"],
        "samples_per_second": progress.get("samples_per_second"),
        "seconds_left": progress.get("seconds_left"),
        "seconds_since_update": round(time.time() - progress["time"]) if progress else None,
        "last_checkpoint": newest and {"step": step, "file": str(newest)},
        "best_step": progress.get("best_step"),
        "jobs": jobs,
    }


def describe(status: dict[str, Any]) -> str:
    lines = {"state": status["state"]}
    if "steps" in status:
        lines["step"] = f"{status['step']} of {status['steps']}"
        if speed := status["samples_per_second"]:
            lines["speed"] = f"{speed:,.0f} samples a second"
        if status["seconds_left"] is not None:
            lines["time left"] = str(timedelta(seconds=round(status["seconds_left"])))
        if status["seconds_since_update"] is not None:
            lines["updated"] = f"{timedelta(seconds=status['seconds_since_update'])} ago"
        last = status["last_checkpoint"]
        lines["last checkpoint"] = f"step {last['step']}, {last['file']}" if last else "none"
        if status["best_step"]:
            lines["best checkpoint"] = f"step {status['best_step']}"
    for name, job in status["jobs"].items():
        lines[f"{name} job"] = f"{job['id']} {job['state'] or 'not in the queue'}"
    return "\n".join(f"{name:<16} {text}" for name, text in lines.items())
