"""What every table format gives, and the checks on its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from monge_dist.config.errors import MongeError

_CHUNK_VALUES = 2**21


def chunk_rows(width: int) -> int:
    """A power of two, so that chunks can be cut into blocks without a copy."""
    return 2 ** min(16, max(0, (_CHUNK_VALUES // max(width, 1)).bit_length() - 1))


def is_finite(values: np.ndarray) -> np.ndarray:
    """For each row. fp16 is read by its bits here and below, since NumPy's arithmetic on it is slow."""
    if values.dtype == np.float16:
        return (values.view(np.int16).max(axis=1) < 0x7C00) & (values.view(np.uint16).max(axis=1) < 0xFC00)
    finite = np.isfinite(values)
    return np.ones(len(values), bool) if finite.all() else np.asarray(finite.all(axis=1))


def is_nonzero(values: np.ndarray) -> np.ndarray:
    """For each row. The first column settles nearly all."""
    found = np.asarray(values[:, :1].any(axis=1))
    rest = values[~found]
    found[~found] = (rest.view(np.uint16) & 0x7FFF if rest.dtype == np.float16 else rest).any(axis=1)
    return found


def find_columns(own: list[str], wanted: list[str] | None, origin: str) -> list[int]:
    """Where the `wanted` columns are. Letter case is ignored where that leaves no doubt, and `a|b` is either."""
    if wanted in (None, own):
        return list(range(len(own)))
    columns = []
    for name in wanted or []:
        matches = [n for n, found in enumerate(own) if found == name]
        matches = matches or [n for n, found in enumerate(own) if found.casefold() in name.casefold().split("|")]
        if len(matches) != 1:
            raise MongeError(
                f"{origin} needs one column {' or '.join(map(repr, name.split('|')))}; it has {', '.join(own)}"
            )
        columns += matches
    return columns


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

    def whole(self) -> np.ndarray:
        chunks = list(self.chunks())
        values = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def chunks(self) -> Iterator[np.ndarray]:
        """Finite floats, in at least one row."""
        seen = 0
        for chunk in self.read() if self.width else ():
            if chunk.dtype.kind != "f":
                chunk = chunk.astype(np.float64)
            if not is_finite(chunk).all():
                row, column = np.argwhere(~np.isfinite(chunk))[0]
                name = repr(self.names[column]) if self.names else column + 1
                fault = "is empty or NaN" if np.isnan(chunk[row, column]) else "is infinite"
                raise MongeError(f"{self.origin}: data row {seen + row + 1}, column {name} {fault}")
            seen += len(chunk)
            if len(chunk):
                yield chunk
        if not seen:
            raise MongeError(f"{self.origin} is empty")


def require_directions(values: np.ndarray, origin: str, rows_before: int = 0) -> None:
    if not (nonzero := is_nonzero(values)).all():
        row = rows_before + int(nonzero.argmin()) + 1
        raise MongeError(f"{origin}: data row {row} is a zero vector, which has no direction")


def check_embeddings(table: Table) -> Iterator[np.ndarray]:
    """The table's chunks, for a cost on the sphere."""
    seen = 0
    for chunk in table.chunks():
        require_directions(chunk, table.origin, seen)
        seen += len(chunk)
        yield chunk
