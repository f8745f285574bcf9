"""WebDataset tars with one sample for each row: captioned photos, or stored encodings."""

import gzip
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
from monge_dist.data.photos import PHOTO_EXTENSIONS, is_photo
from monge_dist.data.sources.parquet import count_failed_downloads
from monge_dist.data.sources.unit import Tally, in_chunks, photo_sample, with_directions
from monge_dist.data.storage import Location

TAR_EXTENSIONS = (".tar", ".tar.gz", ".tgz")
_MOST_PADDING = 2**20  # more zeros than this are a download that stopped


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
    has_tokens = None  # as the first stored text embedding has
    for members in _read_tar(tar):
        stored = {
            field: _array(members[name], field, f"{tar}: {members['__key__']}.{name}")
            for field, name in (("text", names.text), ("tokens", names.tokens), ("image", names.image))
            if name in members
        }
        photo = next((members[extension] for extension in PHOTO_EXTENSIONS if extension in members), None)
        if photo is None:
            skipped["image has a second dot in its name, which WebDataset takes for a field"] += sum(
                map(is_photo, members)
            )
        caption = members.get(names.caption) or _caption_in_json(members.get("json"))
        sample = photo_sample(members["__key__"], caption, None if "image" in stored else photo, skipped) | stored
        if "text" not in stored:
            yield sample | {"tokens": None}
            continue
        has_tokens = "tokens" in stored if has_tokens is None else has_tokens
        if has_tokens != ("tokens" in stored):
            raise MongeError(f"{tar}: some samples have {names.tokens} and others do not; see {members['__key__']}")
        yield sample | {"caption": sample["caption"] or ""}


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
    from webdataset.tariterators import group_by_keys

    seen: set[str] = set()
    try:
        with io.BufferedReader(tar.open()) as file:  # type: ignore[type-var]
            for sample in group_by_keys(_members(file, tar)):
                if sample["__key__"] in seen:
                    raise MongeError(
                        f"{tar} has the files of {sample['__key__']} apart; pack it with `tar --sort=name`"
                    )
                seen.add(sample["__key__"])
                yield sample
    except (tarfile.TarError, ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = str(error.args[0]).partition(" @ ")[0].splitlines()[0]
        raise MongeError(f"{tar} is not a readable tar: {cause}") from error


def _members(file: Any, tar: Location) -> Iterator[dict]:
    """tarfile takes a cut or a damaged header for the end, so what follows the last member is checked too."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # it checks its trailer
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            is_hidden = any(part.startswith(("._", "__")) for part in member.name.split("/"))
            if member.isreg() and not is_hidden and (content := archive.extractfile(member)):
                yield {"fname": member.name, "data": content.read(), "__url__": str(tar)}
            archive.members.clear()  # type: ignore[attr-defined]
        rest = archive.fileobj.read(_MOST_PADDING)
    if not 0 < len(rest) < _MOST_PADDING or rest.count(0) < len(rest):
        raise MongeError(f"{tar} is cut short or damaged: its last member is not followed by the end-of-archive mark")
