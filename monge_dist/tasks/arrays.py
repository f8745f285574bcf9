"""A map between two sets of vectors, under any cost."""

import torch

from monge_dist.config.recipe import VectorRecipe
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.core.protocols import Task
from monge_dist.data.stream import BatchShare
from monge_dist.networks.building import MapDescription
from monge_dist.tasks.array_examiner import Examiner
from monge_dist.tasks.array_inputs import ArrayInputs, Rowset
from monge_dist.tasks.array_solvers import SaddleSolver, Solver, TwoWaySolver
from monge_dist.tasks.job import Job
from monge_dist.tasks.monotone_solvers import LikelihoodSolver, MonotoneSaddleSolver


def build_job(recipe: VectorRecipe, inputs: ArrayInputs, share: BatchShare, device: torch.device) -> Job:
    source, target = (
        Rowset(samples, inputs, recipe.data.held_out, (recipe.train.seed, number))
        for number, samples in enumerate((inputs.source, inputs.target))
    )
    description = MapDescription(
        network=recipe.map,
        source_width=inputs.source.width,
        target_width=inputs.target.width,
        on_sphere=inputs.cost.on_sphere,
        source_names=inputs.source.names,
        source_left_out=inputs.source.left_out,
        target_names=inputs.target.names,
        needs_fp64=inputs.needs_fp64,
    )
    setting = (recipe, description, source.side, target.side)
    solver: Solver
    if recipe.map.kind in MONOTONE_KINDS:
        solver = (LikelihoodSolver if recipe.objective == "likelihood" else MonotoneSaddleSolver)(*setting)
    else:
        solver = TwoWaySolver(*setting) if recipe.objective == "two_way" else SaddleSolver(*setting, inputs.cost)
    streams = (
        source.stream(solver, True, recipe.data.noise, share, device),
        target.stream(solver, False, recipe.data.noise, share, device),
    )
    examiner = Examiner(solver, source, target, device)
    task = Task(
        solver.networks,
        solver.phases(streams),
        dict(zip(("source", "target"), streams, strict=True)),
        judge=examiner.judge,
    )
    return Job(task, solver.description, examiner.diagnose, examiner.draw, recipe.start.kind == "gaussian")
