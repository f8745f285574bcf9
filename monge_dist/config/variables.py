"""`$NAME` and `${NAME}` in a site profile. `$$` is one dollar sign, and all else is text."""

import re
import shlex

_REFERENCE = re.compile(r"\$(\$|[A-Za-z_]\w*|\{[A-Za-z_]\w*\})", re.ASCII)


def for_shell(text: str) -> str:
    """One word of a script. If a variable is unset, the script ends there and names it."""
    words = []
    for number, piece in enumerate(_REFERENCE.split(text)):
        if number % 2 and piece != "$":
            words.append(f'"${{{piece.strip("{}")}?the site profile uses it, and it is not set on this node}}"')
        elif piece:
            words.append(shlex.quote(piece))
    return "".join(words) or "''"


def expand(text: str, values: dict[str, str]) -> str:
    """Raises KeyError for a variable that is not among `values`."""
    return _REFERENCE.sub(lambda found: "$" if found[1] == "$" else values[found[1].strip("{}")], text)
