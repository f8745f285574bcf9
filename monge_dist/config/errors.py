"""The error that users see, and how it is shown."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class MongeError(Exception):
    """A fault in the input, the settings or the run. Its message names the cause, and holds no credentials."""

    def __str__(self) -> str:
        return redact(super().__str__())


# Each pattern takes a whole run of text whether or not it holds a credential, so that no text is read twice.
_FROM_THE_HOST_ON = re.compile(r"(?<=://)(?:(?!://)\S)*+")
_UP_TO_THE_QUERY = re.compile(r"(https?)?://[^\s?\"]*+(\?(?:(?![;:,] )[^\s'\"]|'(?=\w))*+)?")
_UP_TO_THE_HOST = re.compile(r"[\w.%+-]++(:(?!//|:)(?:(?!://)[^\s@])*+(@(?=\S)(?:[^\s/@]*+@)*+)?)?")


def public_urls(text: str) -> str:
    """Drop the user information and the query of every URL in `text`, since both can hold credentials."""
    return _UP_TO_THE_QUERY.sub(_without_query, _FROM_THE_HOST_ON.sub(_without_user, text))


def redact(text: str) -> str:
    """For messages. It masks `user:password@host` with no scheme too, which in a saved value may be a file's name."""
    return _UP_TO_THE_HOST.sub(lambda found: "***@" if found[2] else found[0], public_urls(text))


def _without_user(found: re.Match[str]) -> str:
    rest = found[0]
    host, slash, path = rest.partition("/")
    user, _, host = host.rpartition("@")
    if user and ":" not in user and host.endswith(".core.windows.net"):  # Azure puts the container there
        return rest
    if not user and re.match(r"[^:\[?]++:(?!\d*/|:)", rest):  # a secret key may hold slashes
        return rest.rpartition("@")[2]
    return host + slash + path


def _without_query(found: re.Match[str]) -> str:
    """Away from the web, a question mark may be a glob's."""
    query = found[2] or ""
    return found[0].removesuffix(query) if found[1] or "=" in query else found[0]


def printable(text: str) -> str:
    """Captions and file names can hold what a terminal would obey, or cannot show."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


def describe(error: Exception) -> str:
    """In one line, for a failure that does not end the command."""
    kind = [] if isinstance(error, MongeError) else [f"{type(error).__name__}:"]
    return redact(" ".join([*kind, *str(error).strip().splitlines()[:2]]))[:400]


def suggestion(word: str, choices: list[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]}?" if close else f"choose from {', '.join(choices)}"


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End the process with one line, and no traceback, on a fault that the user can mend."""
    try:
        yield
    except (MongeError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
