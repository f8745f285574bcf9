"""`$NAME` and `${NAME}` in a site profile. `$$` is one dollar sign, and all else is text."""

import re
import shlex

from monge_dist.config.errors import redact

_REFERENCE = re.compile(r"\$(\$|[A-Za-z_]\w*|\{[A-Za-z_]\w*\})", re.ASCII)
_CLEAR_REFERENCE = re.compile(r"(?<![^:/@])\$\{?[A-Z_][A-Z0-9_]*+\}?(?![^:/@])")
_OF_A_CREDENTIAL = re.compile(
    r"KEY|SECRET|TOKEN|PASSW|CREDENTIAL|CONNECTION_STRING|(^|_)(PASS|PWD|PAT|AUTH)($|_)", re.IGNORECASE
)


def as_meant(name: str, value: str) -> str:
    """A password may have dollar signs, so in what looks like one they are text, unless all are clearly variables.

    This guess decides only how the value is read. Whether it may be shown is for `harmless` to say.
    """
    is_credential = _OF_A_CREDENTIAL.search(f"{name} {value}" if name.startswith("FSSPEC") else name)
    is_text = (is_credential or redact(value) != value) and "$" in _CLEAR_REFERENCE.sub("", value)
    return value.replace("$", "$$") if is_text else value


def spells_credential(text: str) -> bool:
    """Whether it has a URL's password or query in plain text. An image's digest only looks like one."""
    text = re.sub(r"@sha256:\w+|[\w${}]*+:\$\{?\w++\}?@", "", text)
    return redact(text) != text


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
