"""Which kind of distribution suits what a user gives."""

import os
from collections.abc import Iterable, Sequence
from inspect import signature
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.trust import import_asked, names_code
from monge_dist.data.labels import Labels, chosen_rows, named_columns
from monge_dist.data.manifest import PartName, is_shard_set
from monge_dist.data.samples import as_sheet
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.tables.annotated import is_annotated
from monge_dist.data.tables.items import open_items
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.spilling import joined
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
    condition: Any = None,
    where: str | None = None,
    representation: str | None = None,
    aside: Sequence[Any] = (),
) -> Distribution:
    """`aside` are the other side's condition and such. Where they name columns of this table, those are left out."""

    def table(given: Any) -> Distribution:
        sheet = as_sheet(given, role, columns, representation)
        reasons = dict.fromkeys(
            (n for names in (*aside, condition) for n in named_columns(names, sheet)), "a condition"
        )
        if where:
            place, is_kept = chosen_rows(sheet, where)
            sheet, reasons[place] = sheet.where(is_kept, f"the rows with {where}, of {len(is_kept):,}"), "a condition"
        found = ArrayDistribution(sheet.setting_aside(reasons) if reasons else sheet, weights, columns, role)
        found.representation = representation
        return _with_condition(found, condition, sheet)

    origin = f"the {role}"
    found: Distribution
    if isinstance(data, str) and names_code(data):
        data = _made(import_asked(f"data.{role}", data), origin)
    if isinstance(data, Distribution):
        found = data
    elif is_annotated(data):
        return table(data)
    elif isinstance(data, str | os.PathLike) and is_shard_set(data):
        shards = ShardSet(os.fspath(data))
        parts: tuple[PartName, PartName] = ("source", "target") if shards.manifest.pixels else ("text", "image")
        found = ShardDistribution(shards, parts[role == "target"], tokens=tokens)
    elif isinstance(data, str | os.PathLike | list | tuple) or any(hasattr(data, name) for name in _OF_ARRAYS):
        return table(data)
    elif hasattr(data, "rvs"):  # SciPy's
        found = SamplerDistribution(lambda rows: data.rvs(size=rows, random_state=np.random.randint(2**32)), role)
    elif hasattr(data, "batch_shape"):  # torch's
        found = SamplerDistribution(lambda rows: data.sample((rows,)), role)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset | dict):
        if len(data) <= _MOST_ROWS_READ_AT_ONCE:
            return table(open_items((data[n] for n in range(len(data))), origin))
        found = DatasetDistribution(data, role)
    elif isinstance(data, Iterable) and not isinstance(data, dict):
        return table(open_items(data, origin, most_rows))
    elif callable(draw := getattr(data, "sample", data)):
        found = SamplerDistribution(draw, role)
    else:
        return table(data)  # which says what is wrong with it
    refuse_table_options(found.origin, weights, columns)
    if where:
        raise MongeError(f"{found.origin} has no columns to choose its rows by")
    return _with_condition(found, condition, None)


def _with_condition(side: Distribution, condition: Any, sheet: Sheet | None) -> Distribution:
    if condition is None:
        return side
    if isinstance(side, ShardDistribution):  # its conditions' rows lie mixed in its blocks
        rows = joined(np.asarray(block[side.field], np.float32) for block in side.vector_blocks().blocks())
        side = ArrayDistribution(rows).configured(
            origin=side.origin, account=side.account, clip=side.clip, holds_captions=side.holds_captions
        )
    if not isinstance(side, ArrayDistribution):
        raise MongeError(f"{side.origin} makes its rows as training goes, so they can have no conditions")
    labels = Labels.of(condition, sheet, f"the condition of {side.origin}")
    if len(labels) != (count := len(side.samples.values)):
        raise MongeError(f"{labels.origin} has {len(labels):,} rows, and {side.origin} has {count:,}")
    return side.configured(labels=labels)


def _made(named: Any, origin: str) -> Any:
    """A function that needs an argument is a sampler."""
    if not callable(named) or any(p.default is p.empty for p in signature(named).parameters.values()):
        return named
    try:
        return named()
    except Exception as error:  # the user's code may raise anything
        raise MongeError(f"{origin} could not be made: {describe(error)}") from error
