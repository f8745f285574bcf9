"""img2dataset's Parquet files: with the photos in them, or beside its tars and folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows
from monge_dist.data.photos import PHOTO_EXTENSIONS
from monge_dist.data.sources.caption_tables import CAPTION_COLUMNS, find_column
from monge_dist.data.sources.unit import Tally, in_chunks, photo_sample
from monge_dist.data.storage import Location
from monge_dist.data.tables.parquet import SerialParquetFile

_PHOTO_COLUMNS = (*PHOTO_EXTENSIONS, "image")


@contextmanager
def reading(location: Location) -> Iterator[SerialParquetFile]:
    try:
        with location.open() as file:
            yield SerialParquetFile(file, buffer_size=2**20)
    except pa.ArrowException as error:
        raise MongeError(f"{location} is not a readable Parquet file: {error}") from error


def holds_photos(location: Location) -> bool:
    with reading(location) as file:
        name = find_column(file.schema_arrow.names, _PHOTO_COLUMNS)
        return name is not None and "string" not in str(file.schema_arrow.field(name).type).partition("<")[0]


def parquet_chunks(location: Location, skipped: Tally) -> Iterator[Rows]:
    def samples() -> Iterator[dict[str, Any]]:
        with reading(location) as file:
            wanted = (_PHOTO_COLUMNS, CAPTION_COLUMNS, ("key",), ("status",))
            columns = [find_column(file.schema_arrow.names, names) for names in wanted]
            batches = file.batches(64, list(filter(None, columns)))
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                photo, caption, key, status = (row.get(column) for column in columns)
                if status not in (None, "success"):
                    skipped[_failure(status)] += 1
                    continue
                photo = photo.get("bytes") if isinstance(photo, dict) else photo  # as Hugging Face stores it
                key = f"{location.name}:{number}" if key is None else str(key)
                for text in caption if isinstance(caption, list) and caption else [caption]:
                    yield photo_sample(key, text, photo, skipped)

    return in_chunks(samples(), skipped)


def count_failed_downloads(metadata: Location, skipped: Tally) -> None:
    if metadata.exists():
        with reading(metadata) as file:
            if "status" in file.schema_arrow.names:
                for batch in file.batches(2**16, ["status"]):
                    skipped.update(_failure(s) for s in batch[0].to_pylist() if s not in (None, "success"))


def _failure(status: str) -> str:
    return f"img2dataset {status.replace('_', ' ')}"
