"""How credentials reach a queued job: in its environment, and never in its script."""

import json
import os
import re
from collections.abc import Iterable

from monge_dist.config.errors import MongeError, public_urls

_URLS_VARIABLE = "MONGE_DIST_SECRET_URLS"
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSW|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_FROM_A_VARIABLE = re.compile(r"\$\{?[A-Z_][A-Z0-9_]*\}?(/[\w./-]*)?")


def is_secret(name: str, value: str) -> bool:
    if _FROM_A_VARIABLE.fullmatch(value):
        return False  # it only says where the secret is
    return (
        bool(_SECRET_NAME.search(f"{name} {value if name.startswith('FSSPEC') else ''}")) or public_urls(value) != value
    )


def spells_secret(line: str) -> bool:
    """Whether shell text holds a credential, in a URL or as a variable's value."""
    assignments = re.findall(r"""\b([A-Z_][A-Z0-9_]*)=["']?([^\s"'$`/~][^\s"']*)""", line)
    return public_urls(line) != line or any(is_secret(name, value) for name, value in assignments)


def hide(urls: Iterable[str]) -> dict[str, str]:
    """The environment in which `reveal` gives these URLs back from their redacted forms."""
    hidden: dict[str, str] = {}
    for url in (re.sub(r"^--[\w-]+=", "", word) for word in urls):
        if hidden.setdefault(public_urls(url), url) != url:
            raise MongeError(f"a job cannot tell two URLs apart that are both {public_urls(url)} but for credentials")
    hidden = {shown: url for shown, url in hidden.items() if shown != url}
    return {_URLS_VARIABLE: json.dumps(hidden)} if hidden else {}


def reveal(url: str) -> str:
    return json.loads(os.environ.get(_URLS_VARIABLE, "{}")).get(url, url)
