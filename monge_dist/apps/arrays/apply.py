"""Map stored rows, in order and in constant memory."""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.config.errors import MongeError
from monge_dist.core.points import Points
from monge_dist.data.captions import count_captions, read_captions, starts_with_captions
from monge_dist.data.manifest import is_shard_set
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, annotated, check_embeddings, open_sheet, table_writer
from monge_dist.data.tables.coordinates import not_numbers
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.table import numbered_names
from monge_dist.nn.building import MapDescription

_CAPTION_TABLES = (".csv", ".tsv", ".json", ".jsonl")


@torch.no_grad()
def apply(transport: TransportMap, source: str, out: str, *_: object) -> str:
    location, description = Location.of(source), transport.description
    if Location.of(out).suffix == annotated.SUFFIX:
        return _apply_to_annotated(transport, location, Location.of(out))
    write, dtype = table_writer(Location.of(out)), np.dtype(np.float64 if description.needs_fp64 else np.float32)
    inputs: Iterable[Any]
    names, dim = None, transport.target_columns.dim
    if transport.is_backwards:
        inputs, names = _read_table(transport, source, dtype)
    elif holds_captions(location, description):
        count_captions(location)  # refuses a file without any
        inputs = read_captions(location)
    elif is_shard_set(source):
        inputs = _read_shards(transport, ShardSet(source))
    else:
        inputs, names = _read_table(transport, source, dtype)
    if has_mass := _has_mass(transport):
        names = names or numbered_names(dim)
        names = [*names, _mass_name(names)]
    chunks = _mapped(transport, inputs, has_mass)
    rows = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal rows
        for chunk in chunks:
            rows += len(chunk)
            yield chunk.cpu().numpy()

    write(Table("the map's output", dim + has_mass, names, counted, None), dtype)
    return f"{rows} rows"


def _has_mass(transport: TransportMap) -> bool:
    return transport.has_masses and not transport.is_backwards


def _mass_name(taken: Collection[str]) -> str:
    return next(name for name in chain(["mass"], (f"mass_{n}" for n in count(2))) if name not in taken)


def _mapped(transport: TransportMap, inputs: Iterable[Any], has_mass: bool) -> Iterator[Tensor]:
    weigher = copy(transport)  # a conditional map takes its rows' conditions in turn
    for rows in inputs:
        masses = weigher.mass(rows).repeat_interleave(transport.draws.n) if has_mass else None
        for piece in transport.in_pieces(rows):
            if masses is not None:
                piece, masses = torch.cat([piece, masses[: len(piece), None].to(piece)], dim=1), masses[len(piece) :]
            yield piece


def _apply_to_annotated(transport: TransportMap, source: Location, out: Location) -> str:
    if source.suffix != annotated.SUFFIX:
        raise MongeError(f"{out} takes its obs from an input in that format, and {source} is none")
    data, key, has_mass = annotated.read_h5ad(source), transport.description.representation, _has_mass(transport)
    dtype = np.dtype(np.float64 if transport.description.needs_fp64 else np.float32)
    inputs, names = _read_table(transport, annotated.annotated_sheet(data, key, str(source)), dtype)
    values = torch.cat(list(_mapped(transport, inputs, has_mass))).cpu().numpy()
    result = annotated.annotated_like(data, values[:, : transport.target_columns.dim], key, names)
    if has_mass:
        result.obs[_mass_name(result.obs.columns)] = values[:, -1]
    annotated.write_h5ad(result, out)
    return f"{len(values)} rows"


def holds_captions(file: Location, description: MapDescription) -> bool:
    """As against a table of numbers."""
    if description.task != "text_to_image" and description.clip is None:
        return False
    if file.suffix != ".txt" and not (file.suffix in _CAPTION_TABLES and starts_with_captions(file)):
        return False
    with suppress(MongeError):
        sheet = open_sheet(file)
        return sheet.count <= max(2, 2 * len(not_numbers(sheet)))
    return True


def _read_table(
    transport: TransportMap, url: str | Sheet, dtype: np.dtype
) -> tuple[Iterator[np.ndarray], list[str] | None]:
    about, inputs, outputs = transport.description, transport.source_columns, transport.target_columns
    if about.token_dim:
        advice = "shards or captions.txt" if about.clip else "shards"
        raise MongeError(f"this map reads token encodings, not the pooled rows of {url}; give it {advice}")
    table = inputs.of(url if isinstance(url, Sheet) else open_sheet(url, inputs.names, about.representation))
    if table.left_out or table.remarks:
        print(f"reading {table.understanding()}", file=sys.stderr)
    chunks = check_embeddings(table) if about.on_sphere else table.chunks()
    names = outputs.names or (table.names if table.dim == outputs.dim else None)
    return _watched(transport, (np.asarray(chunk, dtype) for chunk in chunks)), names


def _watched(transport: TransportMap, chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    rows, far = 0, 0
    first: list[int] = []
    for chunk in chunks:
        if transport.knows_extent and not transport.is_backwards:
            places = transport.is_far(chunk).nonzero()[:, 0] + rows + 1
            rows, far, first = rows + len(chunk), far + len(places), [*first, *places[:5].tolist()][:5]
        yield chunk
    if far:
        print(
            f"warning: {far:,} of {rows:,} rows lie far outside the source that the map was fitted to, so their "
            f"outputs are guesses; the first are data rows {', '.join(map(str, first))}",
            file=sys.stderr,
        )


def _read_shards(transport: TransportMap, shards: ShardSet) -> Iterator[Points]:
    """The held-out captions of a set that has some, else its training captions."""
    reader = transport.caption_reader(shards)
    part = shards.part("test" if shards.manifest.parts["test"].rows else "text", reader.fields)
    return map(reader.points, part.blocks())
