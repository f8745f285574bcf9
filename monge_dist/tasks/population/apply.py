"""Latitudes and longitudes in, and their places on land out, in degrees."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, open_table, table_writer
from monge_dist.networks.building import MapDescription
from monge_dist.networks.globe import check_degrees
from monge_dist.tasks.population.inputs import PLACE_COLUMNS

_PIECE_ROWS = 4096


@torch.no_grad()
def apply(transport: nn.Module, _: MapDescription, source: str, out: str, *__: object) -> str:
    write, table = table_writer(Location.of(out)), open_table(source, PLACE_COLUMNS)
    if table.width not in (2, 3):
        raise MongeError(f"{table.origin} has {table.width} columns; it needs latitude and longitude")

    def mapped() -> Iterator[np.ndarray]:
        seen = 0
        for chunk in table.chunks():
            check_degrees(chunk[:, :2], table.origin, seen)
            seen += len(chunk)
            yield torch.cat([transport(piece) for piece in torch.tensor(chunk[:, :2]).split(_PIECE_ROWS)]).numpy()

    rows = table.count_rows()
    write(Table("the map's output", 2, table.names, mapped, rows), np.dtype(np.float64))
    return f"{rows} rows"
