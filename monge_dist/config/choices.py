"""Names that are chosen from a list. Letter case, spaces round them, and `-` for `_` make no difference."""

from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args, get_origin

from monge_dist.config.errors import MongeError, suggestion


def as_listed(word: str, choices: Collection[str]) -> str:
    """The list's own spelling of `word`, or `word` if it is not on the list."""
    if word in choices:
        return word
    return next((choice for choice in choices if _folded(choice) == _folded(word)), word)


def choose(word: str, choices: Collection[str], what: str) -> str:
    if (choice := as_listed(word, choices)) not in choices:
        raise MongeError(f"there is no {what} {word!r}; {suggestion(word, list(choices))}")
    return choice


def choices_of(annotation: Any) -> Iterator[str]:
    """The words that a type lists."""
    if get_origin(annotation) is Literal:
        yield from (word for word in get_args(annotation) if isinstance(word, str))
    else:
        for member in get_args(annotation):
            yield from choices_of(member)


def _folded(word: str) -> str:
    return word.strip().casefold().replace("-", "_").replace(" ", "_")
