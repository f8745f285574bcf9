"""The items of a dataset or an iterable, as rows. Each is a row, or a batch of rows."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.arrays import NUMBER_KINDS, matrix_sheet, table_shape
from monge_dist.data.tables.sheet import Sheet

CUT = "it goes on, and the rest was not read (see data.most_rows)"
_ENDLESS_ROWS = 2**21
_CHUNK_ROWS = 4096
_MOST_DRIFT = 7  # standard errors


def as_rows(item: Any, origin: str, is_batch: bool = False) -> np.ndarray:
    """[rows, dim]. Of an item such as (input, label), the first member."""
    if isinstance(item, Mapping):
        if len(item) != 1:
            raise MongeError(f"the items of {origin} are dicts of {', '.join(map(str, item))}; give only the vectors")
        (item,) = item.values()
    elif isinstance(item, tuple | list) and item and not isinstance(item[0], Number | list):
        item = item[0]
    if hasattr(item, "detach"):  # NumPy has no bf16
        item = (item.float() if item.element_size() < 4 else item).detach().cpu().numpy()
    try:
        values = np.array(item)  # a copy, since a generator may reuse its buffer
    except (TypeError, ValueError) as error:
        raise MongeError(f"the items of {origin} must be rows of real numbers: {error}") from error
    if values.dtype.kind not in NUMBER_KINDS:
        raise MongeError(f"the items of {origin} must be rows of real numbers, not of type {values.dtype}")
    return values.reshape(table_shape(values.shape, origin) if is_batch or values.ndim > 1 else (1, -1))


def stacked(pieces: list[np.ndarray], origin: str, dim: int) -> np.ndarray:
    if other := {piece.shape[1] for piece in pieces} - {dim}:
        raise MongeError(f"{origin} has rows of {dim} numbers and of {min(other)}")
    return np.concatenate(pieces)


def open_items(items: Iterable, origin: str, most_rows: int | None = None) -> Sheet:
    """It can be read once. Past `most_rows`, or `_ENDLESS_ROWS` if it has no length, it is taken for endless."""
    limit = most_rows or (np.inf if _has_length(items) else _ENDLESS_ROWS)
    is_batch = getattr(items, "batch_size", None) is not None  # a DataLoader
    pieces = (as_rows(item, origin, is_batch) for item in items)
    if (first := next(pieces, None)) is None:
        raise MongeError(f"{origin} is empty")
    dim = first.shape[1]

    def read() -> Iterator[np.ndarray]:
        rows, earliest = 0, None
        for chunk in _chunks(chain([first], pieces), origin, dim):
            earliest = chunk if earliest is None else earliest
            if rows + len(chunk) > limit:
                if not most_rows and _drift(earliest, chunk) > _MOST_DRIFT:
                    raise MongeError(
                        f"{origin} has not ended after {rows:,} rows, and its later rows differ from the first; "
                        "give it a length, or set data.most_rows above its number of rows"
                    )
                sheet.remarks.append(CUT)
                yield chunk[: int(limit - rows)]
                return
            rows += len(chunk)
            yield chunk

    sheet = matrix_sheet(origin, None, dim, read)
    return sheet


def _has_length(items: Iterable) -> bool:
    try:
        return isinstance(items, Sized) and len(items) >= 0
    except TypeError:  # a DataLoader over an iterable
        return False


def _chunks(pieces: Iterator[np.ndarray], origin: str, dim: int) -> Iterator[np.ndarray]:
    pending, rows = [], 0
    for piece in pieces:
        pending.append(piece)
        if (rows := rows + len(piece)) >= _CHUNK_ROWS:
            yield stacked(pending, origin, dim)
            pending, rows = [], 0
    if pending:
        yield stacked(pending, origin, dim)


def _drift(first: np.ndarray, last: np.ndarray) -> float:
    error = np.sqrt(first.var(axis=0) / len(first) + last.var(axis=0) / len(last))
    return float((np.abs(first.mean(axis=0) - last.mean(axis=0)) / (error + 1e-30)).max())
