"""One side of a `fit`, held in memory."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import EXAMPLE, IN_MEMORY
from monge_dist.core.hashing import vector_hashes
from monge_dist.data.examples import example_rows
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, open_table

LEAST_ROWS = 20
MOST_COLUMNS = 4096
MOST_HELD_OUT = 20_000
_LEAST_WEIGHTED_ROWS = 2**17


def as_table(data: Any, role: str) -> Table:
    """`data` is a path, a URL, an array, a tensor or a data frame."""
    if isinstance(data, str) and data.startswith(IN_MEMORY):
        raise MongeError(f"the {role} of this run was a Python object; call monge_dist.fit with it again")
    if isinstance(data, str) and data.startswith(EXAMPLE):
        data = example_rows(data.removeprefix(EXAMPLE))
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        return open_table(data)
    names = [str(name) for name in data.columns] if hasattr(data, "columns") else None
    if hasattr(data, "detach"):  # NumPy has no bf16
        data = data.detach().cpu().float() if data.element_size() < 4 else data.detach().cpu()
    try:
        values = np.asarray(data)
        values = (
            values if values.dtype.kind == "f" else values.astype(np.float64, casting="unsafe" if names else "safe")
        )
    except (TypeError, ValueError) as error:
        raise MongeError(f"the {role} must hold only real numbers: {error}") from error
    if values.ndim not in (1, 2):
        raise MongeError(f"the {role} has shape {values.shape}; it must be (rows, columns)")
    values = values[:, None] if values.ndim == 1 else values
    return Table(f"the {role}", values.shape[1], names, lambda: iter([values]), len(values))


@dataclass(frozen=True)
class Samples:
    origin: str
    values: np.ndarray  # [rows, width]
    names: list[str] | None
    weights: np.ndarray | None = None

    @staticmethod
    def read(data: Any, weights: Any, role: str) -> "Samples":
        """`weights` is None, the name of one of the data's columns, or one more table."""
        table = as_table(data, role)
        if table.width > MOST_COLUMNS:
            raise MongeError(f"{table.origin} has {table.width} columns; the limit is {MOST_COLUMNS}")
        samples = Samples(table.origin, table.whole(), table.names)
        if weights is not None:
            samples = samples._weighted(weights, role)
        if len(samples.values) < LEAST_ROWS:
            raise MongeError(f"{table.origin} has {len(samples.values)} rows; a map needs at least {LEAST_ROWS}")
        if (samples.values == samples.values[0]).all():
            raise MongeError(f"all rows of {table.origin} are the same point")
        return samples

    def _weighted(self, weights: Any, role: str) -> "Samples":
        samples = self
        if isinstance(weights, str) and self.names and weights in self.names:
            column, others = self.names.index(weights), [name for name in self.names if name != weights]
            samples = replace(self, values=np.delete(self.values, column, axis=1), names=others)
            weights = self.values[:, column]
        elif isinstance(weights, str) and not Location.of(weights).exists():
            raise MongeError(f"the weights {weights!r} are neither a column of {self.origin} nor a file")
        table = as_table(weights, f"{role}'s weights")
        if (values := table.whole()).shape != (len(self.values), 1):
            raise MongeError(f"{table.origin} has shape {values.shape}, and {self.origin} has {len(self.values)} rows")
        if (values < 0).any():
            raise MongeError(f"{table.origin}: data row {int(values.argmin()) + 1} is negative")
        if not values.any():
            raise MongeError(f"{table.origin}: all are zero")
        return replace(samples, weights=values[:, 0].astype(np.float64))

    def aligned_to(self, other: "Samples") -> "Samples":
        """With the same column names as `other`, these columns take its order: a cost compares them by position."""
        if not self.names or not other.names or self.names == other.names or sorted(self.names) != sorted(other.names):
            return self
        return replace(self, values=self.values[:, [self.names.index(name) for name in other.names]], names=other.names)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def effective_rows(self) -> float:
        """The number of distinct, equally weighted rows that would say as much."""
        keys = vector_hashes(self.values)
        mass = np.bincount(np.unique(keys, return_inverse=True)[1], self.weights)
        return float(1 / np.square(mass / mass.sum()).sum())

    def checksum(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.values).data)
        digest.update(b"" if self.weights is None else self.weights.tobytes())
        return digest.hexdigest()

    def split(self, held_out: float, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers for training and for holding out, shuffled. A row recurs in proportion to its weight."""
        rows = np.arange(len(self.values))
        if self.weights is not None:
            count, rows = max(_LEAST_WEIGHTED_ROWS, 2 * len(rows)), random.permutation(rows)
            bounds = np.cumsum(self.weights[rows])
            rows = rows[np.searchsorted(bounds, (np.arange(count) + 0.5) / count * bounds[-1])]
        rows = random.permutation(rows)
        count = int(np.clip(held_out * len(rows), 4, min(MOST_HELD_OUT, len(rows) - 4)))
        return rows[count:], rows[:count]
