"""AnnData objects and their .h5ad files. They are read whole."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError, describe
from monge_dist.data.storage import Location
from monge_dist.data.tables.arrays import columns_sheet, open_object
from monge_dist.data.tables.cells import listed, shown
from monge_dist.data.tables.sheet import Column, Sheet
from monge_dist.data.tables.table import numbered_names

SUFFIX = ".h5ad"
_OF_OBS = Column("in obs")


def is_annotated(data: Any) -> bool:
    return hasattr(data, "obsm") and hasattr(data, "obs")


def read_h5ad(location: Location) -> Any:
    try:
        import anndata
    except ImportError as error:
        raise MongeError(f"{location} needs the package anndata: pip install 'monge-dist[anndata]'") from error
    if not location.is_file():
        raise MongeError(f"{location} is no file")
    with TemporaryDirectory() as scratch:
        if not location.is_local:
            (Path(scratch) / "copy.h5ad").write_bytes(location.read())
        try:
            return anndata.read_h5ad(location.path if location.is_local else Path(scratch) / "copy.h5ad")
        except Exception as error:  # HDF5's errors and anndata's are of every type
            raise MongeError(f"{location} is not a readable {SUFFIX} file: {describe(error)[:200]}") from error


def write_h5ad(data: Any, location: Location) -> None:
    with TemporaryDirectory() as scratch:
        data.write_h5ad(path := Path(scratch) / "out.h5ad", convert_strings_to_categoricals=False)
        location.write(path.read_bytes())


def annotated_sheet(data: Any, representation: str | None, origin: str) -> Sheet:
    """The columns of `X`, of a layer or of an `obsm` key, and then those of `obs`, which are never coordinates."""
    key, layers = representation or "X", [name for name in data.layers if name]
    matrix = (
        data.obsm[key] if key in data.obsm else data.layers[key] if key in layers else data.X if key == "X" else None
    )
    if matrix is None:
        known = [*["X"] * (data.X is not None), *layers, *data.obsm]
        raise MongeError(f"{origin} has no {shown(key)}; the representation can be {listed(known) or 'nothing'}")
    values = open_object(matrix.to_memory() if hasattr(matrix, "to_memory") else matrix, origin)
    names = [f"{key}_{n + 1}" for n in range(values.count)] if key in data.obsm else list(map(str, data.var_names))
    count, labels = values.count, list(map(str, data.obs.columns))
    obs = columns_sheet(origin, labels, [np.asarray(data.obs[name]) for name in data.obs.columns]) if labels else None

    def read(chosen: list[int]) -> Iterator[np.ndarray]:
        own, others = [n for n in chosen if n < count], [n - count for n in chosen if n >= count]
        if not (others and obs):
            return values.read(own)
        columns = [np.concatenate(list(values.read(own)))] if own else []
        order = np.argsort(np.argsort(np.array(chosen) >= count, kind="stable"))
        return iter([np.hstack([*columns, *obs.read(others)])[:, order]])

    sheet = Sheet(origin, count + len(labels), names + labels, read, data.n_obs)
    texts = (lambda place: obs.texts(place - count)) if obs and obs.texts else None  # type: ignore[misc]
    return replace(sheet, describe=lambda: [Column()] * count + [_OF_OBS] * len(labels), texts=texts)


def annotated_like(data: Any, values: np.ndarray, representation: str | None, names: Sequence[str] | None) -> Any:
    """A new one with the same `obs`, and the `values` in the representation's place. Several for a row repeat it."""
    import anndata
    import pandas

    data = data.to_memory() if data.isbacked else data
    data = data if len(values) == data.n_obs else data[np.arange(data.n_obs).repeat(len(values) // data.n_obs)]
    if representation in data.obsm:
        (result := data.copy()).obsm[representation] = values
        return result
    index = pandas.Index(names or numbered_names(values.shape[1]))
    var = data.var.loc[index] if data.var_names.is_unique and index.isin(data.var_names).all() else None
    layers = {representation: values.copy()} if representation not in (None, "X") else None
    var = pandas.DataFrame(index=index) if var is None else var.copy()
    return anndata.AnnData(values, data.obs.copy(), var, layers=layers)
