"""What a task module builds."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from monge_dist.core.protocols import Task
from monge_dist.evaluation.diagnosis import Diagnosis
from monge_dist.evaluation.report import Figure
from monge_dist.networks.building import MapDescription


@dataclass(frozen=True)
class Job:
    task: Task
    description: MapDescription
    diagnose: Callable[[nn.ModuleDict], Diagnosis]  # of the networks that the run keeps
    draw: Callable[[nn.ModuleDict], list[Figure]] | None = None  # if set, training ends with a report
    has_closed_form_start: bool = False  # which is a usable map, should training only make it worse
