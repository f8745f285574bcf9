"""Which kind of distribution suits what a user gives."""

import os
from collections.abc import Iterable
from inspect import signature
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.trust import import_asked, names_code
from monge_dist.data.manifest import PartName, is_shard_set
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables.items import open_items
from monge_dist.distributions.arrays import ArrayDistribution
from monge_dist.distributions.base import Distribution, refuse_table_options
from monge_dist.distributions.generated import DatasetDistribution, SamplerDistribution
from monge_dist.distributions.shards import ShardDistribution

_MOST_ROWS_READ_AT_ONCE = 2**17
_OF_ARRAYS = ("__array__", "tocsr", "columns")


def open_distribution(
    data: Any,
    role: str,
    weights: Any = None,
    columns: list[str] | None = None,
    most_rows: int | None = None,
    tokens: bool = False,
) -> Distribution:
    origin = f"the {role}"
    found: Distribution
    if isinstance(data, str) and names_code(data):
        data = _made(import_asked(f"data.{role}", data), origin)
    if isinstance(data, Distribution):
        found = data
    elif isinstance(data, str | os.PathLike) and is_shard_set(data):
        shards = ShardSet(os.fspath(data))
        parts: tuple[PartName, PartName] = ("source", "target") if shards.manifest.pixels else ("text", "image")
        found = ShardDistribution(shards, parts[role == "target"], tokens=tokens)
    elif isinstance(data, str | os.PathLike | list | tuple) or any(hasattr(data, name) for name in _OF_ARRAYS):
        return ArrayDistribution(data, weights, columns, role)
    elif hasattr(data, "rvs"):  # SciPy's
        found = SamplerDistribution(lambda rows: data.rvs(size=rows, random_state=np.random.randint(2**32)), role)
    elif hasattr(data, "batch_shape"):  # torch's
        found = SamplerDistribution(lambda rows: data.sample((rows,)), role)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset | dict):
        if len(data) <= _MOST_ROWS_READ_AT_ONCE:
            return ArrayDistribution(open_items((data[n] for n in range(len(data))), origin), weights, columns, role)
        found = DatasetDistribution(data, role)
    elif isinstance(data, Iterable) and not isinstance(data, dict):
        return ArrayDistribution(open_items(data, origin, most_rows), weights, columns, role)
    elif callable(draw := getattr(data, "sample", data)):
        found = SamplerDistribution(draw, role)
    else:
        return ArrayDistribution(data, weights, columns, role)  # which says what is wrong with it
    refuse_table_options(found.origin, weights, columns)
    return found


def _made(named: Any, origin: str) -> Any:
    """A function that needs an argument is a sampler."""
    if not callable(named) or any(p.default is p.empty for p in signature(named).parameters.values()):
        return named
    try:
        return named()
    except Exception as error:  # the user's code may raise anything
        raise MongeError(f"{origin} could not be made: {describe(error)}") from error
