"""A text file with one caption on each line."""

import io
from collections.abc import Iterator
from itertools import islice

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location

_CHUNK_ROWS = 2048


def read_captions(location: Location) -> Iterator[list[str]]:
    """In chunks. Blank lines are not captions."""
    try:
        with io.TextIOWrapper(location.open(), encoding="utf-8-sig") as file:
            captions = filter(None, map(str.strip, file))
            while chunk := list(islice(captions, _CHUNK_ROWS)):
                yield chunk
    except UnicodeDecodeError as error:
        raise MongeError(f"{location} is not UTF-8 text; save it as UTF-8") from error


def count_captions(location: Location) -> int:
    if not (count := sum(map(len, read_captions(location)))):
        raise MongeError(f"{location} holds no captions")
    return count
