"""Map stored rows, in order and in constant memory."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from monge_dist import TransportMap
from monge_dist.config.errors import MongeError
from monge_dist.data.captions import count_captions, read_captions, starts_with_captions
from monge_dist.data.manifest import is_shard_set
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, check_embeddings, open_sheet, table_writer
from monge_dist.data.tables.coordinates import not_numbers
from monge_dist.nn.building import MapDescription

_CAPTION_TABLES = (".csv", ".tsv", ".json", ".jsonl")


@torch.no_grad()
def apply(transport: TransportMap, source: str, out: str, *_: object) -> str:
    write, location, description = table_writer(Location.of(out)), Location.of(source), transport.description
    dtype = np.dtype(np.float64 if description.needs_fp64 else np.float32)
    chunks: Iterator[Tensor]
    names = None
    if transport.is_backwards:
        chunks, names = _map_table(transport, source, dtype)
    elif _holds_captions(location, description):
        count_captions(location)  # refuses a file without any
        chunks = map(transport, read_captions(location))
    elif is_shard_set(source):
        chunks = _map_shards(transport, ShardSet(source))
    else:
        chunks, names = _map_table(transport, source, dtype)
    rows = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal rows
        for chunk in chunks:
            rows += len(chunk)
            yield chunk.cpu().numpy()

    write(Table("the map's output", transport.target_columns.dim, names, counted, None), dtype)
    return f"{rows} rows"


def _holds_captions(file: Location, description: MapDescription) -> bool:
    """As against a table of numbers."""
    if description.task != "text_to_image" and description.clip is None:
        return False
    if file.suffix != ".txt" and not (file.suffix in _CAPTION_TABLES and starts_with_captions(file)):
        return False
    with suppress(MongeError):
        sheet = open_sheet(file)
        return sheet.count <= max(2, 2 * len(not_numbers(sheet)))
    return True


def _map_table(transport: TransportMap, url: str, dtype: np.dtype) -> tuple[Iterator[Tensor], list[str] | None]:
    about, inputs, outputs = transport.description, transport.source_columns, transport.target_columns
    if about.token_dim:
        advice = "shards or captions.txt" if about.clip else "shards"
        raise MongeError(f"this map reads token encodings, not the pooled rows of {url}; give it {advice}")
    table = inputs.of(open_sheet(url, inputs.names))
    if table.left_out or table.remarks:
        print(f"reading {table.understanding()}", file=sys.stderr)
    chunks = check_embeddings(table) if about.on_sphere else table.chunks()
    names = outputs.names or (table.names if table.dim == outputs.dim else None)
    return _mapped(transport, (np.asarray(chunk, dtype) for chunk in chunks)), names


def _mapped(transport: TransportMap, chunks: Iterator[np.ndarray]) -> Iterator[Tensor]:
    rows, far = 0, 0
    first: list[int] = []
    for chunk in chunks:
        if transport.rules and not transport.is_backwards:
            places = transport.is_far(chunk).nonzero()[:, 0] + rows + 1
            rows, far, first = rows + len(chunk), far + len(places), [*first, *places[:5].tolist()][:5]
        yield from transport.in_pieces(chunk)
    if far:
        print(
            f"warning: {far:,} of {rows:,} rows lie far outside the source that the map was fitted to, so their "
            f"outputs are guesses; the first are data rows {', '.join(map(str, first))}",
            file=sys.stderr,
        )


def _map_shards(transport: TransportMap, shards: ShardSet) -> Iterator[Tensor]:
    """The held-out captions of a set that has some, else its training captions."""
    reader = transport.caption_reader(shards)
    part = shards.part("test" if shards.manifest.parts["test"].rows else "text", reader.fields)
    return (reader.map(transport, [rows]) for rows in part.blocks())
