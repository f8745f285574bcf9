"""`fit` and `load`. They import torch when they are called."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monge_dist.maps.transport_map import TransportMap

_FIGURES = ("map.png", "grid.png", "world.png", "errors.png", "pca.png")


def fit(
    source: Any,
    target: Any = None,
    cost: Any = None,
    *,
    epsilon: float | None = None,
    pairs: Any = None,
    source_condition: Any = None,
    target_condition: Any = None,
    held_out_conditions: Any = None,
    unbalanced: bool | float | None = None,
    source_where: str | None = None,
    target_where: str | None = None,
    representation: str | None = None,
    source_weights: Any = None,
    target_weights: Any = None,
    solver: Any = None,
    map: Any = None,
    potential: Any = None,
    init: Any = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    nproc: int | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "TransportMap":
    """Learn the T with T♯ρa = ρb that minimises E c(x, T(x)), from unpaired samples of ρa and ρb.

    - `source`, `target`: rows [N, n] and [M, m], as anything that `Distribution.of` takes. Or one `Problem` alone.
    - `cost`: a name, a `Cost`, or a function from tensors [B, n] and [B, m] to [B]. Unset, `"quadratic"`.
    - `epsilon`: in the cost's units. With it, T draws from the [entropic plan](stochastic.md), and may also learn from
      `pairs`: two tables (x, y) whose rows belong together.
    - `source_condition`, `target_condition`: names of columns, or a value for each row. T then takes a
      [condition](conditions.md). `held_out_conditions` is a list of those to leave out and score.
    - `unbalanced`: True, or τ in the cost's units, lets [mass grow and shrink](unbalanced.md); see `T.mass`.
    - `source_where`, `target_where`: choose rows, as `"day=2"` does. Without a `target`, it is the source's other rows.
    - `representation`: of an AnnData, `"X"`, a layer or a key of `obsm`.
    - `source_weights`, `target_weights`: a column's name, or one number for each row.
    - `solver`: a recipe's `objective`, or a subclass of `Solver`. Unset, closed forms compete with one that suits.
    - `map`, `potential`: your own networks, [B, n] → [B, m] and [B, m] → [B], or functions that make them.
    - `init`: a `TransportMap`, a run folder or a map's file to fine-tune.
    - `max_seconds`: plans the run to end in about this time. Without it, a run is repeatable from `seed`, by default 0.
    - `nproc`: ranks to start. `out`: a run folder to keep; the same call resumes it.
    - `settings`: recipe keys, as in `{"train.steps": 5000}`.

    Raises `MongeError` on bad input, and where the map would be broken.
    """
    started = time.time()
    from monge_dist.launch.fit import plan_fit, spelled
    from monge_dist.launch.map_files import open_map
    from monge_dist.launch.train import train
    from monge_dist.solvers.validator import Validator

    objects = {"objective": solver, "map.kind": map, "potential.kind": potential, "train.init": init}
    given: dict[str, Any] = {
        "epsilon": epsilon,
        "unbalanced": unbalanced,
        "train.seed": seed,
        "train.max_seconds": max_seconds,
    }
    rows = {"source_where": source_where, "target_where": target_where, "representation": representation}
    given |= {f"data.{key}": value for key, value in (rows | {"held_out_conditions": held_out_conditions}).items()}
    given |= {key: spelled(value) for key, value in objects.items()}
    values = {key: value for key, value in given.items() if value is not None} | dict(settings or {})
    with TemporaryDirectory() as scratch:
        data = {"source": source, "source_weights": source_weights, "source_condition": source_condition}
        data |= {"target": target, "target_weights": target_weights, "target_condition": target_condition}
        plan, problem = plan_fit(data | {"pairs": pairs}, cost, values, os.fspath(out or scratch), started, out is None)
        if not train(replace(plan, joins_launcher=False, is_kept=out is not None), nproc):
            raise KeyboardInterrupt
        kinds = {"map": plan.recipe.map.kind, "potential": plan.recipe.potential.kind}
        transport = open_map(plan.folder.path, kinds, problem.cost)
    transport.examples = Validator(problem.parts[-1]).shown_rows()
    return transport


def load(run: str | os.PathLike[str], *, map: Any = None, potential: Any = None, cost: Any = None) -> "TransportMap":
    """The map of a run folder, an exported file or a checkpoint, at a path or an fsspec URL. It is on the CPU.

    A file never runs code. So a map that was trained with your own networks needs `map` again, as `fit` took it.
    `T.potential` then needs `potential`, and `T.interpolate` under your own cost needs `cost`.
    """
    from monge_dist.core.costs import Cost
    from monge_dist.data.storage import Location
    from monge_dist.launch.fit import spelled
    from monge_dist.launch.map_files import open_map

    transport = open_map(run, {"map": spelled(map), "potential": spelled(potential)}, cost and Cost.of(cost))
    if (folder := Location.of(run)).is_local:
        with suppress(OSError):
            transport.picture = next((file.read() for name in _FIGURES if (file := folder / name).is_file()), None)
    return transport
