"""Map stored rows, in order and in constant memory."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.core.hardware import default_device
from monge_dist.data.captions import count_captions, read_captions, starts_with_captions
from monge_dist.data.manifest import MANIFEST_NAME
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, check_embeddings, open_sheet, table_writer
from monge_dist.data.tables.coordinates import as_fitted, not_numbers
from monge_dist.networks.building import MapDescription
from monge_dist.tasks.text_to_image.captions import CaptionReader, stored_token_width

_PIECE_ROWS = {"cpu": 2048, "cuda": 65536}  # on a CPU, few enough for the activations to stay in its cache
_CAPTION_TABLES = (".csv", ".tsv", ".json", ".jsonl")

Mapped = tuple[Iterator[torch.Tensor], list[str] | None]
"""The outputs in chunks, and the columns' names."""


@torch.no_grad()
def apply(transport: nn.Module, description: MapDescription, source: str, out: str, *_: object) -> str:
    write, location = table_writer(Location.of(out)), Location.of(source)
    dtype = np.dtype(np.float64 if description.needs_fp64 else np.float32)
    if _holds_captions(location, description):
        chunks, names = _map_captions(transport, description, location)
    elif not location.is_file() and (location / MANIFEST_NAME).exists():
        chunks, names = _map_shards(transport, description, ShardSet(source))
    else:
        chunks, names = _map_table(transport, description, source, dtype)
    rows = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal rows
        for chunk in chunks:
            rows += len(chunk)
            yield chunk.cpu().numpy()

    write(Table("the map's output", description.target_width, names, counted, None), dtype)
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


def _map_table(transport: nn.Module, description: MapDescription, url: str, dtype: np.dtype) -> Mapped:
    if description.token_width:
        advice = "shards or captions.txt" if description.clip else "shards"
        raise MongeError(f"this map reads token encodings, not the pooled rows of {url}; give it {advice}")
    wanted, device = description.source_names, default_device()
    table = as_fitted(open_sheet(url, wanted), wanted, description.source_left_out, description.source_width)
    if table.left_out or table.remarks:
        print(f"reading {table.understanding()}", file=sys.stderr)

    def mapped() -> Iterator[torch.Tensor]:
        for chunk in check_embeddings(table) if description.on_sphere else table.chunks():
            pieces = torch.from_numpy(np.array(chunk, dtype)).to(device).split(_PIECE_ROWS[device.type])
            yield torch.cat([transport(piece) for piece in pieces])

    names = description.target_names or (table.names if table.width == description.target_width else None)
    return mapped(), names


def _map_captions(transport: nn.Module, description: MapDescription, file: Location) -> Mapped:
    if description.clip is None:
        raise MongeError("this map names no CLIP model to encode captions with; give it shards or stored embeddings")
    reader = CaptionReader(description, default_device())
    count_captions(file)  # refuses a file without any
    return (reader.map(transport, [reader.encode(chunk)]) for chunk in read_captions(file)), None


def _map_shards(transport: nn.Module, description: MapDescription, shards: ShardSet) -> Mapped:
    """The held-out captions of a set that has some, else its training captions."""
    manifest = shards.manifest
    if description.clip and manifest.clip and manifest.clip != description.clip:
        raise MongeError(f"the map was trained on {description.clip}, and {shards.folder} is from {manifest.clip}")
    wanted = {"text": description.source_width, "tokens": description.token_width}
    found = {"text": manifest.widths.get("text"), "tokens": description.token_width and stored_token_width(manifest)}
    if found != wanted:
        raise MongeError(f"the map reads fields of the widths {wanted}, and {shards.folder} has {found}")
    reader = CaptionReader(description, default_device(), manifest)
    part = shards.part("test" if manifest.parts["test"].rows else "text", reader.fields)
    return (reader.map(transport, [rows]) for rows in part.blocks()), None
