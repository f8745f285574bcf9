"""The solver that a recipe's `objective` names."""

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.config.trust import import_asked
from monge_dist.core.costs import Cost
from monge_dist.solvers.base import Solver
from monge_dist.solvers.canonical import MonotoneSolver
from monge_dist.solvers.entropic import EntropicSolver
from monge_dist.solvers.likelihood import LikelihoodSolver
from monge_dist.solvers.saddle import GanSolver, SaddleSolver
from monge_dist.solvers.two_way import TwoWaySolver

SOLVERS: dict[str, type[Solver]] = {
    "saddle": SaddleSolver,
    "two_way": TwoWaySolver,
    "entropic": EntropicSolver,
    "likelihood": LikelihoodSolver,
    "wasserstein_gan": GanSolver,
}
_LEAST_SPHERE_DIM_FOR_TWO_WAY = 32  # below it, the sphere is too far from flat


def solver_for(objective: str, map_kind: str = "skip") -> type[Solver]:
    """The class that a recipe's `objective` names."""
    if ":" not in objective:
        return MonotoneSolver if objective == "saddle" and map_kind in MONOTONE_KINDS else SOLVERS[objective]
    if not (isinstance(found := import_asked("objective", objective), type) and issubclass(found, Solver)):
        raise MongeError(f"objective={objective} is not a subclass of monge_dist.Solver")
    return found


def default_objective(cost: Cost, dim: int) -> str:
    is_flat = not cost.on_sphere or dim >= _LEAST_SPHERE_DIM_FOR_TWO_WAY
    return "two_way" if cost.is_quadratic and is_flat else "saddle"
