"""What clip-retrieval writes, and LAION publishes: `img_emb`, `text_emb` and `metadata`, in numbered files."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, rechunk, take
from monge_dist.data.sources.caption_text import caption_columns, captions_in, find_column
from monge_dist.data.sources.files import File, is_visible
from monge_dist.data.sources.parquet import parquet_file
from monge_dist.data.sources.sample_rows import sample_chunks
from monge_dist.data.sources.samples import Reading, Sample, count_unread
from monge_dist.data.sources.unit import TEXT_SIDE, Tally, Unit, stamp, with_directions
from monge_dist.data.storage import Location
from monge_dist.data.tables import open_table

SUBFOLDERS = {"img_emb": ".npy", "text_emb": ".npy", "metadata": ".parquet"}
_SIDES = {"img_emb": "image", "text_emb": "text"}
_CHUNK_ROWS, _UNIT_VECTORS = 2048, 4096

Found = dict[str, dict[Location, str]]
"""Each subfolder's files, with their stamps."""


def embedding_units(folder: Location, reading: Reading, skipped: Tally) -> list[Unit]:
    if reading.image:
        raise MongeError(f"{folder} has its images' embeddings in img_emb; leave out --field image")
    found: Found = defaultdict(dict)
    for kind, suffix in SUBFOLDERS.items():
        for file, info in (folder / kind).files_below().items():
            if is_visible(file.name, skipped):
                if file.suffix == suffix:
                    found[kind][file] = stamp(info)
                else:
                    count_unread(file.name, skipped)
    arrays = [file for kind in _SIDES for file in found.get(kind, ())]
    has_vectors = bool(arrays) and all(_holds_one_vector(file) for file in (*arrays[:8], *arrays[-8:]))
    if has_vectors and len(found.get("metadata", ())) != len(found.get("img_emb") or found["text_emb"]):
        return list(_vector_units(folder, found, reading, skipped))
    return list(_numbered_units(folder, found, reading))


def _holds_one_vector(file: Location) -> bool:
    return bool(re.search(rb"'shape': \((1, )*\d+,?\)", file.read(0, 256)))


def _vector_units(folder: Location, found: Found, reading: Reading, skipped: Tally) -> Iterator[Unit]:
    """One vector in each file. Partners have the same name, but for their subfolder's."""
    skipped["metadata file does not tell which vectors it describes"] += len(found.get("metadata", ()))
    named: dict[str, dict[str, File]] = defaultdict(dict)
    for kind, field in _SIDES.items():
        for file, content in found.get(kind, {}).items():
            name = file.path.removeprefix(folder.path.rstrip("/") + "/")
            key = re.sub(r"^(img|image|text|txt)(_emb)?[_-]?(?=\d)", "", name[len(kind) + 1 : -len(".npy")])
            if (other := named[key].setdefault(field, File(name, 0, file.read, content))).name != name:
                raise MongeError(f"{folder / other.name} and {file} have the same number; rename one")
    samples = [(key, Sample(key, None, arrays, [], None)) for key, arrays in named.items()]
    for start in range(0, len(samples), _UNIT_VECTORS):
        own = samples[start : start + _UNIT_VECTORS]
        stamps = [(file.name, file.stamp) for _, sample in own for file in sample.arrays.values()]
        digest = hashlib.sha256(repr(stamps).encode()).hexdigest()
        yield Unit(f"{folder} {digest}", partial(sample_chunks, own, folder, reading))


def _numbered_units(folder: Location, found: Found, reading: Reading) -> Iterator[Unit]:
    numbered: dict[tuple[int, ...], dict[str, Location]] = defaultdict(dict)
    for kind, files in found.items():
        for file in files:
            number = tuple(map(int, re.findall(r"\d+", file.path.removeprefix(folder.path))))
            if (other := numbered[number].setdefault(kind, file)) != file:
                raise MongeError(f"{other} and {file} have the same number, so their partners cannot be told")
    kinds = set().union(*numbered.values())
    for _, own in sorted(numbered.items()):
        identity = " ".join(f"{file} {found[kind][file]}" for kind, file in own.items())
        yield Unit(identity, partial(_chunks, own, sorted(kinds - own.keys()), reading))


def _chunks(files: dict[str, Location], lacking: list[str], reading: Reading, skipped: Tally) -> Iterator[Rows]:
    counts, columns = {}, []
    for kind, file in files.items():
        counts[file.name], chunks = _stored(file, _SIDES[kind]) if kind in _SIDES else _metadata(file, reading, skipped)
        columns.append(chunks)
    # Nothing tells which rows belong together then, so none is used.
    if lacking or len(set(counts.values())) > 1:
        listing = [*(f"{name} has {rows} rows" for name, rows in counts.items()), *(f"no {k} file" for k in lacking)]
        skipped[f"files do not match ({', '.join(listing)})"] += max(counts.values())
        return
    for pieces in zip(*(rechunk(column, _CHUNK_ROWS) for column in columns), strict=True):
        rows = {name: column for piece in pieces for name, column in piece.items()}
        usable = with_directions(rows, skipped)
        has_text = np.asarray(rows["caption"]) != "" if "caption" in rows else np.ones_like(usable)
        skipped["caption is empty, so its text embedding is left out"] += "text" in rows and int(
            (usable > has_text).sum()
        )
        yield take(rows, np.flatnonzero(usable & has_text))
        if {"image"} & (lone := {name: column for name, column in rows.items() if name not in TEXT_SIDE}).keys():
            yield take(lone, np.flatnonzero(usable & ~has_text))


def _stored(file: Location, field: str) -> tuple[int, Iterator[Rows]]:
    """The number of rows, and the rows."""
    table = open_table(file)
    rows, chunks = table.count_rows(), table.read()
    if table.dim == 1:  # one vector, of shape (dim,)
        rows, chunks = 1, iter([np.concatenate([np.zeros((0, 1), np.float16), *chunks]).T])
    return rows, ({field: c if c.dtype == np.float16 else c.astype(np.float32, copy=False)} for c in chunks)


def _metadata(location: Location, reading: Reading, skipped: Tally) -> tuple[int, Iterator[Rows]]:
    def chunks() -> Iterator[Rows]:
        with parquet_file(location.open, location) as file:
            names, start = file.schema_arrow.names, 0
            key, texts = find_column(names, ("key", "image_path")), caption_columns(names, reading.caption)[:1]
            for batch in file.batches(_CHUNK_ROWS, [*filter(None, [key]), *texts] or names[:1]):
                keys = batch[key].to_pylist() if key else (f"{location.name}:{start + n}" for n in range(len(batch)))
                rows: Rows = {"key": np.array(list(map(str, keys)), dtype=object)}
                if texts:
                    captions = list(map(captions_in, batch[texts[0]].to_pylist()))
                    skipped["caption is not the first of its row of embeddings"] += sum(map(len, captions)) - sum(
                        map(bool, captions)
                    )
                    rows["caption"] = np.array([own[0] if own else "" for own in captions], object)
                start += len(batch)
                yield rows

    with parquet_file(location.open, location) as file:
        return file.metadata.num_rows, chunks()
