"""Whole files of one side each: a table of embeddings, or captions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, rechunk
from monge_dist.data.captions import count_captions, read_captions
from monge_dist.data.sources.unit import Tally, Unit, stamp
from monge_dist.data.storage import Location
from monge_dist.data.tables import check_embeddings, open_embeddings

_CHUNK_ROWS = 2048
_UNIT_CHUNKS = 128
_UNIT_CHUNKS_OF_CAPTIONS = 8  # encoding is slow, so less should be lost to a stop


class Side:
    """Reading goes on from where it was, so that a pass over the units reads the file once."""

    def __init__(self, location: Location, field: str, rows: int, read: Callable[[], Iterator[np.ndarray]]) -> None:
        self.location, self.field, self.rows, self.read = location, field, rows, read
        self.rest: Iterator[Rows] = iter(())
        self.position: float = np.inf

    @staticmethod
    def of_embeddings(url: str, field: str) -> "Side":
        table = open_embeddings(url)
        if table.left_out:
            print(f"{table.origin}: {table.understanding()}", file=sys.stderr)

        def read() -> Iterator[np.ndarray]:
            return (c if c.dtype == np.float16 else c.astype(np.float32, copy=False) for c in check_embeddings(table))

        if not (rows := table.count_rows()):
            raise MongeError(f"{table.origin} is empty")
        return Side(Location.of(url), field, rows, read)

    @staticmethod
    def of_captions(url: str, column: str | None, skipped: Tally | None) -> "Side":
        """As `read_captions` takes them."""
        file = Location.of(url)

        def read() -> Iterator[np.ndarray]:
            return (np.array(c, object) for c in read_captions(file, column, None if skipped is None else Tally()))

        return Side(file, "caption", count_captions(file, column, skipped), read)

    def chunks(self, first: int, count: int) -> Iterator[Rows]:
        if self.position > first:
            self.rest, self.position = rechunk(({self.field: chunk} for chunk in self.read()), _CHUNK_ROWS), 0
        for rows in islice(self.rest, first + count - int(self.position)):
            self.position += 1
            if self.position > first:
                yield rows


def array_units(sides: Sequence[Side]) -> Iterator[Unit]:
    """The sides are paired by row."""
    for first_side, side in pairwise(sides):
        if first_side.rows != side.rows:
            advice = ", and two independent sets need --unpaired" * (side.field == "image")
            raise MongeError(
                f"{first_side.location} has {first_side.rows} rows and {side.location} has {side.rows}; "
                f"pairs need equal numbers{advice}"
            )
    count = _UNIT_CHUNKS_OF_CAPTIONS if sides[0].field == "caption" else _UNIT_CHUNKS
    identity = " ".join(f"{side.field} {side.location} {stamp(side.location.info())}" for side in sides)
    for first in range(0, -(-sides[0].rows // _CHUNK_ROWS), count):
        yield Unit(f"{identity} {first}", partial(_chunks, sides, first, count))


def _chunks(sides: Sequence[Side], first: int, count: int, _: Tally) -> Iterator[Rows]:
    for pieces in zip(*(side.chunks(first, count) for side in sides), strict=True):
        yield {name: column for piece in pieces for name, column in piece.items()}
