"""What in a cell, a line or a JSON value is a caption, and which columns hold captions and file names."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.data.photos import PHOTO_EXTENSIONS

CAPTION_KEYS = ("caption", "text", "txt", "captions", "sentences", "sentence", "raw", "prompt", "prompts", "alt_text")
# In a photo's own JSON file, a title or a comment is often something else.
CAPTION_COLUMNS = (*CAPTION_KEYS[:4], "title", "description", "prompt", "comment", *CAPTION_KEYS[4:])
FILE_COLUMNS = (
    *("file_name", "image_path", "file_path", "image_name", "image", "file", "path", "image_file", "img_path", "img"),
    *("photo", "key", "image_id", "id", "image_url", "url"),
)
MOST_LINE_CHARACTERS = 100_000

_PHOTO_NAME = re.compile(rf"[^\t]*\.({'|'.join(PHOTO_EXTENSIONS)})(#\d+)?", re.IGNORECASE)
_URL = re.compile(r"\w+://\S+")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_STRINGS = re.compile(rf"\[\s*+(?:(?:{_STRING.pattern})[\s,]*+)*+\]")
_CONTAINER = re.compile(r"""[\[({]\s*[\[{'"]|\[\]""")


class NoCaptionTable(MongeError):
    """The file is readable, but does not give images their captions."""


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def find_column(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that there is, ignoring case, spaces and underscores."""
    plain = {plain_name(name): name for name in reversed(list(names))}
    return next((plain[key] for key in map(plain_name, wanted) if key in plain), None)


def caption_columns(names: Sequence[str], chosen: str | None, usual: Sequence[str] = CAPTION_COLUMNS) -> list[str]:
    """The `chosen` one, or the first usual one with its numbered fellows, as in caption_1 and caption_2."""
    if chosen:
        return list(filter(None, [find_column(names, [chosen])]))
    unnumbered = {name: plain_name(name).rstrip("0123456789") for name in names}
    best = next((key for key in map(plain_name, usual) if key in unnumbered.values()), None)
    return [name for name in names if unnumbered[name] == best]


def is_photo_name(text: str) -> bool:
    """Flickr's files add a caption's number, as in `a.jpg#0`."""
    return bool(_PHOTO_NAME.fullmatch(text.strip()))


def is_url(text: str) -> bool:
    return bool(_URL.fullmatch(text.strip()))


def captions_in(value: Any) -> list[str]:
    """Of a text, a list or a record, also where a list or a record was written as text."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig")
    if isinstance(value, str):
        # JSON can hold half of an emoji, which is no character.
        text = (value if value.isascii() else value.encode(errors="ignore").decode()).strip()
        if not _CONTAINER.match(text) or (value := _parsed(text)) is None:
            return [text] if text else []
    if isinstance(value, dict):
        value = [value[key] for key in caption_columns(list(map(str, value)), None, CAPTION_KEYS) if key in value]
    if isinstance(value, list | tuple):
        return [text for item in value if not isinstance(item, int | float) for text in captions_in(item)]
    return [str(value)] if type(value) in (int, float) and value == value else []


def _parsed(text: str) -> list | tuple | dict | None:
    """As JSON, Python or NumPy writes a container. `literal_eval` runs no code."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MOST_LINE_CHARACTERS:
        return None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd escapes
        if _STRINGS.fullmatch(text):  # NumPy sets no commas, and Python would join such strings
            return list(map(ast.literal_eval, _STRING.findall(text)))
        value = ast.literal_eval(text)
        return value if isinstance(value, list | tuple | dict) else None
    return None


def listing(names: Iterable[Any], most: int = 8) -> str:
    """Of names from the user's files, for a message."""
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:most]) + ", …" * (len(shown) > most) or "none"
