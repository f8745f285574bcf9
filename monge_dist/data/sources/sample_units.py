"""The units of one folder's files, of a zip and of a tar."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice

from monge_dist.core.ragged import Rows
from monge_dist.data.sources.files import File, list_folder, list_tar, list_zip
from monge_dist.data.sources.found_tables import take_tables
from monge_dist.data.sources.parquet import count_failed_downloads
from monge_dist.data.sources.sample_rows import sample_chunks
from monge_dist.data.sources.samples import Listed, Reading, Sample, group
from monge_dist.data.sources.unit import Tally, Unit, stamp
from monge_dist.data.storage import Location

_UNIT_SAMPLES = 4096


@dataclass(frozen=True, eq=False)
class FileSet:
    """A zip, or the files of one folder. Its units list it again, so that memory does not grow with the input."""

    location: Location
    prefix: str  # of its samples' keys
    is_zip: bool
    reading: Reading
    listed: Listed
    is_picked: bool = False  # only the photos that a table names are input

    def units(self, files: dict[str, File], skipped: Tally) -> Iterator[Unit]:
        samples = self.samples(files, skipped)
        for start in range(0, len(samples), _UNIT_SAMPLES):
            digest = _digest(samples[start : start + _UNIT_SAMPLES])
            yield Unit(f"{self.location} {digest}", partial(self._chunks, start))

    def samples(self, files: dict[str, File], skipped: Tally) -> list[Sample]:
        files = {name: file for name, file in files.items() if self.listed.get(name)} if self.is_picked else files
        listed = self.listed or (take_tables(files, self.location, self.reading, skipped) if self.is_zip else {})
        return list(group(files.values(), self.reading, listed, False, skipped))

    def _chunks(self, start: int, skipped: Tally) -> Iterator[Rows]:
        if not start and not self.is_zip:
            count_failed_downloads(self.location.parent / f"{self.location.name}.parquet", skipped)
        samples = _listed_again(self)[start : start + _UNIT_SAMPLES]
        keyed = ((self.prefix + (sample.photo.name if sample.photo else sample.stem), sample) for sample in samples)
        return sample_chunks(keyed, self.location, self.reading, skipped)


@lru_cache(maxsize=1)
def _listed_again(files: FileSet) -> list[Sample]:
    found = list_zip(files.location, Tally()) if files.is_zip else list_folder(files.location, Tally())[0]
    return files.samples(found, Tally())


def _digest(samples: list[Sample]) -> str:
    files = (file for sample in samples for file in (sample.photo, *sample.arrays.values(), *sample.texts) if file)
    content = [[(file.name, file.stamp) for file in files], [sample.captions for sample in samples]]
    return hashlib.sha256(repr(content).encode()).hexdigest()


def tar_unit(tar: Location, reading: Reading, listed: Listed, content: str | None = None) -> Unit:
    captions = hashlib.sha256(repr(listed).encode()).hexdigest()
    return Unit(f"{tar} {content or stamp(tar.info())} {captions}", partial(_tar_chunks, tar, reading, listed))


def _tar_chunks(tar: Location, reading: Reading, given: Listed, skipped: Tally) -> Iterator[Rows]:
    def samples() -> Iterator[tuple[str, Sample]]:
        for files, is_whole in list_tar(tar, reading.sample_of, skipped):
            listed = given or (take_tables(files, tar, reading, skipped) if is_whole else {})
            yield from ((sample.stem, sample) for sample in group(files.values(), reading, listed, True, skipped))

    count_failed_downloads(tar.parent / f"{tar.name.partition('.')[0]}.parquet", skipped)
    return sample_chunks(samples(), tar, reading, skipped)


def first_kinds(tar: Location, reading: Reading) -> set[str]:
    """Of the files at its start."""
    files, _ = next(list_tar(tar, reading.sample_of, Tally(), streams=True))
    return {name.lower()[len(reading.sample_of(name)) + 1 :] for name in islice(files, 64)}
