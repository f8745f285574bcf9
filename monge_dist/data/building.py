"""A shard set from units, in stages that any number of processes share and that go on where they stopped.

`scan` hashes every row and decodes nothing, so that a cut tar is found before hours of encoding. `encode` plans the
split from all hashes, and writes each unit's shards. `finish` joins them. Each unit leaves a file after each stage.
"""

import hashlib
import io
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Protocol

import numpy as np
from pydantic import TypeAdapter
from tqdm import tqdm

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows, row_count, take
from monge_dist.data.manifest import FORMAT_VERSION, Manifest, Part
from monge_dist.data.records import parsing, read_record
from monge_dist.data.shard_folder import ShardFolder
from monge_dist.data.shard_writer import ShardWriter
from monge_dist.data.sources.unit import Tally, Unit
from monge_dist.data.split import LEFT_OUT, PAIRS, SOURCE, TARGET, Split
from monge_dist.data.storage import Location

_SECONDS_BETWEEN_LINES = 30  # in a log file
_TO_REDO = "remove it, and run the build again"
_TALLY = TypeAdapter(dict[str, int])


class Converter(Protocol):
    """What becomes of the input's rows."""

    @property
    def temperature(self) -> float | None:
        """Of the model, once one has run."""

    def manifest(self) -> Manifest:
        """An empty one, with the parts in the order source, target, test."""

    def hashes(self, rows: Rows) -> np.ndarray: ...

    def convert(self, part: int, rows: Rows, skipped: Tally, changed: Tally) -> Iterator[Rows]: ...


