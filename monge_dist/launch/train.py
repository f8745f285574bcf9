"""Check a run, claim its folder and start its ranks."""

import os
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import is_main_process, launched_ranks
from monge_dist.config.signals import STOP_FILE_VARIABLE, on_stop_signal
from monge_dist.core.gpus import gpu_count
from monge_dist.launch.claiming import claim
from monge_dist.launch.launcher import check_nproc, launch
from monge_dist.launch.needs import check_needs
from monge_dist.launch.plan import RunPlan
from monge_dist.launch.sizing import sized


def train(plan: RunPlan, nproc: int | None = None) -> bool:
    """Returns whether the run finished, as against being stopped by a signal."""
    recipe, launched = plan.recipe, launched_ranks() if plan.joins_launcher else None
    gpus = gpu_count(recipe.engine.device)
    check_nproc(nproc, launched, gpus)
    ranks = launched or nproc or (max(1, gpus) if recipe.engine.kind in ("ddp", "deepspeed") else 1)
    plan = replace(plan, recipe=(recipe := sized(recipe, plan.stated, ranks if gpus else 0, plan.folder)))
    if fault := recipe.check_ranks(ranks, on_gpus=gpus > 0):
        raise MongeError(fault)
    check_needs(recipe, plan.folder, evaluates=False, inputs=plan.inputs, fetches=True)
    with claim(plan.folder, recipe, plan.inputs.fingerprint) if not launched or is_main_process() else nullcontext():
        if launched or ranks == 1:
            return train_here(plan)
        return launch(partial(train_here, replace(plan, joins_launcher=True)), ranks, saves_on_signal=True)


def train_here(plan: RunPlan) -> bool:
    stop, stop_file = threading.Event(), os.environ.get(STOP_FILE_VARIABLE)
    with on_stop_signal(lambda _: stop.set()):  # before the slow imports, so that an early signal is not fatal
        from monge_dist.launch.session import train_rank

        return train_rank(plan, lambda: stop.is_set() or bool(stop_file and os.path.exists(stop_file)))
