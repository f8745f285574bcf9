"""The error that users see, and how it is shown."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class MongeError(Exception):
    """A fault in the input, the settings or the run. Its message names the cause."""


def redact(text: str) -> str:
    """Drop the user information and the query of every URL in `text`, since both can hold credentials."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(?<=://)[^/\s:\[]+:(?!\d+/|//|:)[^\s@]*@", "", text)  # a secret key may hold slashes
    return re.sub(r"(://[^\s?'\"]*)\?[^\s='\"]*=[^\s'\"]*", r"\1", text)


def describe(error: Exception) -> str:
    """In one line, for a failure that does not end the command."""
    kind = [] if isinstance(error, MongeError) else [f"{type(error).__name__}:"]
    return redact(" ".join([*kind, *str(error).strip().splitlines()[:2]]))[:400]


def suggestion(word: str, choices: list[str]) -> str:
    close = get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End the process with one line, and no traceback, on a fault that the user can mend."""
    try:
        yield
    except (MongeError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
