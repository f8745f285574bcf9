"""Neural Monge maps from unpaired samples. Importing this package does not import torch."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from monge_dist.config.errors import MongeError

if TYPE_CHECKING:
    from torch import nn

    from monge_dist.networks.monotone import CascadedMGN, ModularMGN

__all__ = ["CascadedMGN", "ModularMGN", "MongeError", "fit", "load"]


def __getattr__(name: str) -> Any:
    if name not in ("CascadedMGN", "ModularMGN"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from monge_dist.networks import monotone

    return getattr(monotone, name)


def fit(
    source: Any,
    target: Any,
    cost: str | Callable = "quadratic",
    *,
    source_weights: Any = None,
    target_weights: Any = None,
    max_seconds: float | None = None,
    seed: int = 0,
    nproc: int | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "nn.Module":
    """Learn the cheapest map from the distribution of `source`'s rows to that of `target`'s.

    The two are arrays, tensors, sparse matrices, data frames, or paths or URLs of tables. `cost` is a name, or a
    function from tensors [B, n] and [B, m] to [B]. `settings` overrides recipe keys, as in {"train.steps": 5000}.
    With `out`, the run folder is kept, progress is shown, and the same call resumes.

    Returns what `load` does. Raises `MongeError` on bad input, and where the map would be broken.
    """
    started = time.time()
    from monge_dist.run.fit import plan_fit
    from monge_dist.run.train import train

    with TemporaryDirectory() as scratch:
        sides, values = ((source, source_weights), (target, target_weights)), {"train.seed": seed, **(settings or {})}
        plan = plan_fit(*sides, cost, max_seconds, values, os.fspath(out or scratch), started, is_quiet=out is None)
        if not train(replace(plan, joins_launcher=False, is_kept=out is not None), nproc):
            raise KeyboardInterrupt
        return load(plan.folder.path)


def load(run: str | os.PathLike[str]) -> "nn.Module":
    """The trained map of a run folder or an exported file, on the CPU, with its weights frozen.

    It is differentiable in its input. Its `report` holds the error estimate, the two-sample test and the cost.
    """
    from monge_dist.run.export import ExportedMap

    exported = ExportedMap(run)
    vars(exported.module)["report"] = exported.diagnosis.values | {"notes": exported.diagnosis.notes}
    return exported.module
