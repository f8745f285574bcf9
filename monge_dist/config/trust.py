"""What the user asked for, as against what a file says. A run folder may be someone else's, so it runs no code."""

import os
import re
import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from monge_dist.config.errors import MongeError
from monge_dist.config.paths import IN_MEMORY

# These only move bytes. Others render templates, unpickle a server's answers or start programs.
_PLAIN_PROTOCOLS = re.compile(
    r"file|local|memory|https?|s3a?|gc?s|abfs|az|adl|hf|oss|oci|s?ftp|ssh|smb|webdav|webhdfs"
    r"|zip|tar|dir|(simple|file|block)cache"
)


class Asked(str):
    """A `module:callable` from this command line, this Python call, or a recipe that they name.

    No parser returns one, so a name that was read from anywhere else cannot be imported.
    """


class Given(Asked):
    """Stands in a recipe for an object of this Python call."""

    value: Any

    @staticmethod
    def of(value: Any) -> "Given":
        name = Given(IN_MEMORY + getattr(value, "__name__", type(value).__name__))
        name.value = value
        return name


def asked(value: Any) -> Any:
    """The user's own settings, with the code that they name marked as asked for."""
    if isinstance(value, Mapping):
        return {key: asked(item) for key, item in value.items()}
    return Asked(value) if isinstance(value, str) and ":" in value and not isinstance(value, Asked) else value


def names_code(value: str) -> bool:
    """Where a key takes a file too."""
    is_spelled_so = re.fullmatch(r"(?!(?i:example|builtin|python):)[^\W\d][\w.]*:[^\W\d]\w*", value)
    return bool(is_spelled_so) and not os.path.exists(value)


def import_asked(key: str, name: str) -> Any:
    """The one place where a recipe's key becomes code."""
    if isinstance(name, Given):
        return name.value
    if name.startswith(IN_MEMORY):
        raise MongeError(f"{key}={name} stands for an object that was passed to `fit`; give it as module:callable")
    if not isinstance(name, Asked):
        raise MongeError(
            f"the run's {key} is the Python code {name}, and a run folder alone never imports code; "
            f"if you trust it, add {key}={name} to this command"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not look there by itself; the ranks inherit it
    try:
        return resolve_name(name.strip())
    except Exception as error:  # the module's own code may raise anything
        raise MongeError(f"cannot import {key}={name}: {type(error).__name__}: {error}") from error


def is_plain(url: str) -> bool:
    """Whether every link of this fsspec URL is of a protocol that runs no code, however its braces expand."""
    links = url.split("::") if "://" in url else [url]
    for link in links:
        protocol, mark, _ = link.partition("://")
        is_path = not mark and (len(links) == 1 or re.fullmatch(r"[^:{}/.]*[/.][^:]*", link))
        before, *after = re.split("[{}]", link)
        may_spell_another = after and (before.endswith((":", ":/")) or ":" in "".join(after))
        if may_spell_another or not (is_path or _PLAIN_PROTOCOLS.fullmatch(protocol)):
            return False
    return True


def needs_asking(value: Any) -> bool:
    """Whether a recipe's value is a URL that only the user can vouch for."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and not is_plain(item) for item in items)
