"""Reading the small files that this program left for itself. Any of them may be empty, cut, or another program's."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from monge_dist.config.errors import MongeError, describe
from monge_dist.data.storage import Location

Shape = TypeVar("Shape")

_MOST_BYTES = 2**26  # a manifest of 200,000 shards


class Damaged(MongeError):
    def __init__(self, file: Location, cause: object, advice: str) -> None:
        super().__init__(f"{file} is damaged, or is not monge-dist's ({cause}); {advice}")


def read_record(file: Location, shape: type[Shape], advice: str) -> Shape | None:
    """JSON or TOML, in the given shape. None if there is no such file."""
    if not (info := file.info()):
        return None
    if info["type"] != "file" or (info["size"] or 0) > _MOST_BYTES:
        raise Damaged(file, "it is no file, or far too large", advice)
    content = file.read()
    with parsing(file, advice):
        parse = tomllib.loads if file.suffix == ".toml" else json.loads
        return TypeAdapter(shape).validate_python(parse(content.decode("utf-8-sig")))


@contextmanager
def parsing(file: Location, advice: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        cause = [".".join(map(str, fault["loc"]))[:80], fault["msg"].removeprefix("Value error, ")]
        raise Damaged(file, ": ".join(filter(None, cause)), advice) from error
    except Exception as error:  # on damaged content, parsers raise all kinds
        raise Damaged(file, describe(error), advice) from error
