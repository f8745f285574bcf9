"""Map stored rows, in order and in constant memory."""

from collections.abc import Iterator

import numpy as np
import torch

from monge_dist.config.errors import MongeError
from monge_dist.core.hardware import default_device
from monge_dist.core.ragged import Rows
from monge_dist.data.captions import count_captions, read_captions
from monge_dist.data.manifest import MANIFEST_NAME
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, check_embeddings, open_table, table_writer
from monge_dist.networks.building import MapDescription
from monge_dist.run.export import ExportedMap
from monge_dist.tasks.text_to_image import map_captions, text_fields

_PIECE_ROWS = {"cpu": 2048, "cuda": 65536}  # on a CPU, few enough for the activations to stay in its cache


def apply(run: str, source: str, out: str) -> int:
    """Returns the number of rows."""
    destination = Location.of(out)
    write = table_writer(destination)
    exported = ExportedMap(run)
    if destination in (Location.of(source), exported.location):
        raise MongeError(f"--out would overwrite {destination}, which is being read; choose another file")
    description, device = exported.description, default_device()
    transport, dtype = exported.module.to(device), np.dtype(np.float64 if description.needs_fp64 else np.float32)
    chunks, rows, names = _open_input(source, description)

    @torch.no_grad()
    def mapped() -> Iterator[np.ndarray]:
        for chunk in chunks:
            if description.token_width:
                yield map_captions(transport, [chunk]).cpu().numpy()
            else:
                pieces = torch.from_numpy(np.array(chunk["text"], dtype)).to(device).split(_PIECE_ROWS[device.type])
                yield torch.cat([transport(piece) for piece in pieces]).cpu().numpy()

    write(Table("the map's output", description.target_width, names, mapped, rows), dtype)
    return rows


def _open_input(url: str, description: MapDescription) -> tuple[Iterator[Rows], int, list[str] | None]:
    location, fields = Location.of(url), text_fields(description)
    if location.suffix == ".txt":
        if description.clip is None:
            raise MongeError("this map names no CLIP model to encode captions with; give it stored embeddings")
        from monge_dist.networks.clip import ClipEncoder

        count, encoder = count_captions(location), ClipEncoder(description.clip)
        encoded = map(encoder.encode_captions, read_captions(location))
        return ({field: rows[field] for field in fields} for rows in encoded), count, None
    if (location / MANIFEST_NAME).exists():
        return _open_shards(ShardSet(location), description)
    table = open_table(url, description.source_names)
    if description.token_width:
        raise MongeError(
            f"this map reads token encodings, not the pooled rows of {url}; give it shards or captions.txt"
        )
    table.require_width(description.source_width)
    chunks = check_embeddings(table) if description.on_sphere else table.chunks()
    names = description.target_names or (table.names if table.width == description.target_width else None)
    return ({"text": chunk} for chunk in chunks), table.count_rows(), names


def _open_shards(shards: ShardSet, description: MapDescription) -> tuple[Iterator[Rows], int, None]:
    """The held-out captions of a set that has some, else its training captions."""
    manifest, fields = shards.manifest, text_fields(description)
    reader = shards.part("test" if manifest.parts["test"].rows else "text", fields)
    wanted = dict(zip(fields, (description.source_width, description.token_width), strict=False))
    if (found := {field: manifest.widths.get(field) for field in fields}) != wanted:
        raise MongeError(f"the map reads fields of the widths {wanted}, and {shards.folder} has {found}")
    if None not in (manifest.clip, description.clip) and manifest.clip != description.clip:
        raise MongeError(f"the map was trained on {description.clip}, and {shards.folder} is from {manifest.clip}")
    return reader.blocks(), len(reader), None
