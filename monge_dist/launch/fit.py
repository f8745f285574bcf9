"""From two sets of samples and a cost to a plan, with no recipe."""

import os
from collections.abc import Mapping
from statistics import fmean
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


def plan_fit(
    data: Mapping[str, Any], cost: Any, settings: Mapping[str, Any], out: str, started: float, is_quiet: bool = False
) -> tuple[RunPlan, "Problem"]:
    """`data` has the `source`, and any of `target`, their weights and conditions, and `pairs`, by `fit`'s names.

    What was read is printed; if `is_quiet`, only where something is left out.
    """
    stated: dict[str, Any] = {"task": "arrays"}
    data = {key: value for key, value in data.items() if value is not None}
    if "target" not in data and dict(flatten(settings)).get("data.source_where"):
        data["target"] = data["source"]
    if "target" not in data:
        given: Any = data.get("source")
        if cost is not None or data.keys() - {"source", "pairs"} or not hasattr(given, "sides"):
            raise MongeError("fit takes a source and a target, or one Problem, which has its own cost and weights")
        data, cost = {"pairs": given.pairs} | data | {"source": given.source, "target": given.target}, given.cost
        stated |= {"train.seed": given.seed, "data.held_out": given.held_out, "unbalanced": given.unbalanced}
        stated |= {"data.held_out_conditions": list(given.held_out_conditions)}
        stated |= {"epsilon": given.epsilon} if given.epsilon else {}
    if getattr(cost, "is_builtin", False) and not cost.is_wrapped:
        stated |= {"cost": cost.named.model_dump()}
    elif cost is not None:
        stated["cost.name"] = spelled(cost)
    # Only their names, since the ranks get the problem itself.
    for key, value in data.items():
        keys = ("source_pairs", "target_pairs") if key == "pairs" else (key,)
        names = _as_names(value) if key.endswith("_condition") else None
        stated |= {f"data.{name}": names or "".join(spelled(value)) for name in keys if value is not None}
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
        problem = open_problem(asked, data)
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


def _as_names(condition: Any) -> str | None:
    """A list of columns, as a recipe has it. A list with a label for each row would have repeats."""
    is_listed = isinstance(condition, list | tuple) and all(isinstance(n, str) and "," not in n for n in condition)
    return ",".join(condition) if is_listed and len(set(condition)) == len(condition) else None


def _of_init(asked: ArraysRecipe) -> dict[str, Any]:
    """A fine-tuned map keeps its solver and its shapes."""
    if not asked.train.init:
        return {}
    from monge_dist.launch.map_files import read_map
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
    rows = [part.balanced.effective_rows for part in problem.parts]
    found = fit_defaults(objective, takes_turns, max(n, m), fmean(rows), asked.train.max_seconds, own_width, len(rows))
    # Noise could leave the domain of a user's cost.
    return found if problem.cost.is_builtin else override(found, {"data.noise": 0})
