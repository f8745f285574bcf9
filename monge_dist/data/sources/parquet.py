"""Parquet files with the photos in them, and img2dataset's beside its tars and folders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

import pyarrow as pa

from monge_dist.config.errors import MongeError
from monge_dist.core.ragged import Rows
from monge_dist.data.photos import PHOTO_EXTENSIONS
from monge_dist.data.sources.caption_text import caption_columns, captions_in, find_column
from monge_dist.data.sources.samples import Reading
from monge_dist.data.sources.unit import Tally, in_chunks
from monge_dist.data.storage import Location
from monge_dist.data.tables.parquet import SerialParquetFile

_MOST_PATH_ROW_BYTES = 2**14  # larger rows hold photos, which need not be read to tell


@contextmanager
def parquet_file(opener: Callable[[], IO[bytes]], origin: object) -> Iterator[SerialParquetFile]:
    with opener() as file:
        try:
            yield SerialParquetFile(file, buffer_size=2**20)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise MongeError(f"{origin} is not a readable Parquet file: {error}") from error


def photos_in(location: Location, reading: Reading) -> Literal["bytes", "paths"] | None:
    """Hugging Face's image column has a photo's bytes, or only its path."""
    with parquet_file(location.open, location) as file:
        if (column := _photo_column(file.schema_arrow, reading)) is None:
            return None
        if not (file.num_row_groups and pa.types.is_struct(file.schema_arrow.field(column).type)):
            return "bytes"
        if file.metadata.row_group(0).total_byte_size > _MOST_PATH_ROW_BYTES * file.metadata.row_group(0).num_rows:
            return "bytes"
        contents = (batch[0].field("bytes") for batch in file.batches(256, [column]))
        return "bytes" if any(content.null_count < len(content) for content in contents) else "paths"


def _photo_column(schema: pa.Schema, reading: Reading) -> str | None:
    def may_hold_photos(kind: pa.DataType) -> bool:
        return kind.get_field_index("bytes") >= 0 if pa.types.is_struct(kind) else str(kind).endswith("binary")

    fields = [field for field in schema if may_hold_photos(field.type)]
    usual = (*PHOTO_EXTENSIONS, "image", "img", *(field.name for field in fields if pa.types.is_struct(field.type)))
    return find_column([field.name for field in fields], [reading.image] if reading.image else usual)


def parquet_chunks(location: Location, reading: Reading, skipped: Tally) -> Iterator[Rows]:
    def samples() -> Iterator[dict[str, Any]]:
        with parquet_file(location.open, location) as file:
            names = file.schema_arrow.names
            columns = [_photo_column(file.schema_arrow, reading), *(find_column(names, [n]) for n in ("key", "status"))]
            texts = caption_columns(names, reading.caption) if reading.wants_captions else []
            batches = file.batches(64, [*filter(None, columns), *texts])
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                photo, key, status = (row.get(column) for column in columns)
                if status not in (None, "success") and isinstance(status, str) and photo is None:
                    skipped[_failure(status)] += 1
                    continue
                if isinstance(photo, dict):
                    photo, key = photo["bytes"], photo.get("path") if key is None else key
                if photo is None:
                    skipped["Parquet row has no image's bytes, though others have"] += 1
                captions = [caption for column in texts for caption in captions_in(row[column])]
                for caption in captions or [""]:
                    key = f"{location.name}:{number}" if key is None else str(key)
                    yield {"key": key, "caption": caption or None, "photo": photo}

    return in_chunks(samples(), skipped)


def count_failed_downloads(metadata: Location, skipped: Tally) -> None:
    if metadata.exists():
        with parquet_file(metadata.open, metadata) as file:
            if "status" in file.schema_arrow.names:
                for batch in file.batches(2**16, ["status"]):
                    statuses = batch[0].to_pylist()
                    skipped.update(_failure(s) for s in statuses if isinstance(s, str) and s.startswith("failed"))


def _failure(status: str) -> str:
    return f"img2dataset {status.replace('_', ' ')}"
