"""What clip-retrieval writes, and LAION publishes: `img_emb`, `text_emb` and `metadata`, in numbered files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, rechunk, take
from monge_dist.data.sources.caption_tables import CAPTION_COLUMNS, find_column
from monge_dist.data.sources.parquet import reading
from monge_dist.data.sources.unit import TEXT_SIDE, Tally, Unit, stamp, with_directions
from monge_dist.data.storage import Location
from monge_dist.data.tables import open_table

SUBFOLDERS = {"img_emb": ".npy", "text_emb": ".npy", "metadata": ".parquet"}
_CHUNK_ROWS = 2048


def embedding_units(folder: Location) -> Iterator[Unit]:
    numbered: dict[tuple[int, ...], dict[str, Location]] = defaultdict(dict)
    stamps: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for kind, suffix in SUBFOLDERS.items():
        for file, info in (folder / kind).files_below().items():
            if file.suffix == suffix and not file.name.startswith("."):
                number = tuple(map(int, re.findall(r"\d+", file.path.removeprefix(folder.path))))
                if (other := numbered[number].setdefault(kind, file)) != file:
                    raise MongeError(f"{other} and {file} have the same number, so their partners cannot be told")
                stamps[number].append(f"{file} {stamp(info)}")
    kinds = set().union(*numbered.values())
    for number, files in sorted(numbered.items()):
        yield Unit(" ".join(stamps[number]), partial(_chunks, files, sorted(kinds - files.keys())))


def _chunks(files: dict[str, Location], lacking: list[str], skipped: Tally) -> Iterator[Rows]:
    sides = {"img_emb": "image", "text_emb": "text"}
    tables = {kind: open_table(file) for kind, file in files.items() if kind in sides}
    counts = {files[kind].name: table.count_rows() for kind, table in tables.items()}
    columns = [_stored(sides[kind], table.read()) for kind, table in tables.items()]
    if "metadata" in files:
        with reading(files["metadata"]) as metadata:
            counts[files["metadata"].name] = metadata.metadata.num_rows
        columns.append(_metadata(files["metadata"]))
    # Nothing tells which rows belong together then, so none is used.
    if lacking or len(set(counts.values())) > 1:
        listing = [*(f"{name} has {rows} rows" for name, rows in counts.items()), *(f"no {k} file" for k in lacking)]
        skipped[f"files do not match ({', '.join(listing)})"] += max(counts.values())
        return
    for pieces in zip(*(rechunk(column, _CHUNK_ROWS) for column in columns), strict=True):
        rows = {name: column for piece in pieces for name, column in piece.items()}
        usable = with_directions(rows, skipped)
        has_text = np.asarray(rows["caption"]) != "" if "caption" in rows else np.ones_like(usable)
        yield take(rows, np.flatnonzero(usable & has_text))
        lone = {name: column for name, column in rows.items() if name not in TEXT_SIDE}
        yield take(lone, np.flatnonzero(usable & ~has_text))


def _stored(field: str, chunks: Iterator[np.ndarray]) -> Iterator[Rows]:
    return ({field: chunk if chunk.dtype == np.float16 else chunk.astype(np.float32, copy=False)} for chunk in chunks)


def _metadata(location: Location) -> Iterator[Rows]:
    with reading(location) as file:
        names = file.schema_arrow.names
        key, caption = find_column(names, ("key", "image_path")), find_column(names, CAPTION_COLUMNS)
        start = 0
        for batch in file.iter_batches(_CHUNK_ROWS, columns=[name for name in (key, caption) if name] or names[:1]):
            keys = batch[key].to_pylist() if key else (f"{location.name}:{start + n}" for n in range(len(batch)))
            rows: Rows = {"key": np.array(list(map(str, keys)), dtype=object)}
            if caption:
                rows["caption"] = np.array([str(text or "").strip() for text in batch[caption].to_pylist()], object)
            start += len(batch)
            yield rows
