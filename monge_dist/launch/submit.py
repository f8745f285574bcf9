"""A run, or a shard build, as a chain of Slurm jobs."""

import json
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from monge_dist.cluster import queue
from monge_dist.cluster.script import BatchJob
from monge_dist.config.errors import MongeError
from monge_dist.config.loading import flatten, to_toml
from monge_dist.config.recipe import Recipe, TextToImageRecipe
from monge_dist.config.site import Site
from monge_dist.config.specs import Spec
from monge_dist.data.ownership import Ledger
from monge_dist.data.storage import Location
from monge_dist.launch.claiming import check_accepts
from monge_dist.launch.folder import RECIPE_NAME, RunFolder
from monge_dist.launch.needs import check_needs
from monge_dist.launch.preflight import is_still_to_repack, open_inputs
from monge_dist.launch.reuse import is_code, words_to_evaluate
from monge_dist.launch.status import jobs_file, submitted_jobs
from monge_dist.launch.unrecorded import files_of_job

_CHECK_TIME = "00:05:00"


def run_jobs(recipe: Recipe, site: Site, nodes: int, folder: RunFolder, evaluates: bool) -> list[BatchJob]:
    """Training, then evaluation. Refuses now what would fail after hours in the queue."""
    if recipe.engine.device == "cuda" and not site.gpus_per_node:
        raise MongeError("engine.device=cuda needs GPUs, and the site profile asks for none; set site.gpus_per_node")
    if recipe.engine.device == "cpu" and site.gpus_per_node:
        raise MongeError("engine.device=cpu would leave the site profile's GPUs idle; add site.gpus_per_node=0")
    if fault := recipe.check_ranks(nodes * site.node_ranks, on_gpus=site.gpus_per_node > 0):
        raise MongeError(fault)
    job = submitted_jobs(folder).get("train")
    if job and (state := queue.job_state(job)) not in (None, *queue.ENDED):
        raise MongeError(f"job {job} is {state} for {folder.path}; cancel it first, or choose another --out")
    if folder.is_live():
        raise MongeError(f"another job is training in {folder.path}")
    if isinstance(recipe, TextToImageRecipe) and is_still_to_repack(recipe.data, folder):
        folder.check_is_ours()  # the job repacks them: a login node is no place for that
        inputs = None
    else:
        check_accepts(folder, recipe, (inputs := open_inputs(recipe, folder)).fingerprint)
    check_needs(recipe, folder, evaluates, inputs)
    if inputs and (recipe.train.init or any(map(is_code, flatten(recipe.model_dump())))):
        from monge_dist.launch.session import assemble

        assemble(recipe, inputs, folder.init_file if folder.init_file.exists() else recipe.train.init)

    run, copy, urls = str(folder.path), folder.slurm / RECIPE_NAME, _texts(recipe)
    training = BatchJob(
        "train",
        ["train", str(copy), "--out", run],
        folder.slurm,
        nodes,
        progress=folder.progress_file,
        files={copy: to_toml(recipe)},
        urls=urls,
    )
    evaluation = BatchJob(
        "evaluate", ["evaluate", run, *words_to_evaluate(recipe)], folder.slurm, nodes=1, after_tasks=1, urls=urls
    )
    return [training, *[evaluation] * evaluates]


def check_writable(url: str) -> None:
    (probe := Location.of(url) / f"probe-{uuid.uuid4().hex}").write(b"")
    probe.remove()


def check_job(recipe: Recipe, nodes: int, folder: RunFolder) -> BatchJob:
    inputs = open_inputs(recipe, folder)
    check_accepts(folder, recipe, inputs.fingerprint)
    shards = [inputs.url] if hasattr(inputs, "url") else []
    return BatchJob("check", ["check", *shards], folder.slurm, nodes, time=_CHECK_TIME)


def build_jobs(arguments: Sequence[str], spec: Spec, tasks: int, logs: Path) -> list[BatchJob]:
    """`arguments` are those of a `shards build`, and `spec` is what they ask for."""
    urls = _texts(spec)
    return [
        BatchJob("scan", [*arguments, "--stage", "scan"], logs, array=tasks, needs_gpu=False, urls=urls),
        BatchJob("encode", [*arguments, "--stage", "encode"], logs, array=tasks, after_tasks=tasks, urls=urls),
        BatchJob("finish", arguments, logs, after_tasks=tasks, needs_gpu=False, urls=urls),
    ]


def submit_chain(jobs: Sequence[BatchJob], site: Site, folder: RunFolder | None = None) -> None:
    """Each job starts when the one before it has succeeded."""
    queue.require_slurm()
    scripts = [job.script(site) for job in jobs]
    files = [job.logs / f"{job.name}.sbatch" for job in jobs]
    if folder:
        files[0] = folder.path / "job.sbatch"
    for file in [*files, *(file for job in jobs for file in job.files)]:
        Ledger(Location.of(file.parent), partial(files_of_job, file)).claim(file.name)
    ids: dict[str, str] = {}
    for job, script, file in zip(jobs, scripts, files, strict=True):
        job.logs.mkdir(parents=True, exist_ok=True)
        Location.of(file).write(script.encode())
        ids[job.name] = queue.submit(file, job.environment(site), after=next(reversed(ids.values()), None))
        print(f"submitted {job.name} as job {ids[job.name]}: {file}")
        if folder:
            Location.of(jobs_file(folder)).write(json.dumps(ids).encode())
    print(f"logs: {jobs[0].logs}")


def _texts(spec: Spec) -> list[str]:
    values = (value if isinstance(value, list) else [value] for _, value in flatten(spec.model_dump()))
    return [item for items in values for item in items if isinstance(item, str)]
