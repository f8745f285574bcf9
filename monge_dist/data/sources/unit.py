"""A piece of the input that one process reads by itself."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monge_dist.core.ragged import Ragged, Rows
from monge_dist.data.tables.table import is_finite, is_nonzero

Tally = Counter[str]
"""Rows that were left out or changed, by cause."""

TEXT_SIDE = ("caption", "text", "tokens")
IMAGE_SIDE = ("photo", "image")
_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**26


@dataclass(frozen=True)
class Unit:
    """Its chunks hold some of `key`, `caption`, `photo` (a file's bytes), and stored `text`, `tokens` and `image`."""

    identity: str  # changes when its content does
    chunks: Callable[[Tally], Iterator[Rows]]
    is_test: bool = False


def counting(unit: Unit, passed_over: Tally) -> Unit:
    """Also counts what was passed over in finding it. Its identity stays, since a log may grow beside the input."""

    def chunks(skipped: Tally) -> Iterator[Rows]:
        skipped.update(passed_over)
        return unit.chunks(skipped)

    return replace(unit, chunks=chunks)


def stamp(info: dict[str, Any]) -> str:
    """Of a file, from fsspec's details."""
    return " ".join(str(info.get(key)) for key in ("size", "mtime", "ETag", "generation"))


def in_chunks(samples: Iterable[dict[str, Any]], skipped: Tally) -> Iterator[Rows]:
    """Samples that have the same fields go together. None stands for a field that a sample lacks."""
    waiting: dict[tuple[str, ...], list[dict]] = defaultdict(list)
    size = 0
    for sample in samples:
        fields = tuple(name for name, value in sample.items() if value is not None)
        if fields == ("key",):
            skipped["neither image nor caption"] += 1
            continue
        waiting[fields].append(sample)
        size += len(sample.get("photo") or b"") + len(sample.get("caption") or "")
        if len(waiting[fields]) == _CHUNK_ROWS or size > _CHUNK_BYTES:
            yield from (_columns(*group) for group in waiting.items())
            waiting, size = defaultdict(list), 0
    yield from (_columns(*group) for group in waiting.items())


def with_directions(rows: Rows, skipped: Tally) -> np.ndarray:
    """A mask of the rows whose stored embeddings are finite and not zero."""
    usable = np.ones(len(next(iter(rows.values()))), bool)
    for field in {"text", "image"} & rows.keys():
        values = np.asarray(rows[field])
        usable &= is_finite(values) & is_nonzero(values)
    skipped["embedding is zero, NaN or infinite"] += int((~usable).sum())
    return usable


def _columns(fields: tuple[str, ...], samples: list[dict]) -> Rows:
    rows: Rows = {}
    for field in fields:
        values = [sample[field] for sample in samples]
        if field == "tokens":
            rows[field] = Ragged(np.concatenate(values), np.array(list(map(len, values))))
        else:
            rows[field] = np.stack(values) if field in ("text", "image") else np.array(values, dtype=object)
    return rows
