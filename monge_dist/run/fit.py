"""From two sets of samples and a cost to a plan, with no recipe."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from monge_dist.config import trust
from monge_dist.config.choices import as_listed
from monge_dist.config.fit_defaults import default_objective, fit_defaults
from monge_dist.config.loading import flatten, override, parse, parse_recipe, public_values
from monge_dist.config.paths import IN_MEMORY
from monge_dist.config.ranks import is_main_process
from monge_dist.config.recipe import ArraysRecipe
from monge_dist.config.specs import MONOTONE_KINDS
from monge_dist.core.gpus import usable_gpus
from monge_dist.run.folder import RunFolder
from monge_dist.run.plan import RunPlan
from monge_dist.run.preflight import array_inputs

_KEPT_ON_RESUME = ("train.batch", "map.width", "map.lr", "potential.width", "potential.lr")


def plan_fit(
    source: tuple[Any, Any],
    target: tuple[Any, Any],
    cost: str | Callable,
    max_seconds: float | None,
    settings: Mapping[str, Any],
    out: str,
    started: float,
    is_quiet: bool = False,
) -> RunPlan:
    """Each side is its data and its weights. What was read is printed; if `is_quiet`, only a column left out is."""
    function = cost if callable(cost) else None
    stated: dict[str, Any] = {"task": "arrays", "cost.name": _spelled(cost), "train.max_seconds": max_seconds}
    for role, (data, weights) in (("source", source), ("target", target)):
        stated |= {f"data.{role}": _spelled(data), f"data.{role}_weights": _spelled(weights)}
    stated |= settings
    # Parsed once without the defaults, so that a mistyped key is refused before the data are read.
    stated = trust.asked(dict(flatten(stated)))
    if as_listed(str(stated.get("objective")), ["likelihood"]) == "likelihood":
        stated.setdefault("map.kind", "cmgn")
    asked = parse(ArraysRecipe, override({}, stated))
    sides = [
        (data, weights if weights is not None else getattr(asked.data, f"{role}_weights"))
        for role, (data, weights) in (("source", source), ("target", target))
    ]
    with usable_gpus(asked.engine.device):
        inputs = array_inputs(sides[0], sides[1], asked, function)
    if is_main_process() and (not is_quiet or inputs.source.left_out or inputs.target.left_out):
        print(inputs.account, flush=True)

    width, rows = (
        max(inputs.source.width, inputs.target.width),
        min(inputs.source.effective_rows, inputs.target.effective_rows),
    )
    is_decided = "objective" in stated or asked.map.kind in MONOTONE_KINDS
    objective = asked.objective if is_decided else default_objective(inputs.cost.name, width)
    defaults, folder = fit_defaults(objective, width, rows, asked.train.max_seconds), RunFolder(out)
    if folder.checkpoints(None).newest_first():  # a run keeps the sizes that it began with, if the rules change
        saved = public_values(folder.read_recipe())
        stated = {key: saved[key] for key in _KEPT_ON_RESUME} | stated
    return RunPlan(parse_recipe(override(defaults, stated)), folder, inputs, started)


def _spelled(value: Any) -> str | None:
    """How an argument stands in the saved recipe."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return None if value is None else IN_MEMORY + getattr(value, "__name__", type(value).__name__)
