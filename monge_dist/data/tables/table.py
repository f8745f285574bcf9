"""What every table format gives, and the checks on its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.cells import listed, shown
from monge_dist.data.tables.spilling import joined

_CHUNK_VALUES = 2**21


def chunk_rows(dim: int) -> int:
    """A power of two, so that chunks can be cut into blocks without a copy."""
    return 2 ** min(16, max(0, (_CHUNK_VALUES // max(dim, 1)).bit_length() - 1))


def in_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    step = chunk_rows(values.shape[1])
    return (np.asarray(values[start : start + step]) for start in range(0, len(values), step))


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


@dataclass(frozen=True)
class Table:
    origin: str
    dim: int
    names: list[str] | None  # of the columns
    read: Callable[[], Iterator[np.ndarray]]  # [rows, dim] chunks, unchecked
    stated_rows: int | None  # None if only reading tells
    used: list[str] = field(default_factory=list)  # what the file's columns are called, even if it names none
    left_out: dict[str, str] = field(default_factory=dict)  # its other columns, each with the reason
    remarks: list[str] = field(default_factory=list)  # on how the file was understood

    def count_rows(self) -> int:
        return self.stated_rows if self.stated_rows is not None else sum(map(len, self.read()))

    def require_dim(self, dim: int) -> None:
        if self.dim != dim:
            which = f" ({listed(self.used)})" if self.names else ""
            raise MongeError(f"{self.origin} has {self.dim} columns{which}, and the map takes {dim}")

    def omissions(self) -> str:
        """Empty if no column is left out."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        return "; ".join(f"{listed(names)} ({reason})" for reason, names in by_reason.items())

    def understanding(self) -> str:
        used = f" ({listed(self.used)})" if self.names or self.left_out else ""
        omissions = [f"left out: {self.omissions()}"] if self.left_out else []
        return "; ".join([f"{self.dim:,} column{'s' * (self.dim != 1)}{used}", *omissions, *self.remarks])

    def whole(self) -> np.ndarray:
        return joined(chunk.astype(np.float32) if chunk.dtype == np.float16 else chunk for chunk in self.chunks())

    def chunks(self) -> Iterator[np.ndarray]:
        """Finite floats, in at least one row."""
        seen = 0
        for chunk in self.read() if self.dim else ():
            if chunk.dtype.kind != "f":
                chunk = chunk.astype(np.float64)
            if not is_finite(chunk).all():
                row, column = np.argwhere(~np.isfinite(chunk))[0]
                name = self.used[column] if len(self.used) == self.dim else f"column {column + 1}"
                name = f"column {shown(self.names[column])}" if self.names else name
                fault = "is empty or NaN" if np.isnan(chunk[row, column]) else "is infinite"
                raise MongeError(f"{self.origin}: data row {seen + row + 1}, {name} {fault}")
            seen += len(chunk)
            if len(chunk):
                yield chunk
        if not seen:
            raise MongeError(f"{self.origin} is empty")
        if self.stated_rows not in (None, seen):
            raise MongeError(f"{self.origin} is damaged: it holds {seen} rows, and says that it has {self.stated_rows}")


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


def numbered_names(dim: int) -> list[str]:
    """For outputs that have no names."""
    return [f"y{column}" for column in range(dim)]
