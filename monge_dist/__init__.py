"""Neural Monge maps from unpaired samples. Importing this package does not import torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from monge_dist.api import fit, load
from monge_dist.config.errors import MongeError

if TYPE_CHECKING:
    from monge_dist.apps.text_to_image.pictures import load_decoder
    from monge_dist.config.specs import SolverSettings
    from monge_dist.core.costs import Cost
    from monge_dist.core.protocols import Phase, Stream, Validation
    from monge_dist.distributions.arrays import ArrayDistribution
    from monge_dist.distributions.base import Distribution
    from monge_dist.distributions.pairs import Pairs
    from monge_dist.distributions.shards import ShardDistribution, ShardTable
    from monge_dist.estimator import MongeTransport
    from monge_dist.maps.conditional import ConditionalMap
    from monge_dist.maps.transport_map import TransportMap
    from monge_dist.metrics.diagnosis import Diagnosis
    from monge_dist.metrics.paired import sliced_wasserstein
    from monge_dist.nn.monotone import CascadedMGN, ModularMGN
    from monge_dist.problem import Problem
    from monge_dist.solvers.base import NoSolver, Solver
    from monge_dist.solvers.choice import solver_for
    from monge_dist.solvers.conditional import ConditionalSolver
    from monge_dist.solvers.conditional_selection import ConditionalValidator
    from monge_dist.solvers.entropic import EntropicSolver
    from monge_dist.solvers.likelihood import LikelihoodSolver
    from monge_dist.solvers.saddle import SaddleSolver
    from monge_dist.solvers.selection import SelectingValidator
    from monge_dist.solvers.two_way import TwoWaySolver
    from monge_dist.solvers.validator import Validator

_HOMES = {
    "TransportMap": "maps.transport_map",
    "ConditionalMap": "maps.conditional",
    "MongeTransport": "estimator",
    "load_decoder": "apps.text_to_image.pictures",
    "Problem": "problem",
    "Cost": "core.costs",
    "Distribution": "distributions.base",
    "ArrayDistribution": "distributions.arrays",
    "ShardDistribution": "distributions.shards",
    "ShardTable": "distributions.shards",
    "Pairs": "distributions.pairs",
    "Solver": "solvers.base",
    "SaddleSolver": "solvers.saddle",
    "TwoWaySolver": "solvers.two_way",
    "EntropicSolver": "solvers.entropic",
    "LikelihoodSolver": "solvers.likelihood",
    "ConditionalSolver": "solvers.conditional",
    "NoSolver": "solvers.base",
    "solver_for": "solvers.choice",
    "SolverSettings": "config.specs",
    "Phase": "core.protocols",
    "Stream": "core.protocols",
    "Validator": "solvers.validator",
    "SelectingValidator": "solvers.selection",
    "ConditionalValidator": "solvers.conditional_selection",
    "Validation": "core.protocols",
    "Diagnosis": "metrics.diagnosis",
    "sliced_wasserstein": "metrics.paired",
    "CascadedMGN": "nn.monotone",
    "ModularMGN": "nn.monotone",
}
__all__ = ["MongeError", "fit", "load"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
