"""WebDataset tars with one sample for each row: captioned photos, or stored encodings."""

import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import FieldNames
from monge_dist.core.ragged import Rows, take
from monge_dist.data.photos import PHOTO_EXTENSIONS
from monge_dist.data.sources.parquet import count_failed_downloads
from monge_dist.data.sources.unit import Tally, in_chunks, photo_sample, with_directions
from monge_dist.data.storage import Location

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz")


def tar_chunks(tar: Location, names: FieldNames, skipped: Tally) -> Iterator[Rows]:
    count_failed_downloads(tar.parent / f"{tar.name.partition('.')[0]}.parquet", skipped)
    try:
        for rows in in_chunks(_samples(tar, names, skipped), skipped):
            yield take(rows, np.flatnonzero(with_directions(rows, skipped)))
    except ValueError as error:
        raise MongeError(f"{tar} holds encodings of different widths: {error}") from error


def first_fields(tar: Location) -> list[str]:
    return [name for name in next(_read_tar(tar), {}) if not name.startswith("__")]


def _samples(tar: Location, names: FieldNames, skipped: Tally) -> Iterator[dict[str, Any]]:
    optional: set[str] | None = None  # what comes with each stored text embedding, as the first one has it
    for members in _read_tar(tar):
        stored = {
            field: _array(members[name], field, f"{tar}: {members['__key__']}.{name}")
            for field, name in (("text", names.text), ("tokens", names.tokens), ("image", names.image))
            if name in members
        }
        photo = next((members[extension] for extension in PHOTO_EXTENSIONS if extension in members), None)
        caption = members.get(names.caption) or _caption_in_json(members.get("json"))
        sample = photo_sample(members["__key__"], caption, None if "image" in stored else photo, skipped) | stored
        if "text" in stored:
            present = {field for field in ("caption", "tokens") if sample.get(field) is not None}
            optional = present if optional is None else optional
            if "tokens" in optional - present:
                skipped[f"no {names.tokens}, which other samples have"] += 1
                continue
            sample["caption"] = (sample["caption"] or "") if "caption" in optional else None
            sample["tokens"] = stored["tokens"] if "tokens" in optional else None
        else:
            sample["tokens"] = None
        yield sample


def _caption_in_json(content: bytes | None) -> str | None:
    with suppress(ValueError, AttributeError):
        if isinstance(caption := json.loads(content or b"{}").get("caption"), str):
            return caption
    return None


def _array(content: bytes, field: str, origin: str) -> np.ndarray:
    try:
        values = (
            np.array(json.loads(content)) if origin.endswith("json") else np.lib.format.read_array(io.BytesIO(content))
        )
        values = values if values.dtype == np.float16 else values.astype(np.float32)
    except (ValueError, TypeError, EOFError) as error:
        raise MongeError(f"{origin} is not a .npy or JSON array of numbers: {error}") from error
    if field != "tokens":
        if values.squeeze().ndim != 1:
            raise MongeError(f"{origin} has shape {values.shape}; a pooled embedding is one vector")
        return values.ravel()
    tokens = values[0] if values.ndim == 3 and len(values) == 1 else values
    if tokens.ndim != 2 or not tokens.any() or not np.isfinite(tokens).all():
        raise MongeError(f"{origin} must be finite, not all zero, and of shape (tokens, width); it has {values.shape}")
    return tokens[: np.flatnonzero(tokens.any(axis=1))[-1] + 1].astype(np.float16)  # rows of zeros at the end pad


def _read_tar(tar: Location) -> Iterator[dict]:
    from webdataset.tariterators import group_by_keys, tar_file_expander

    try:
        with tar.open() as file:
            yield from group_by_keys(tar_file_expander([{"url": str(tar), "stream": file}]))
    except (tarfile.TarError, ValueError, EOFError, zlib.error) as error:
        cause = str(error.args[0]).partition(" @ ")[0].splitlines()[0]
        raise MongeError(f"{tar} is not a readable tar: {cause}") from error
    # A tar that is cut between two members reads without an error, but lacks the closing zero blocks.
    if tar.suffix == ".tar" and (size := tar.info().get("size")) and any(tar.read(size - 2 * tarfile.BLOCKSIZE, size)):
        raise MongeError(f"{tar} is cut short: it has no end-of-archive mark")
