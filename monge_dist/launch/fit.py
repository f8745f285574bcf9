"""From two sets of samples and a cost to a plan, with no recipe."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monge_dist.config import trust
from monge_dist.config.choices import as_listed
from monge_dist.config.errors import MongeError
from monge_dist.config.fit_defaults import fit_defaults
from monge_dist.config.loading import flatten, override, parse, parse_recipe, public_values
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import ArraysRecipe
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.core.gpus import usable_gpus
from monge_dist.launch.folder import RunFolder
from monge_dist.launch.plan import RunPlan

if TYPE_CHECKING:
    from monge_dist.problem import Problem

_KEPT_ON_RESUME = (
    "train.batch",
    "map.width",
    "map.lr",
    "map.sharpness",
    "potential.width",
    "potential.lr",
    "data.noise",
    "optimizer.weight_decay",
    "optimizer.betas",
)
_OF_THE_NETWORK = ("train.steps", "map.", "potential.")

Side = tuple[Any, Any]
"""Its data and its weights."""


def plan_fit(
    source: Side,
    target: Side,
    cost: Any,
    settings: Mapping[str, Any],
    out: str,
    started: float,
    is_quiet: bool = False,
    pairs: Any = None,
) -> tuple[RunPlan, "Problem"]:
    """What was read is printed; if `is_quiet`, only where something is left out."""
    stated: dict[str, Any] = {"task": "arrays"}
    if target[0] is None:
        if cost is not None or source[1] is not None or target[1] is not None or not hasattr(source[0], "sides"):
            raise MongeError("fit takes a source and a target, or one Problem, which has its own cost and weights")
        given = source[0]
        source, target, cost = (given.source, None), (given.target, None), given.cost
        stated |= {"train.seed": given.seed, "data.held_out": given.held_out}
        stated |= {"epsilon": given.epsilon} if given.epsilon else {}
        pairs = given.pairs if pairs is None else pairs
    if getattr(cost, "is_builtin", False):
        stated |= {"cost": cost.named.model_dump()}
    elif cost is not None:
        stated["cost.name"] = spelled(cost)
    for role, (data, weights) in (("source", source), ("target", target)):
        # Only their names, since the ranks get the problem itself.
        named = {f"data.{role}": spelled(data), f"data.{role}_weights": spelled(weights)}
        stated |= {key: "".join(name) for key, name in named.items() if name is not None}
    if pairs is not None:
        stated |= dict.fromkeys(("data.source_pairs", "data.target_pairs"), "".join(spelled(pairs)))
    stated = trust.asked(dict(flatten(stated)) | dict(flatten(settings)))
    if as_listed(str(stated.get("objective")), ["likelihood"]) == "likelihood":
        stated.setdefault("map.kind", "cmgn")
    if stated.get("epsilon") is not None:
        stated.setdefault("objective", "entropic")
    # Parsed once without the defaults, so that a mistyped key is refused before the data are read.
    stated = _of_init(parse(ArraysRecipe, override({}, stated))) | stated
    asked = parse(ArraysRecipe, override({}, stated))

    from monge_dist.apps.arrays.training import open_problem

    with usable_gpus(asked.engine.device):
        problem = open_problem(asked, source, target, pairs=pairs)
    if is_main_process() and (not is_quiet or any(side.notes for side in problem.sides)):
        print(problem.account, flush=True)

    if "objective" in stated:  # who names a solver wants its map
        stated.setdefault("candidates", ["network"])
    if any(key.startswith(_OF_THE_NETWORK) for key in stated):
        stated.setdefault("train.patience", 1)
    asked, folder = parse(ArraysRecipe, override({}, stated)), RunFolder(out)
    defaults = _defaults(asked, problem, is_decided="objective" in stated)
    if folder.checkpoints(None).newest_first():  # a run keeps the sizes that it began with, if the rules change
        saved = public_values(folder.read_recipe())
        defaults = override(defaults, {"train.steps": max(defaults["train"]["steps"], saved["train.steps"])})
        stated = {key: saved[key] for key in _KEPT_ON_RESUME} | stated
        stated.setdefault("train.patience", defaults["train"]["patience"] or 1)  # it has a network to go on with
    return RunPlan(parse_recipe(override(defaults, stated)), folder, problem, started), problem


def spelled(value: Any) -> Any:
    """How an argument stands in a recipe."""
    if value is None or isinstance(value, str | os.PathLike):
        return value and trust.asked(os.fspath(value))
    return trust.Given.of(value)


def _of_init(asked: ArraysRecipe) -> dict[str, Any]:
    """A fine-tuned map keeps its solver and its shapes."""
    if not asked.train.init:
        return {}
    from monge_dist.launch.export import read_map
    from monge_dist.solvers.base import shape_of

    about = read_map(asked.train.init).description
    if about.closed_form:
        return {}
    keys = {"map": shape_of(about.network), "potential": shape_of(about.potential) if about.potential else {}}
    if stochastic := about.stochastic:
        keys["potential"] = shape_of(stochastic.potential) if stochastic.potential else {}
        plan = {"epsilon": stochastic.epsilon, "bank": stochastic.bank, "mixture": stochastic.shape.components}
        return dict(flatten(keys)) | plan | {"objective": "entropic"}
    is_monotone = about.network.kind in MONOTONE_KINDS
    objective = "saddle" if about.potential or not about.canonical else "likelihood" if is_monotone else "two_way"
    return dict(flatten(keys)) | {"objective": objective}


def _defaults(asked: ArraysRecipe, problem: "Problem", is_decided: bool) -> dict[str, Any]:
    from monge_dist.nn.own import widest_layer
    from monge_dist.solvers.choice import default_objective, solver_for
    from monge_dist.solvers.saddle import SaddleSolver

    n, m = (side.dim for side in problem.sides)
    own = [(spec.kind, dims) for spec, dims in ((asked.map, (n, m)), (asked.potential, (m, 1))) if ":" in spec.kind]
    is_decided = is_decided or bool(own) or asked.map.kind in (*MONOTONE_KINDS, "transformer")
    objective = asked.objective if is_decided else default_objective(problem.cost, max(n, m))
    takes_turns = issubclass(solver_for(objective), SaddleSolver)
    own_width = max((widest_layer(kind, dims[0], dims[1] if takes_turns else 1) for kind, dims in own), default=0)
    found = fit_defaults(objective, takes_turns, max(n, m), problem.effective_rows, asked.train.max_seconds, own_width)
    # Noise could leave the domain of a user's cost.
    return found if problem.cost.is_builtin else override(found, {"data.noise": 0})
