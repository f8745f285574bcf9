"""How the credentials in a URL reach a queued job: in its environment, and never in its script."""

import json
import os
import re
from collections.abc import Iterable

from monge_dist.config.errors import MongeError, public_urls

_URLS_VARIABLE = "MONGE_DIST_SECRET_URLS"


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
