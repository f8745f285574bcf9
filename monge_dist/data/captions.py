"""Captions without their images: a list, one on each line, or a table's column."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from monge_dist.config.errors import MongeError
from monge_dist.data.sources.caption_tables import CaptionFile
from monge_dist.data.sources.unit import Tally
from monge_dist.data.storage import Location

_CHUNK_ROWS, _TELLING_ROWS = 2048, 32


def read_captions(location: Location, column: str | None = None, skipped: Tally | None = None) -> Iterator[list[str]]:
    """In chunks. Blank lines are not rows. Without `skipped` the order matters, so each row must have one caption."""

    def captions() -> Iterator[str]:
        odd = None
        for number, (_, own) in enumerate(CaptionFile.at(location, column).rows(needs_names=False), start=1):
            if len(own) != 1:
                odd = odd or f"data row {number} has {len(own)} captions"
                if skipped is not None:
                    skipped["the caption table's row has no caption"] += not own
            yield from own
        if odd and skipped is None:  # only now, since a file with no captions at all has a better message
            raise MongeError(f"{location}: {odd}; rows are matched by their order here, so give each exactly one")

    rest = captions()
    while chunk := list(islice(rest, _CHUNK_ROWS)):
        yield chunk


def starts_with_captions(location: Location) -> bool:
    """As against numbers, or anything unreadable."""
    with suppress(MongeError):
        rows = islice(CaptionFile.at(location).rows(needs_names=False), _TELLING_ROWS)
        text = "".join(caption for _, own in rows for caption in own)
        return sum(map(str.isalpha, text)) > sum(map(str.isdigit, text))
    return False


def count_captions(location: Location, column: str | None = None, skipped: Tally | None = None) -> int:
    return sum(map(len, read_captions(location, column, skipped)))
