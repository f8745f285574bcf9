"""From a sample's files to rows: one for each of its captions."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, take
from monge_dist.data.sources.caption_text import CAPTION_KEYS, MOST_LINE_CHARACTERS, caption_columns, captions_in
from monge_dist.data.sources.files import File
from monge_dist.data.sources.samples import Reading, Sample, count_unread
from monge_dist.data.sources.unit import Tally, in_chunks, with_directions
from monge_dist.data.storage import Location

_MOST_JSON_BYTES = 2**24


def sample_chunks(
    samples: Iterable[tuple[str, Sample]], origin: Location, reading: Reading, skipped: Tally
) -> Iterator[Rows]:
    """Of samples with their keys."""
    try:
        for rows in in_chunks(_rows(samples, origin, reading, skipped), skipped):
            is_stored = "text" in rows or "image" in rows
            yield take(rows, np.flatnonzero(with_directions(rows, skipped))) if is_stored else rows
    except ValueError as error:
        raise MongeError(f"{origin} holds encodings of different dimensions: {error}") from error


def _rows(samples: Iterable[tuple[str, Sample]], origin: Location, reading: Reading, skipped: Tally) -> Iterator[dict]:
    has_tokens = None  # as the first stored text embedding has
    for key, sample in samples:
        row: dict[str, Any] = {"key": key, "caption": None, "photo": sample.photo and sample.photo.read()}
        row |= {field: _array(file, field, origin) for field, file in sample.arrays.items()}
        captions = (sample.captions or _captions(sample, reading, skipped)) if reading.wants_captions else []
        if "text" in row:  # it stands for the whole text
            has_tokens = "tokens" in row if has_tokens is None else has_tokens
            if has_tokens != ("tokens" in row):
                raise MongeError(f"{origin}: some samples have token encodings and others do not; see {key!r}")
            yield row | {"caption": " ".join(captions)}
            continue
        if row.pop("tokens", None) is not None:
            skipped["token encodings have no text embedding beside them"] += 1
        if len(captions) > 1 and not (sample.photo or sample.arrays):
            skipped["text file has several lines, and no image of its name"] += 1
        else:
            yield from (row | {"caption": caption} for caption in captions) if captions else [row]


def _captions(sample: Sample, reading: Reading, skipped: Tally) -> list[str]:
    """From the first file that has any. A JSON file beside it is taken for the sample's metadata."""
    fault = None
    for number, file in enumerate(sample.texts):
        try:
            captions = _from_json(file, reading) if _is_json(file) else _from_text(file, sample.texts[-1], reading)
        except _Unusable as error:
            fault = fault or str(error)
            continue
        for other in sample.texts[number + 1 :]:
            if not _is_json(other):
                count_unread(other.name, skipped)
        return captions
    if fault and (sample.photo or sample.arrays):  # else the sample is counted as a whole
        skipped[fault] += 1
    return []


class _Unusable(Exception):
    """Its message is the cause."""


def _is_json(file: File) -> bool:
    return file.name[-5:].lower() == ".json"


def _from_text(file: File, metadata: File, reading: Reading) -> list[str]:
    if file.size > MOST_LINE_CHARACTERS:
        raise _Unusable(f"caption file is larger than {MOST_LINE_CHARACTERS:,} bytes")
    try:
        text = file.read().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _Unusable("caption is not UTF-8")
    captions = captions_in(text)
    # img2dataset's JSON file repeats the caption, which tells a line break within one from a list.
    if captions == [text] and ("\n" in text or "\r" in text) and not _repeats(metadata, text, reading):
        captions = [caption for line in text.replace("\r", "\n").split("\n") for caption in captions_in(line)]
    if not captions:
        raise _Unusable("caption file has no caption")
    return captions


def _repeats(file: File, text: str, reading: Reading) -> bool:
    try:
        return _is_json(file) and _from_json(file, reading) == [text]
    except _Unusable:
        return False


def _from_json(file: File, reading: Reading) -> list[str]:
    if file.size > _MOST_JSON_BYTES:
        raise _Unusable(f"sample's JSON file is larger than {_MOST_JSON_BYTES >> 20} MiB")
    is_named = reading.caption is None or file.name.lower().endswith(f".{reading.caption}")
    try:
        value = json.loads(file.read())
        if not is_named:
            keys = caption_columns(list(value), reading.caption, CAPTION_KEYS) if isinstance(value, dict) else []
            value = value[keys[0]] if keys else None
        captions = captions_in([value])
    except (ValueError, RecursionError) as error:
        raise _Unusable("sample's JSON file cannot be parsed") from error
    if not captions:
        raise _Unusable("sample's JSON file has no caption; name its key with --field caption=KEY")
    return captions


def _array(file: File, field: str, folder: Location) -> np.ndarray:
    try:
        content = file.read()
        values = np.array(json.loads(content)) if _is_json(file) else np.lib.format.read_array(io.BytesIO(content))
        values = values if values.dtype == np.float16 else values.astype(np.float32)
    except Exception as error:  # NumPy's header parser raises all sorts on damaged files
        if isinstance(error, MongeError | OSError):
            raise
        raise MongeError(f"{folder}: {file.name!r} is not a .npy or JSON array of numbers: {error}") from error
    if field != "tokens":
        if values.squeeze().ndim != 1 or not values.size:
            raise MongeError(f"{folder}: {file.name!r} has shape {values.shape}; a pooled embedding is one vector")
        return values.ravel()
    tokens = values[0] if values.ndim == 3 and len(values) == 1 else values
    if tokens.ndim != 2 or not tokens.any() or not np.isfinite(tokens).all():
        raise MongeError(
            f"{folder}: {file.name!r} must be finite, not all zero, and of shape (tokens, dim); it has {values.shape}"
        )
    return tokens[: np.flatnonzero(tokens.any(axis=1))[-1] + 1].astype(np.float16)  # rows of zeros at the end pad
