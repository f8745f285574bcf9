"""Latitudes and longitudes in, and their places on land out, in degrees."""

from collections.abc import Iterator

import numpy as np
import torch

from monge_dist import TransportMap
from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, open_table, table_writer
from monge_dist.nn.globe import GlobeMap, check_degrees


@torch.no_grad()
def apply(transport: TransportMap, source: str, out: str, *__: object) -> str:
    write, table = table_writer(Location.of(out)), open_table(source, list(GlobeMap.COLUMNS))
    if table.dim not in (2, 3):
        raise MongeError(f"{table.origin} has {table.dim} columns; it needs latitude and longitude")

    def mapped() -> Iterator[np.ndarray]:
        seen = 0
        for chunk in table.chunks():
            check_degrees(chunk[:, :2], table.origin, seen)
            seen += len(chunk)
            yield transport(chunk[:, :2]).cpu().numpy()

    rows = table.count_rows()
    write(Table("the map's output", 2, table.names, mapped, rows), np.dtype(np.float64))
    return f"{rows} rows"
