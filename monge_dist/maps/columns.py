"""Users' arrays and data frames into a map, and out again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.data.tables import Table
from monge_dist.data.tables.annotated import annotated_like, annotated_sheet, is_annotated
from monge_dist.data.tables.arrays import open_object
from monge_dist.data.tables.cells import are_among
from monge_dist.data.tables.coordinates import as_fitted
from monge_dist.data.tables.sheet import Sheet
from monge_dist.nn.standard import as_floats


@dataclass(frozen=True)
class Columns:
    """What a map knows of one side's table."""

    dim: int
    names: list[str] | None = None
    left_out: list[str] | None = None
    representation: str | None = None  # of an AnnData
    needs_fp64: bool = False  # so lists and whole numbers become that

    def of(self, sheet: Sheet) -> Table:
        return as_fitted(sheet, self.names, self.left_out, self.dim)

    def sheet(self, points: Any) -> Sheet | None:
        """Of a data frame or an AnnData that has rows."""
        if is_annotated(points):
            return annotated_sheet(points, self.representation, "the AnnData") if len(points) else None
        return open_object(points, "the data frame") if hasattr(points, "columns") and len(points) else None

    def read(self, points: Any) -> tuple[Tensor, list[str] | None]:
        """With the names of the columns that were read."""
        if hasattr(points, "columns") or is_annotated(points):
            if not (sheet := self.sheet(points)):
                return torch.empty(0, self.dim), self.names
            table = self.of(sheet)
            points, names = table.whole(), table.names
        elif hasattr(points, "iloc") and self.dim > 1 and self.names and are_among(self.names, _labels(points)):
            points, names = self.read(points.to_frame().T.infer_objects())  # one row, as a Series
            points = points[0]
        else:
            points, names = points.toarray() if hasattr(points, "tocsr") else points, None
        try:
            if isinstance(points, Tensor):
                points = points.double() if self.needs_fp64 and not points.is_floating_point() else points
            elif hasattr(points, "__array__") or self.needs_fp64:
                values = np.asarray(points)
                is_narrow = not self.needs_fp64 if values.dtype.kind in "iub" else values.dtype.itemsize <= 4
                points = np.require(values, np.float32 if is_narrow else np.float64, ["C", "W"])
                points = (
                    points.copy() if min(points.strides, default=0) < 0 else points
                )  # NumPy calls one row contiguous
            return as_floats(torch.as_tensor(points)), names
        except (TypeError, ValueError, RuntimeError) as error:
            raise MongeError(f"the map takes rows of real numbers, and not this {type(points).__name__}") from error


def _labels(row: Any) -> list[str]:
    return list(map(str, row.index))


def like(given: Any, values: Tensor, names: Sequence[str] | None, representation: str | None = None) -> Any:
    """pandas in, pandas out, with the same index; and so for AnnData. All else gives a tensor."""
    if is_annotated(given):
        if values.dim() == 1:
            return like(given.obs, values, names)
        return annotated_like(given, values.detach().cpu().numpy(), representation, names)
    if not hasattr(given, "iloc"):
        return values
    if not values.dim():
        return values.item()
    import pandas

    if values.dim() == 1:
        name = names[0] if names and len(names) == 1 else getattr(given, "name", None)
        is_by_row = len(values) == len(given) and (hasattr(given, "columns") or not names or len(names) == 1)
        return pandas.Series(values.detach().cpu().numpy(), given.index if is_by_row else names, name=name)
    labels = {str(label): label for label in getattr(given, "columns", ())}  # which need not be text
    return pandas.DataFrame(values.detach().cpu().numpy(), given.index, names and [labels.get(n, n) for n in names])


def as_captions(points: Any) -> list[str] | None:
    if isinstance(points, str):
        return [points]
    is_listing = isinstance(points, list | tuple) or (
        getattr(points, "ndim", 0) == 1 and not isinstance(points, Tensor)
    )
    if not (is_listing and len(points) and isinstance(next(iter(points)), str)):
        return None
    if (
        blank := next((n for n, text in enumerate(points) if not (isinstance(text, str) and text.strip())), None)
    ) is not None:
        raise MongeError(f"caption {blank + 1} is empty, or is not text")
    return list(points)