class Build:
    def __init__(
        self,
        units: Sequence[Unit],
        converter: Converter,
        folder: Location,
        held_out: int | None,
        seed: int,
        pairs: int = 0,
    ) -> None:
        self.units, self.converter, self.folder, self.held_out, self.seed = units, converter, folder, held_out, seed
        self.place, self.makes_folder = ShardFolder(folder), not folder.exists()
        self.replaced = self.place.stored_manifest()
        identity = [[(unit.identity, unit.is_test) for unit in units], converter, held_out, seed, self.replaced]
        self.pairs, identity = pairs, identity + [pairs] * bool(pairs)
        self.tag = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]

    def scan(self, worker: int = 0, workers: int = 1) -> None:
        self.place.begin(self.tag)
        for number in _progress(self._left("scan", worker, workers), "scanning", " files", worker):
            skipped: Tally = Counter()
            hashes = [self.converter.hashes(rows) for rows in self._chunks(number, skipped)]
            with self._file(number, "scan").writing() as file:
                np.save(file, np.concatenate([np.zeros((2, 0), np.int64), *hashes], axis=1))
                file.write(json.dumps(+skipped).encode())

    def encode(self, worker: int = 0, workers: int = 1) -> None:
        if self._left("scan"):
            raise MongeError(f"{self.folder} is not fully scanned; run --stage scan first, with the same options")
        left = self._left("done", worker, workers)
        total = sum(self._scanned(number)[0].shape[1] for number in left)
        with _progress(None, "encoding", " rows", worker, total) as bar:
            for number in left:
                self._file(number, "done").write(self._encode_unit(number, bar).model_dump_json().encode())

    def finish(self) -> None:
        manifest = Manifest.joined(map(self._encoded, range(len(self.units))))
        if not manifest.shards:
            causes = "".join(f"; skipped {count}: {cause}" for cause, count in manifest.skipped.items())
            self.discard()
            raise MongeError(f"the input holds no usable images, captions or embeddings{causes}")
        self.place.commit(manifest, self.replaced)

    def discard(self) -> None:
        """Remove what this build has written."""
        self.place.discard(self.tag)
        if self.makes_folder:
            self.folder.remove_if_empty()

    @property
    def has_encoded(self) -> bool:
        return len(self._left("done")) < len(self.units)

    @property
    def is_encoded(self) -> bool:
        return not self._left("done")

    @cached_property
    def split(self) -> Split:
        given = list(self._hashes(is_test=True))
        return Split.plan(self._hashes, self.held_out, self.seed, np.concatenate(given, axis=1) if given else None)

    @cached_property
    def pair_limit(self) -> int:
        """It plans the split too, and so refuses what that does."""
        return self.split.pair_limit(self._hashes, self.pairs) if self.split and self.pairs else 0

    def _hashes(self, is_test: bool = False) -> Iterator[np.ndarray]:
        return (self._scanned(n)[0] for n, unit in enumerate(self.units) if unit.is_test == is_test)

    def _encode_unit(self, number: int, bar: tqdm) -> Manifest:
        (hashes, skipped), manifest = self._scanned(number), self.converter.manifest()
        parts, start = self.split.parts(hashes, self.units[number].is_test), 0
        is_kept = (
            np.isin(parts, (SOURCE, TARGET)) & hashes.all(axis=0) & (self.split.pair_places(hashes) < self.pair_limit)
        )
        if self.pairs:
            manifest.format_version, manifest.parts["pairs"] = FORMAT_VERSION, Part()
        changed: Tally = Counter()
        cause = "held-out sample lacks a side" if self.units[number].is_test else "repeats a held-out caption or image"
        skipped[cause] += int((parts == LEFT_OUT).sum())
        if self.split.boundary and not self.units[number].is_test:
            changed["caption or image is alone, and serves its own side"] += int(
                (hashes.any(axis=0) & ~hashes.all(axis=0)).sum()
            )
        with ShardWriter(self.folder, f"{self.tag}-{number:06d}", manifest) as writer, ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: None)  # one chunk is written while the next is made
            for rows in self._chunks(number, Counter()):
                chunk, start = slice(start, start + row_count(rows)), start + row_count(rows)
                for part, name in enumerate(manifest.parts):
                    # A kept pair also serves one side, and is counted there.
                    tallies = (Tally(), Tally()) if part == PAIRS else (skipped, changed)
                    if len(own := np.flatnonzero(is_kept[chunk] if part == PAIRS else parts[chunk] == part)):
                        for converted in self.converter.convert(part, take(rows, own), *tallies):
                            writing.result()
                            writing = pool.submit(writer.add, name, converted)
                            bar.update(row_count(converted) * (part != PAIRS))
            writing.result()
            if start != len(parts):
                raise MongeError(f"the input changed during the build: {self.units[number].identity}")
        manifest.temperature = self.converter.temperature
        manifest.skipped, manifest.changed = dict(+skipped), dict(+changed)
        return manifest

    def _chunks(self, number: int, skipped: Tally) -> Iterator[Rows]:
        return filter(row_count, self.units[number].chunks(skipped))

    def _scanned(self, number: int) -> tuple[np.ndarray, Tally]:
        content = io.BytesIO((file := self._file(number, "scan")).read())
        with parsing(file, _TO_REDO):
            hashes = np.lib.format.read_array(content)
            if hashes.dtype != np.int64 or hashes.shape[:-1] != (2,):
                raise MongeError("it holds no hashes")
            return hashes, Counter(_TALLY.validate_json(content.read()))

    def _encoded(self, number: int) -> Manifest:
        if not (piece := read_record(file := self._file(number, "done"), Manifest, _TO_REDO)):
            raise MongeError(f"{file} is gone; run the build again")
        return piece

    def _file(self, number: int, stage: str) -> Location:
        return self.folder / f"unit-{self.tag}-{number:06d}.{stage}"

    def _left(self, stage: str, worker: int = 0, workers: int = 1) -> list[int]:
        there = self.folder.sizes()
        return [n for n in range(worker, len(self.units), workers) if self._file(n, stage).name not in there]


def _progress(items: Sequence | None, action: str, unit: str, worker: int, total: int | None = None) -> tqdm:
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    return tqdm(items, action, total, unit=unit, position=worker * sys.stderr.isatty(), mininterval=pause, delay=pause)
