"""What every table format gives, and the checks on its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from monge_dist.config.errors import MongeError

_CHUNK_VALUES = 2**21


def chunk_rows(width: int) -> int:
    return max(1, min(2**16, _CHUNK_VALUES // max(width, 1)))


@dataclass(frozen=True)
class Table:
    origin: str
    width: int
    names: list[str] | None  # of the columns
    read: Callable[[], Iterator[np.ndarray]]  # [rows, width] chunks, unchecked
    stated_rows: int | None  # None if only reading tells

    def count_rows(self) -> int:
        return self.stated_rows if self.stated_rows is not None else sum(map(len, self.read()))

    def require_width(self, width: int) -> None:
        if self.width != width:
            raise MongeError(f"{self.origin} has {self.width} columns, and the map takes {width}")

    def chunks(self) -> Iterator[np.ndarray]:
        """Finite floats, in at least one row."""
        seen = 0
        for chunk in self.read() if self.width else ():
            if chunk.dtype.kind != "f":
                chunk = chunk.astype(np.float64)
            if not (finite := np.isfinite(chunk)).all():
                row, column = np.argwhere(~finite)[0]
                name = repr(self.names[column]) if self.names else column + 1
                fault = "is empty or NaN" if np.isnan(chunk[row, column]) else "is infinite"
                raise MongeError(f"{self.origin}: data row {seen + row + 1}, column {name} {fault}")
            seen += len(chunk)
            if len(chunk):
                yield chunk
        if not seen:
            raise MongeError(f"{self.origin} is empty")


def check_embeddings(table: Table) -> Iterator[np.ndarray]:
    """The table's chunks, for the cosine cost."""
    seen = 0
    for chunk in table.chunks():
        if not (nonzero := chunk.any(axis=1)).all():
            row = seen + int(nonzero.argmin()) + 1
            raise MongeError(f"{table.origin}: data row {row} is a zero vector, which has no direction")
        seen += len(chunk)
        yield chunk
