"""Arrays in memory: a matrix, a sparse matrix, or one array for each column, as in a data frame."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.cells import shown
from monge_dist.data.tables.sheet import DATES, FIRST_ROWS, Column, Sheet
from monge_dist.data.tables.table import chunk_rows, in_chunks

NUMBER_KINDS = "fiub"


def open_object(data: Any, origin: str) -> Sheet:
    """`data` is an array, a tensor, a sparse matrix or a data frame."""
    if hasattr(data, "tocsr"):
        return sparse_sheet(origin, data)
    if hasattr(data, "columns"):
        names = list(getattr(data, "column_names", data.columns))  # Arrow's `columns` are the values
        columns = (data.iloc[:, n] if hasattr(data, "iloc") else data[name] for n, name in enumerate(names))
        return columns_sheet(origin, list(map(str, names)), list(map(np.asarray, columns)))
    if hasattr(data, "detach"):  # NumPy has no bf16
        data = data.detach().cpu().to_dense()
        data = data.float() if data.element_size() < 4 else data
    try:
        values = np.asarray(data.astype(np.float64).filled(np.nan) if np.ma.is_masked(data) else data)
    except (TypeError, ValueError) as error:
        raise MongeError(f"{origin} must hold only real numbers, in rows of one length: {error}") from error
    if values.dtype.names:
        return columns_sheet(origin, list(values.dtype.names), [values[name] for name in values.dtype.names])
    if values.ndim == 1 and vector_dim(values, origin):  # a data frame's column of vectors
        return columns_sheet(origin, ["the vectors"], [values])
    if values.dtype.kind not in NUMBER_KINDS:
        raise MongeError(f"{origin} must hold only real numbers, and not values of type {values.dtype}")
    rows, dim = table_shape(values.shape, origin)
    matrix = values.reshape(rows, dim)
    return matrix_sheet(origin, rows, dim, lambda: in_chunks(matrix) if isinstance(data, np.memmap) else iter([matrix]))


def table_shape(shape: Sequence[int], origin: str) -> tuple[int, int]:
    """Further axes of length 1 are what stacking a model's outputs leaves."""
    if not shape or sum(length != 1 for length in shape[1:]) > 1 or min(shape) < 0:
        raise MongeError(f"{origin} has shape {tuple(shape)}; reshape it to (rows, columns)")
    return shape[0], math.prod(shape[1:])


def matrix_sheet(origin: str, rows: int | None, dim: int, read: Callable[[], Iterator[np.ndarray]]) -> Sheet:
    def read_some(chosen: list[int]) -> Iterator[np.ndarray]:
        return read() if chosen == list(range(dim)) else (chunk[:, chosen] for chunk in read())

    return Sheet(origin, dim, None, read_some, rows)


def sparse_sheet(origin: str, matrix: Any) -> Sheet:
    if matrix.dtype.kind not in NUMBER_KINDS or matrix.ndim != 2:
        raise MongeError(f"{origin} must be a matrix of real numbers")
    (rows, dim), step = matrix.shape, chunk_rows(matrix.shape[1])

    def read() -> Iterator[np.ndarray]:
        by_row = matrix.tocsr()
        return (by_row[start : start + step].toarray() for start in range(0, rows, step))

    return matrix_sheet(origin, rows, dim, read)


def columns_sheet(origin: str, names: list[str], columns: list[np.ndarray]) -> Sheet:
    if not any(map(len, columns)):
        raise MongeError(f"{origin} is empty")
    dims = {n: dim for n, values in enumerate(columns) if (dim := vector_dim(values, origin))}

    def read(chosen: list[int]) -> Iterator[np.ndarray]:
        if len(lengths := {len(columns[n]): names[n] for n in chosen}) > 1:
            listing = " and ".join(f"{shown(name)} has {rows}" for rows, name in list(lengths.items())[:2])
            raise MongeError(f"{origin}: its columns need equally many rows, but {listing}")
        yield np.hstack([as_numbers(columns[n], dims.get(n, 1), f"{origin}: column {shown(names[n])}") for n in chosen])

    def describe() -> list[Column]:
        return [Column() if n in dims else describe_array(names[n], values) for n, values in enumerate(columns)]

    return Sheet(origin, len(names), names, read, None, describe, dims, texts=lambda n: as_texts(columns[n]))


def as_texts(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "O":
        return np.array(["" if value is None else str(value) for value in values], str)
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values.astype(str)


def vector_dim(values: np.ndarray, origin: str) -> int | None:
    """None unless each of the `values` is itself an array of numbers."""
    if values.dtype.kind == "O":
        first = next((value for value in values[:FIRST_ROWS] if np.ndim(value) and len(value)), None)
        values = values if first is None else np.array([_nested(first)])
    if values.ndim < 2 or values.dtype.kind not in NUMBER_KINDS:
        return None
    return table_shape(values.shape, origin)[1] or None


def describe_array(name: str, values: np.ndarray) -> Column:
    first = values[:FIRST_ROWS]
    if first.dtype.kind in "Mm":
        return DATES
    if first.dtype.kind in NUMBER_KINDS and first.ndim == 1:
        return Column.of_numbers(first.astype(np.float64))
    cells = ("" if value is None else str(int(value) if isinstance(value, bool) else value) for value in first)
    return Column() if first.dtype.kind == "c" else Column.of_cells(name, [cell.strip() for cell in cells])


def as_numbers(values: np.ndarray, dim: int, where: str) -> np.ndarray:
    """[rows, dim] floats."""
    try:
        if values.dtype.kind in "cMm":
            raise TypeError(f"its type is {values.dtype}")
        texts = values.flat if values.dtype.kind in "OU" else ()
        if label := next((text for text in texts if isinstance(text, str) and "_" in text), None):
            raise ValueError(f"{shown(label)} is text")  # Python would read 1_2 as 12
        if values.dtype.kind == "O" and dim > 1:
            values = np.array(list(map(_nested, values)))
        return (values if values.dtype.kind == "f" else values.astype(np.float64)).reshape(len(values), dim)
    except (TypeError, ValueError, OverflowError) as error:
        wanted = "only real numbers" if dim == 1 else f"{dim} real numbers in each row"
        raise MongeError(f"{where} must hold {wanted}: {str(error)[:200]}") from error


def _nested(value: Any) -> Any:
    """Arrow and pandas give a list of lists as an array of objects."""
    return list(map(_nested, value)) if isinstance(value, np.ndarray) and value.dtype.kind == "O" else value
